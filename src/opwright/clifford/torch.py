"""The same names for PyTorch models. Only `Layer` differs: it is a `torch.nn.Module`."""

from typing import TYPE_CHECKING, Any

from opwright.clifford import (
    Algebra,
    fused_gelu_fcgp_norm_2d,
    fused_gelu_fcgp_norm_3d,
    fused_gelu_sgp_norm_2d,
    fused_gelu_sgp_norm_3d,
    states,
)
from opwright.clifford.layer import clifford_layer, layout
from opwright.extras import extra

if TYPE_CHECKING:
    import torch
else:
    torch = extra("torch", "torch", "opwright.clifford.torch")

__all__ = [
    "Algebra",
    "Layer",
    "fused_gelu_fcgp_norm_2d",
    "fused_gelu_fcgp_norm_3d",
    "fused_gelu_sgp_norm_2d",
    "fused_gelu_sgp_norm_3d",
]


class Layer(torch.nn.Module):
    """`opwright.clifford.Layer` with PyTorch's tensors, and first weights from its generator."""

    linear_weight: torch.nn.Parameter
    linear_bias: torch.nn.Parameter
    product_weight: torch.nn.Parameter
    bias_on_all_blades: torch.Tensor

    def __init__(
        self,
        n_features: int,
        dims: int | Algebra,
        normalize: bool | str = True,
        use_fc: bool = False,
    ) -> None:
        super().__init__()
        self.algebra = dims if isinstance(dims, Algebra) else Algebra(dims)
        self.normalize, self.use_fc = normalize, use_fc
        for name, (shape, scale) in layout(n_features, self.algebra, use_fc).items():
            self.register_parameter(name, torch.nn.Parameter(torch.empty(shape).normal_(0, scale)))
        self.register_buffer("bias_on_all_blades", torch.tensor(False))

    def forward(self, x: torch.Tensor) -> Any:
        # DistributedDataParallel overwrites buffers at each call, perhaps before a backward pass.
        reach = self.bias_on_all_blades.clone()
        tensors = self.linear_weight, self.linear_bias, self.product_weight, reach
        return clifford_layer(x, *tensors, self.algebra, self.normalize, self.use_fc)

    def extra_repr(self) -> str:
        return (
            f"{len(self.linear_bias)}, {self.algebra}, normalize={self.normalize!r}, "
            f"use_fc={self.use_fc}"
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        states.translate(state_dict, prefix, self.algebra)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
