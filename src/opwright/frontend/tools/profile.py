"""`profile`: where the time and the memory went, kernel by kernel."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opwright.compiler.schedule.kernel import Action
from opwright.errors import TraceError
from opwright.files import replacing
from opwright.frontend.tensor import tape
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tools.explain import brief, kind_of, rounded, table
from opwright.ir import build
from opwright.ir.dtypes import float32
from opwright.ir.graph import Graph
from opwright.ir.node import placeholder
from opwright.runtime.context import current, setting
from opwright.runtime.operation import Operation
from opwright.targets.llvm import team
from opwright.targets.recording import Recording, now, observed_by, observer

_ROWS_SHOWN = 20
_STREAMED_SHAPE = (8192, 4096)
"""Larger than any cache."""
_MULTIPLIED_SIDES = (384, 1536)
_LONG_ENOUGH = 0.02


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


@dataclass
class KernelTime:
    """All the runs of one kind of kernel from the same source lines."""

    kind: str
    lines: list[str]
    _place: str
    _device: str
    calls: int = 0
    seconds: float = 0.0
    bytes: int = 0
    flops: int = 0

    @property
    def share_of_limit(self) -> float:
        """The time that its bytes or its flops must take, over its own. Caches can beat 1."""
        limits = _limits(self._device, team.size())
        least = max(self.bytes / limits.bytes_per_second, self.flops / limits.flops_per_second)
        return least / self.seconds if self.seconds else math.inf


class Profile:
    """What ran on this thread inside `with ow.profile()`. It prints as a table."""

    def __init__(self) -> None:
        self._recording, self._start = Recording(), now()
        self._end: int | None = None

    @property
    def seconds(self) -> float:
        """From start to end, with the time in Python and in the compiler."""
        return ((self._end or now()) - self._start) / 1e9

    @property
    def peak_bytes(self) -> int:
        """The most that results made inside the block and a program's temporaries held at once."""
        return max((run.bytes_in_use for run in self._recording.runs), default=0)

    @property
    def limits(self) -> Limits:
        """The bandwidth and matmul rate of the busiest device, measured on first use."""
        return _limits(next((x._device for x in self.kernels), "cpu"), team.size())

    @property
    def kernels(self) -> list[KernelTime]:
        """The slowest first."""
        found: dict[tuple[object, ...], KernelTime] = {}
        for action, device, _, duration in self._events():
            key = (kind := kind_of(action), device, *action.origins)
            if key not in found:
                found[key] = KernelTime(
                    kind, list(map(str, action.origins)), brief(action.origins), device
                )
            kernel = found[key]
            kernel.calls += 1
            kernel.seconds += duration / 1e9
            kernel.bytes += action.bytes
            kernel.flops += action.flops
        return sorted(found.values(), key=lambda kernel: -kernel.seconds)

    def _events(self) -> Iterator[tuple[Action, str, int, int]]:
        for actions, times, _, device in self._recording.runs:
            yield from zip(
                actions, repeat(device), times.tolist(), np.diff(times).tolist(), strict=False
            )

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline for chrome://tracing or Perfetto."""

        def event(name: str, phase: str, start: int, **details: object) -> dict[str, object]:
            place = {"pid": os.getpid(), "tid": 0, "ts": (start - self._start) / 1e3}
            return {"name": name, "ph": phase, "args": details, **place}

        events = [
            event(kind_of(x), "X", start, bytes=x.bytes, flops=x.flops, lines=brief(x.origins))
            | {"dur": duration / 1e3}
            for x, _, start, duration in self._events()
        ]
        for run in self._recording.runs:
            events.append(event("memory", "C", int(run.times[0]), bytes=run.bytes_in_use))
        with replacing(Path(path)) as draft:
            draft.write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __str__(self) -> str:
        kernels = self.kernels
        busy = sum(kernel.seconds for kernel in kernels)
        rows = [("time", "ms", "calls", "bytes", "flops", "of limit", "kernel", "lines")]
        for x in kernels[:_ROWS_SHOWN]:
            times = (f"{x.seconds / (busy or 1):.0%}", f"{1e3 * x.seconds:.3f}", str(x.calls))
            counts = (rounded(x.bytes, "B"), rounded(x.flops, ""), f"{x.share_of_limit:.0%}")
            rows.append((*times, *counts, x.kind, x._place))
        lines = [
            f"{1e3 * busy:.1f} ms in kernels, of {1e3 * self.seconds:.1f} ms in all. "
            f"Peak memory {rounded(self.peak_bytes, 'B')}.",
            *table(rows),
        ]
        if rest := kernels[_ROWS_SHOWN:]:
            lines.append(f"{len(rest)} more take {1e3 * sum(x.seconds for x in rest):.3f} ms.")
        bandwidth, rate = self.limits
        lines.append(f"Limits: {rounded(bandwidth, 'B')}/s and {rounded(rate, 'FLOP')}/s.")
        return "\n".join(lines)

    __repr__ = __str__


@contextmanager
def profile() -> Iterator[Profile]:
    """Times every kernel that this thread runs inside the block, and tracks their memory."""
    if current.trace:
        raise TraceError("No kernel runs while a function is traced. Profile the call to it.")
    found = Profile()
    outer = observer.recording
    try:
        with observed_by(found._recording):
            yield found
    finally:
        found._end, found._recording.is_open = now(), False
        if outer:
            outer.runs += found._recording.runs


@cache
def _limits(device: str, threads: int) -> Limits:
    """The best of a few runs of `x += y` and of a large matmul."""
    # The interpreter would take minutes, and its speed means nothing.
    device = "cpu" if device == "triton-cpu" else device
    x, y = (placeholder(_STREAMED_SHAPE, float32) for _ in range(2))
    for side in _MULTIPLIED_SIDES:  # On a slow device, the larger would take minutes.
        a, b = (placeholder((side, side), float32) for _ in range(2))
        if (seconds := _best_time(device, Graph((a, b), (build.matmul(a, b),)))) > _LONG_ENOUGH:
            break
    return Limits(
        3 * x.size * x.dtype.itemsize / _best_time(device, Graph((x, y), (), {0: x + y})),
        2 * side**3 / seconds,
    )


def _best_time(device: str, graph: Graph) -> float:
    tensors = [tape.moved(Tensor(np.ones(x.shape, x.dtype)), device) for x in graph.inputs]
    operation, recording = Operation(graph), Recording()
    with observed_by(recording), setting("debugging", False), setting("portable", False):
        for _ in range(6):
            tape.run(operation, tensors)
    return min(int(np.ptp(run.times)) for run in recording.runs) / 1e9
