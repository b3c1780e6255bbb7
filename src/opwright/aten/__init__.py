"""PyTorch code as a primitive. It is run on fake tensors, and each ATen op becomes one of ours."""

from typing import Any

from opwright.extras import extra


def from_torch(fn_or_module: Any) -> Any:
    """A primitive that computes what this PyTorch function does, or a module whose forward is one.

    The module has the same class and shares the original's parameters and buffers. Python numbers
    among the arguments are fixed when the code is traced.
    """
    if isinstance(fn_or_module, extra("torch", "torch").nn.Module):
        return extra("opwright.aten.module", "torch").fused(fn_or_module)
    return extra("opwright.aten.capture", "torch").translated(fn_or_module)
