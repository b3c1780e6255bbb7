"""The same names for PyTorch models. Only `Layer` differs: it gives a `torch.nn.Module`."""

from typing import Any

from opwright import clifford
from opwright.clifford import (
    Algebra,
    fused_gelu_fcgp_norm_2d,
    fused_gelu_fcgp_norm_3d,
    fused_gelu_sgp_norm_2d,
    fused_gelu_sgp_norm_3d,
)

__all__ = [
    "Algebra",
    "Layer",
    "fused_gelu_fcgp_norm_2d",
    "fused_gelu_fcgp_norm_3d",
    "fused_gelu_sgp_norm_2d",
    "fused_gelu_sgp_norm_3d",
]


def Layer(  # noqa: N802
    n_features: int, dims: int | Algebra, normalize: bool | str = True, use_fc: bool = False
) -> Any:
    """Its first weights come from PyTorch's generator, as those of its other layers do."""
    layer = clifford.Layer(n_features, dims, normalize, use_fc)
    module = layer.to_torch()
    for parameter, scale in zip(module.parameters(), layer.initial_scales, strict=True):
        parameter.detach().normal_(0, scale)
    return module
