"""Tensors that leave our kernels get the strides and the aliases that they have in PyTorch."""

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opwright.bridges.torch.aten import places
from opwright.bridges.torch.aten.fakes import Fakes, View
from opwright.bridges.torch.aten.float8 import FORMATS
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.results import Finished
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, ops


class Exit(NamedTuple):
    """A value of the trace, and how the array that holds it becomes the tensor that is wanted."""

    ours: Tensor
    order: tuple[int, ...] | None
    views: tuple[View, ...]
    dtype: torch.dtype
    place: torch.device

    def finisher(self) -> Callable[[torch.Tensor], torch.Tensor]:
        order, views = self.order, [view.recipe() for view in self.views]
        place, is_on_cpu = self.place, self.place == places.CPU
        if self.dtype in FORMATS:
            views.insert(0, operator.methodcaller("to", self.dtype))

        def finish(x: torch.Tensor) -> torch.Tensor:
            x = x if is_on_cpu and x.is_cpu else places.moved(x, place)
            x = x.contiguous().permute(order) if order else x
            for recipe in views:
                x = recipe(x)
            return x

        return finish


def for_handover(fakes: Fakes, fake: torch.Tensor) -> Exit:
    """A view of a tensor that is in memory already costs no kernel."""
    root, views = fakes.root_of(fake)
    ours = fakes.ours(root)
    if ours._base is None and ours._node.op is ops.INPUT and fakes.is_in_memory(root):
        return Exit(ours, None, views, root.dtype, root.device)
    leaving = _in_memory_order(fakes, fake, ())
    if node_of(leaving.ours).op is ops.INPUT:  # A copy of an input, which no kernel would make.
        return leaving._replace(order=leaving.order or tuple(range(fake.ndim)))
    return leaving


def for_results(fakes: Fakes, results: Sequence[torch.Tensor]) -> dict[int, Finished]:
    """By the id of each fake."""
    roots = {id(y): fakes.root_of(y) for y in results}
    sharers = Counter(id(root) for root, _ in roots.values())
    exits: dict[int, Exit] = {}
    found = {}
    for y in results:
        root, views = roots[id(y)]
        if given := fakes.inputs.get(id(root)):
            position = fakes.trace.source_of(given.ours, after_writes=True)
            if position is not None:
                found[id(y)] = Finished(
                    position, Exit(given.ours, None, views, root.dtype, root.device).finisher()
                )
                continue
        if sharers[id(root)] == 1 and not (fakes.is_in_memory(root) or _overlaps(y)):
            root, views = y, ()
        if id(root) not in exits:
            is_there = fakes.is_in_memory(root) and not given
            exits[id(root)] = (
                Exit(fakes.ours(root), None, (), root.dtype, root.device)
                if is_there
                else _in_memory_order(fakes, root, ())
            )
        leaving = exits[id(root)]._replace(views=views)
        found[id(y)] = Finished(leaving.ours, leaving.finisher())
    return found


def _overlaps(x: torch.Tensor) -> bool:
    """Whether two of its elements may be one in memory."""
    span = 1
    for stride, length in sorted(zip(x.stride(), x.shape, strict=True)):
        if length > 1 and stride < span:
            return True
        span += (length - 1) * stride
    return False


def _in_memory_order(fakes: Fakes, fake: torch.Tensor, views: tuple[View, ...]) -> Exit:
    """Our kernels write contiguous arrays, so they get the axes in the order of the strides."""
    order = memory_order(fake)
    if order is None:
        return Exit(fakes.ours(fake), None, views, fake.dtype, fake.device)
    ours = wrap(build.permute(node_of(fakes.ours(fake)), order))
    return Exit(
        ours, tuple(order.index(n) for n in range(len(order))), views, fake.dtype, fake.device
    )


def memory_order(x: Any) -> list[int] | None:
    """The axes from the outermost in memory to the innermost. None if that is their own order."""
    if x.is_contiguous() or 0 in x.stride():
        return None
    order = sorted(range(x.ndim), key=lambda n: (-x.stride(n), x.shape[n] == 1))
    return None if order == sorted(order) else order
