"""PyTorch code as a primitive. It is run on fake tensors, and each ATen op becomes one of ours."""

from typing import Any

from opwright.extras import extra


def from_torch(fn_or_module: Any) -> Any:
    """A primitive that computes what this PyTorch function does, or a module whose forward is one.

    The module has the same class and shares the original's parameters and buffers. Each call does
    what the original would, on its settings and tensors as they then are.
    """
    if isinstance(fn_or_module, extra("torch", "torch").nn.Module):
        return extra("opwright.aten.module", "torch").fused(fn_or_module)
    return extra("opwright.aten.function", "torch").Translated(fn_or_module)
