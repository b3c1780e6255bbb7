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


def as_copy(func: Any, args: Any, kwargs: Any) -> Callable[[], Any] | None:
    """None where an `out` has a dtype of its own, since that may set the arithmetic's."""
    names = names_of(func)
    outs, others = [kwargs[x] for x in names], {k: x for k, x in kwargs.items() if k not in names}
    if not (plain := _plain(func)) or not all(isinstance(x, torch.Tensor) for x in outs):
        return None
    with sizes.shape_rules():
        fakes = tree_leaves(plain(*args, **others))
    if [(x.dtype, x.device) for x in fakes] != [(x.dtype, x.device) for x in outs]:
        return None

    def run() -> Any:
        results = tuple(map(written, outs, tree_leaves(plain(*args, **others))))
        return results if len(results) > 1 else results[0]

    return run
