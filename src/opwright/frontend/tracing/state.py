"""The trace of a `jit` function, which finds the state that the function reads and writes."""

import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import TraceError
from opwright.frontend.tensor.probabilities import carried
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.outside.guard import Found
from opwright.frontend.tracing.outside.varying import present
from opwright.frontend.tracing.trace import Captured, Trace
from opwright.ir import dtypes
from opwright.ir.node import Node, Shape
from opwright.ir.strides import strides_like
from opwright.runtime.array_libraries import library_of, readable_or_blank

Source = Callable[[Sequence[Tensor], Found], Any]
"""Fetches one input of a program, given those before it and what the guard has found."""


class Slot(NamedTuple):
    """One input of the graph."""

    stand_in: Tensor
    first_value: Tensor
    """What it was bound to while tracing."""
    source: Source | None
    """None for an argument."""


class StatefulTrace(Trace):
    has_state = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.slots: list[Slot] = []
        self.without_grad: list[int] = []
        """Slots whose `.grad` was read, and was None."""
        self.grads_read: list[int] = []
        self.grads_set: set[int] = set()
        self.grads_used: set[int] = set()
        self.foreign: dict[int, int] = {}
        """For slots that hold another library's captured array, its place in what is found."""
        self.replaceable: list[int] = []
        """Slots of captured tensors that may be others on each call, as arguments may."""
        self._outdated: set[Hashable] = set()
        self._positions: dict[int, int] = {}

    def bind(
        self, value: Tensor, source: Source | None, shape: Shape = (), *, weak: bool = False
    ) -> Tensor:
        """`shape` may have symbols in the place of its lengths."""
        stand_in = self.input(shape := shape or value.shape, value.dtype, weak=weak)
        stand_in._strides = strides_like(value.shape, value._strides, shape)
        stand_in._is_leaf_with_grad = value._is_leaf_with_grad
        carried(value, stand_in)
        if tracks_gradient(value):
            self.leaves[stand_in._node] = stand_in
        self._positions[id(stand_in)] = len(self.slots)
        self.slots.append(Slot(stand_in, value, source))
        return stand_in

    def updates(self) -> dict[int, Node]:
        pairs = enumerate(zip(self.slots, self.inputs, strict=True))
        return {
            n: slot.stand_in._node for n, (slot, old) in pairs if slot.stand_in._node is not old
        }

    def _takes_input(self, array: Array) -> bool:
        return isinstance(array, Tensor) or super()._takes_input(array)

    def _input_for(self, value: Any) -> Tensor:
        visit = self.watch and self.watch.snapshot.visits.get(id(value))
        if isinstance(value, Tensor) and not (visit and not visit.is_pinned):
            return self.bind(value, lambda *_: value)
        assert self.watch
        n = self.watch.snapshot.export(value)
        if isinstance(value, Tensor):
            self.replaceable.append(len(self.slots))
            return self.bind(value, lambda _, found: found[n])
        if library := library_of(present(value)):
            self.foreign[len(self.slots)] = n
            self.mixes_libraries |= not library.yields
        first = _as_tensor(present(value))
        stand_in = self.bind(
            first, lambda _, found: _as_tensor(found[n]), weak=not library_of(value)
        )
        self.captures.append(Captured(stand_in, stand_in._node, n))
        return stand_in

    def may_need_gradient(self, node: Node) -> bool:
        slot = self.slots[self.inputs.index(node)] if node in self.inputs else None
        if slot and slot.source and not any(x.node is node for x in self.captures):
            return node in self.leaves
        return super().may_need_gradient(node)

    def live_setting(self, key: Hashable, read: Callable[[], Any]) -> Any:
        if key in self._outdated:
            raise TraceError(
                f"{self.name} steps a schedule before its optimizer, but the new rate is only "
                "known after the call. Step the schedule last."
            )
        if isinstance(value := read(), Tensor):
            return value
        if key not in self._captured:
            self._captured[key] = (
                None,
                self.bind(_number(read()), lambda *_: _number(read()), weak=True),
            )
        return self._captured[key][1]

    def defer(self, action: Callable[..., Any], *args: Any, changes: Iterable[Hashable]) -> None:
        if self.scope:
            super().defer(action, changes=changes)
        self.after_each_run(action, *args)
        self._outdated.update(changes)

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if tensor._base is not None:
            return None
        owner = self.stand_in(tensor)
        position = self._positions.get(id(owner))
        if position is not None and position not in self.grads_used:
            self.grads_used.add(position)
            self.grads_read.append(position)
            if (grad := self.slots[position].first_value._grad) is None:
                self.without_grad.append(position)
            else:
                owner._grad = self.bind(grad, lambda earlier, _: earlier[position]._grad)
        return owner._grad

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        owner = self.stand_in(tensor)
        if (position := self._positions.get(id(owner))) is not None:
            self.grads_used.add(position)
            self.grads_set.add(position)
        owner._grad = grad


def _number(value: float) -> Tensor:
    return _number_of_bits(struct.pack("d", value))


def _as_tensor(value: Any) -> Tensor:
    library = library_of(value)
    return TENSORS.from_numpy(readable_or_blank(library, value)) if library else _number(value)


@lru_cache(maxsize=256)
def _number_of_bits(bits: bytes) -> Tensor:
    """Most settings never change. Their bits tell 0.0 from -0.0, as equality would not."""
    return Tensor(np.frombuffer(bits, dtypes.float64).reshape(()).copy())


def tracks_gradient(tensor: Tensor) -> bool:
    """`requires_grad` of a tensor in memory, also while a trace is running."""
    if tensor._viewed is not None and tensor._base is not None:
        source, _ = tensor._gradient_source
        return source is not None and tracks_gradient(source)
    return tensor._is_leaf_with_grad or tensor._edge is not None
