"""Ctrl-C, and a scheduler's request to stop, held back until a step has ended."""

import signal
import threading
from types import FrameType
from typing import Any, NoReturn, Self

_STOPS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    """Notes the first signal. A second one acts at once, as it would have without this."""

    def __init__(self, enabled: bool) -> None:
        self.pending = 0
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in _STOPS if self._enabled else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.pending = number
        signal.signal(number, self._handlers[number])


def leave(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
