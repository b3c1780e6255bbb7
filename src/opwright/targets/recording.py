"""What a profile observes: when each step of a program ran, and how much memory was in use."""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.schedule.kernel import Action

now = time.perf_counter_ns
"""The clock that the driver reads."""


class Run(NamedTuple):
    actions: list[Action]
    times: NDArray[np.int64]
    """When each began, and then when the last one ended."""
    bytes_in_use: int
    device: str


class Recording:
    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.is_open, self._result_bytes = True, 0

    def allocated(self, owner: Any, size: int) -> None:
        self._result_bytes += size
        weakref.finalize(owner, self._freed, size)

    def _freed(self, size: int) -> None:
        self._result_bytes -= size

    def ran(
        self,
        actions: list[Action],
        times: NDArray[np.int64],
        workspace_bytes: int,
        device: str = "cpu",
    ) -> None:
        self.runs.append(Run(actions, times, self._result_bytes + workspace_bytes, device))


class _Observer(threading.local):
    recording: Recording | None = None


observer = _Observer()


@contextmanager
def observed_by(recording: Recording | None) -> Iterator[None]:
    outer, observer.recording = observer.recording, recording
    try:
        yield
    finally:
        observer.recording = outer
