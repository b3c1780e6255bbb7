"""Changing the dtype of tensors that others hold on to, such as optimizers and `jit` functions."""

import gc
from collections.abc import Iterable

from opwright.frontend.context import no_grad
from opwright.frontend.tensor import Tensor, memory_of
from opwright.ir.dtypes import DType, kind


@no_grad()
def convert_floats(tensors: Iterable[Tensor], dtype: DType) -> None:
    """Gives each new memory. Compiled functions read its address and dtype on every call."""
    changing = {x for x in tensors if kind(x.dtype) == "f" and x.dtype != dtype}
    if changing:
        _release_views(changing)
    for x in changing:
        Tensor.__init__(x, memory_of(x.astype(dtype)))
        vars(x).pop("_span", None)
        x._edge, x._grad = None, None if x._grad is None else x._grad.astype(dtype)


def _release_views(bases: set[Tensor]) -> None:
    """They keep the old memory. Left tied, a trace would read the new bytes as the old dtype."""
    # A base has no list of its views, as that would cost every view for the sake of this rare call.
    for x in gc.get_objects():
        if type(x) is Tensor and x._base in bases:
            x._base, x._steps = None, ()
