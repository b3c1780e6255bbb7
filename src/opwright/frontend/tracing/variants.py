"""The traces of one function for one kind of call, and whether it pays to make another."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from opwright.frontend.tracing.outside.watch import Cause

_Trace = TypeVar("_Trace", bound=Any)

_MOST_TRACES = 16
# Each trace adds to a debt, which the calls that reuse one pay off.
_NEW_TRACE, _SINGLE_USE_TRACE, _MOST_DEBT = 4, 24, 48
_FIRST_PAUSE = 32


class Variants(Generic[_Trace]):
    def __init__(self) -> None:
        self.traces: list[_Trace] = []
        self.last_operation: Any = None
        self.owners: list[Any] = []
        self.debt, self._pause, self._next_pause = 0, 0, _FIRST_PAUSE
        self.cause: Cause | None = None
        self.is_served_otherwise = False
        """While it is paused, the function is still compiled, by other means."""

    def add(self, trace: _Trace, single_use: Cause | None, lifelines: Sequence[Any]) -> None:
        """The trace is dropped when one of its `lifelines` is."""
        self.last_operation = getattr(trace, "operation", None)
        if single_use:
            self.tolerates(single_use)
            return
        self.traces = [trace, *self.traces[: _MOST_TRACES - 1]]
        drop = functools.partial(_drop, weakref.ref(self), id(trace))
        trace.lifelines = [weakref.ref(x, drop) for x in lifelines]
        self.debt += _NEW_TRACE
        if self.debt >= _MOST_DEBT:
            self.pause(None)

    def tolerates(self, cause: Cause) -> bool:
        """An effect that only a first call has, such as loading a table, costs no pause."""
        self.debt += _SINGLE_USE_TRACE
        if is_too_much := self.debt >= _MOST_DEBT:
            self.pause(cause)
        return not is_too_much

    def pause(self, cause: Cause | None) -> None:
        """Makes no trace for a while, and for longer each time: what varies may settle."""
        self.cause, self.debt = cause, _MOST_DEBT - 2 * _NEW_TRACE
        self._pause, self._next_pause = self._next_pause, 4 * self._next_pause

    def skips_a_trace(self) -> bool:
        self._pause = max(self._pause - 1, 0)
        return self._pause > 0


def _drop(owner: "weakref.ref[Variants[Any]]", trace: int, _: object) -> None:
    if variants := owner():
        variants.traces = [x for x in variants.traces if id(x) != trace]
