"""What the current thread is doing: tracing or not, recording gradients or not."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opwright.frontend.trace import Trace


class _Context(threading.local):
    trace: Trace | None = None
    records_gradients = True


current = _Context()


@contextmanager
def recording_gradients(enabled: bool) -> Iterator[None]:
    before, current.records_gradients = current.records_gradients, enabled
    try:
        yield
    finally:
        current.records_gradients = before


@contextmanager
def no_grad() -> Iterator[None]:
    """No gradient flows through what is computed inside. It also works as a decorator."""
    with recording_gradients(False):
        yield


def guard(key: Hashable, read: Callable[[], Any]) -> None:
    """Tells a `jit` trace that it only holds while `read()` gives what it gives now."""
    if current.trace:
        current.trace.guard(key, read)


def live_setting(key: Hashable, read: Callable[[], Any]) -> Any:
    """A number that a `jit` program reads afresh on each call, such as a learning rate."""
    return current.trace.live_setting(key, read) if current.trace else float(read())
