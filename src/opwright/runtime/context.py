"""What the current thread is doing: tracing or not, recording gradients or not."""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

from opwright.errors import Origin
from opwright.ir.dtypes import DType

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Context(threading.local):
    trace: Any = None
    """The frontend's `Trace` that is being made, and below the `Watch` on its Python."""
    watch: Any = None
    capture: Any = None
    """While PyTorch code runs on fake tensors: what copies its ops into a trace."""
    records_gradients = True
    autocast: DType | None = None
    device: str | None = None
    """Where programs run, while something is being made there from nothing."""
    portable = False
    debugging = False
    forward_line: Origin | None = None
    """While debugging a backward pass: the line whose gradient is being computed."""
    observer: Callable[..., None] | None = None
    """It is shown the graph, the input tensors and the output tensors of each eager op."""
    kept_outputs: dict[Any, Any] | None = None
    """If it is set, the tape puts a copy of each result that it records here, by its edge."""


current = _Context()


@contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    before = getattr(current, name)
    setattr(current, name, value)
    try:
        yield
    finally:
        setattr(current, name, before)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Graphs have few cycles, and the search for them would take a third of a long compile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def recording_gradients(enabled: bool) -> AbstractContextManager[None]:
    return setting("records_gradients", enabled)


@contextmanager
def no_grad() -> Iterator[None]:
    """No gradient flows through what is computed inside. It also works as a decorator."""
    with recording_gradients(False):
        yield


@contextmanager
def portable() -> Iterator[None]:
    """Inside it, primitives run as the ops of their arrays' own library. Nothing is compiled."""
    with setting("portable", True):
        yield


class unwatched:  # noqa: N801
    """For code that reads nothing from outside. A watch on it would slow each of its calls."""

    def __enter__(self) -> None:
        self._hook = sys.getprofile() if current.watch else None
        if self._hook:
            sys.setprofile(None)

    def __exit__(self, *_: object) -> None:
        if self._hook:
            sys.setprofile(self._hook)


def follow(value: Any) -> None:
    """Shows a trace an outside object that no name in Python code leads to."""
    if current.watch:
        with unwatched():
            current.watch.snapshot.add_root(value)


def guard(key: Hashable, read: Callable[[], Any]) -> None:
    """For what no name leads to: the trace holds while `read()` gives what it gives now."""
    if current.trace:
        current.trace.guard(key, read)


def live_setting(key: Hashable, read: Callable[[], Any]) -> Any:
    """A number that a `jit` program reads afresh on each call, such as a learning rate."""
    return current.trace.live_setting(key, read) if current.trace else float(read())


def recordable(function: _Function) -> _Function:
    """For an op that is not one primitive. A trace's `recorder` sees its call, not its parts."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (trace := current.trace) and trace.recorder:
            return trace.recorder(call, args, kwargs)
        if trace and trace.watch and not any(map(callable, (*args, *kwargs.values()))):
            with unwatched():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_Function, call)
