"""Times contenders that share a process."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

ROUNDS = 7


def seconds(action: Callable[..., Any], *args: Any) -> float:
    started = time.perf_counter()
    action(*args)
    return time.perf_counter() - started


def medians(runs: Sequence[Callable[[], Any]], repeats: int) -> list[float]:
    """Each run's time over interleaved rounds, after one that warms them up."""
    _, *rounds = (
        [statistics.median(seconds(run) for _ in range(repeats)) for run in runs]
        for _ in range(1 + ROUNDS)
    )
    return list(map(statistics.median, zip(*rounds, strict=True)))
