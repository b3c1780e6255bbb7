"""An op with `out=`, as the plain op and a copy. PyTorch's decompositions would lose our checks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from opwright.bridges.torch.aten import sizes


def written(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    return (out if out.shape == result.shape else out.resize_as_(result)).copy_(result)


@functools.cache
def _plain(func: Any) -> Any:
    """The overload with the same arguments but for the `out`s, if there is one."""

    def inputs(op: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in op._schema.arguments if not x.is_out]

    overloads = (getattr(func.overloadpacket, name) for name in func.overloadpacket.overloads())
    return next((x for x in overloads if not names_of(x) and inputs(x) == inputs(func)), None)


def names_of(func: Any) -> list[str]:
    return [x.name for x in func._schema.arguments if x.is_out]


def as_copy(func: Any, args: Any, kwargs: Any, has_entry: bool) -> Callable[[], Any] | None:
    """None where a decomposition will do. Raises if an `out`'s dtype may set the arithmetic's."""
    names = names_of(func)
    outs, others = [kwargs[x] for x in names], {k: x for k, x in kwargs.items() if k not in names}
    if not (outs and all(isinstance(x, torch.Tensor) for x in outs) and (plain := _plain(func))):
        return None
    with sizes.shape_rules():
        fakes = tree_leaves(plain(*args, **others))
    if [x.device for x in fakes] != [x.device for x in outs]:
        return None
    if [x.dtype for x in fakes] == [x.dtype for x in outs]:
        if not has_entry:
            return None
    elif torch.Tag.pointwise not in func.tags:  # An elementwise op only converts its result.
        if others.get("dtype") or all(x.name != "dtype" for x in plain._schema.arguments):
            raise NotImplementedError("into an `out` of another dtype")
        others["dtype"] = outs[0].dtype

    def run() -> Any:
        results = tuple(map(written, outs, tree_leaves(plain(*args, **others))))
        return results if len(results) > 1 else results[0]

    return run
