"""PyTorch: its tensors in `eager`, its code in `aten`, and its compiler's graphs in `backend`."""

from typing import Any

from opwright.extras import extra
from opwright.frontend.tensor.methods import METHODS


def from_torch(fn_or_module: Any, *, fullgraph: bool = False) -> Any:
    """A primitive that computes what this PyTorch function does, or a module whose forward is one.

    The module has the same class and shares the original's parameters and buffers. Each call does
    what the original would, on its settings and tensors as they then are. Ops that it cannot fuse
    are left to PyTorch or, with `fullgraph`, raise.
    """
    if isinstance(fn_or_module, extra("torch", "torch").nn.Module):
        return extra("opwright.bridges.torch.aten.module", "torch").fused(fn_or_module, fullgraph)
    return extra("opwright.bridges.torch.aten.function", "torch").Translated(
        fn_or_module, fullgraph
    )


# The body of a loop may turn out to be PyTorch code. Even a module is then just a function.
METHODS["from_torch"] = lambda body: extra(
    "opwright.bridges.torch.aten.function", "torch"
).Translated(body)
