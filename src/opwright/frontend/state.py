"""The trace of a `jit` function, which finds the state that the function reads and writes."""

import struct
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import TraceError
from opwright.frontend.context import no_grad
from opwright.frontend.tensor import Tensor
from opwright.frontend.trace import Result, Trace
from opwright.ir import dtypes
from opwright.ir.node import Node

Source = Callable[[Sequence[Tensor]], Any]
"""Fetches one input of a program, given those before it."""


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
        self.grads_set: set[int] = set()
        self.grads_used: set[int] = set()
        self.deferred: list[tuple[Callable[..., Any], Result]] = []
        self._outdated: set[Hashable] = set()
        self._positions: dict[int, int] = {}
        self._captured: dict[Hashable, Tensor] = {}

    def bind(self, value: Tensor, source: Source | None, *, weak: bool = False) -> Tensor:
        stand_in = self.input(value.shape, value.dtype, weak=weak)
        stand_in._strides = value._strides
        stand_in._is_leaf_with_grad = value._is_leaf_with_grad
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

    def _capture(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self.bind(tensor, lambda _: tensor)
        return self._captured[id(tensor)]

    def live_setting(self, key: Hashable, read: Callable[[], Any]) -> Any:
        if key in self._outdated:
            raise TraceError(
                f"{self.name} steps a schedule before its optimizer, but the new rate is only "
                "known after the call. Step the schedule last."
            )
        if isinstance(value := read(), Tensor):
            return value
        if key not in self._captured:

            def source(_: Sequence[Tensor]) -> Tensor:
                return _number(struct.pack("d", read()))

            self._captured[key] = self.bind(source(()), source, weak=True)
        return self._captured[key]

    def defer(self, action: Callable[..., Any], *args: Any, changes: Iterable[Hashable]) -> None:
        if self.scope:
            super().defer(action, changes=changes)
        with no_grad():
            self.deferred.append((action, Result(self, args)))
        self._outdated.update(changes)

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if tensor._base is not None:
            return None
        owner = self.stand_in(tensor)
        position = self._positions.get(id(owner))
        if position is not None and position not in self.grads_used:
            self.grads_used.add(position)
            if (grad := self.slots[position].first_value._grad) is None:
                self.without_grad.append(position)
            else:
                owner._grad = self.bind(grad, lambda earlier: earlier[position]._grad)
        return owner._grad

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        owner = self.stand_in(tensor)
        if (position := self._positions.get(id(owner))) is not None:
            self.grads_used.add(position)
            self.grads_set.add(position)
        owner._grad = grad


@lru_cache(maxsize=256)
def _number(bits: bytes) -> Tensor:
    """Most settings never change. Their bits tell 0.0 from -0.0, as equality would not."""
    return Tensor(np.frombuffer(bits, dtypes.float64).reshape(()).copy())


def tracks_gradient(tensor: Tensor) -> bool:
    """`requires_grad` of a tensor in memory, also while a trace is running."""
    if tensor._viewed is not None and tensor._base is not None:
        source, _ = tensor._gradient_source
        return source is not None and tracks_gradient(source)
    return tensor._is_leaf_with_grad or tensor._edge is not None
