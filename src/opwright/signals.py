"""Holding Ctrl-C back while several tensors change, so that all of them do or none."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_HELD = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_SECONDS_UNTIL_STUCK = 10


class _Hold:
    """Stands in for the Python handlers of signals, any of which may raise."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self.waiting: dict[int, float] = {}
        """When each signal first came."""
        self.is_over = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        since = self.waiting.setdefault(number, now := time.monotonic())
        if self.is_over or now - since > _SECONDS_UNTIL_STUCK:
            del self.waiting[number]
            self.handlers[number](number, frame)

    def deliver(self) -> None:
        if self.waiting:
            del self.waiting[number := next(iter(self.waiting))]
            try:
                self.handlers[number](number, None)
            finally:
                self.deliver()


_hold: _Hold | None = None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals are handled when the block ends. It also works as a decorator.

    One that comes again after ten seconds acts at once, since the block may be stuck.
    """
    global _hold
    # Python runs handlers in the main thread only.
    if _hold or threading.current_thread() is not threading.main_thread():
        yield
        return
    hold = _Hold()
    try:
        _hold = hold
        for number in _HELD:
            if callable(handler := signal.getsignal(number)):
                hold.handlers[number] = handler
                signal.signal(number, hold)
        yield
    finally:
        _hold, hold.is_over = None, True
        for number, handler in hold.handlers.items():
            if signal.getsignal(number) is hold:
                signal.signal(number, handler)
        hold.deliver()
