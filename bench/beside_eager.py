"""Holds a PyTorch model under the `opwright` backend against eager and Inductor."""

import copy
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from bench.report import print_table

TOLERANCE = 1e-3
"""Of the largest result. Both sides round in float32, through many layers."""
_SMALLEST_SIZE = 1e-3
"""Some results are 0 but for rounding, such as the mean of a normalised tensor."""
_SHORTEST_ROUND, _MOST_REPEATS = 0.05, 50
Step = Callable[[Any], list[torch.Tensor]]
"""Runs a model, and gives the tensors to compare."""


class Outcome(NamedTuple):
    eager: float
    inductor: float
    """Infinite if it was left out, or failed."""
    ours: float
    first_call: float
    left_to_pytorch: float
    error: float

    @property
    def ratio(self) -> float:
        return min(self.eager, self.inductor) / self.ours

    def cells(self) -> list[str]:
        seconds = (self.ours, self.eager, self.inductor)
        times = (f"{1e3 * x:,.{1 if x > 1e-2 else 3}f}" if x < math.inf else "" for x in seconds)
        rest = f"{self.first_call:.1f}", f"{self.left_to_pytorch:.0%}", f"{self.error:.0e}"
        return [f"{self.ratio:.2f}", *times, *rest]


def tensors_in(result: Any) -> list[torch.Tensor]:
    return [x.detach() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]


def _timed(step: Step, model: Any) -> tuple[float, list[torch.Tensor]]:
    started = time.perf_counter()
    result = step(model)
    return time.perf_counter() - started, result


def _error(found: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Taken in pieces, since a result may fill much of the memory."""
    if [x.shape for x in found] != [y.shape for y in expected]:
        return math.inf
    error = size = 0.0
    for whole in zip(found, expected, strict=True):
        for x, y in zip(*(z.reshape(-1).split(1 << 24) for z in whole), strict=True):
            if not torch.equal(x.isfinite(), y.isfinite()):
                return math.inf
            if x.numel():
                x, y = (z.float().nan_to_num(0, 0, 0) for z in (x, y))
                error, size = (
                    max(error, float((x - y).abs().max())),
                    max(size, float(y.abs().max())),
                )
    return error / max(size, _SMALLEST_SIZE)


def _share_in_pytorch(step: Step, model: Any) -> float:
    with torch.profiler.profile() as profile:
        seconds, _ = _timed(step, model)
    own = (x.self_cpu_time_total for x in profile.key_averages() if x.key.startswith("aten::"))
    return float(sum(own)) / 1e6 / seconds


def disagreement(model: torch.nn.Module, step: Step, in_float64: Step) -> str | None:
    """Where the two differ by more than the tolerance, float64 says which one rounds worse."""
    torch.compiler.reset()
    found, expected = step(torch.compile(copy.deepcopy(model), backend="opwright")), step(model)
    if (error := _error(found, expected)) <= TOLERANCE:
        return None
    exact = in_float64(model.double())
    ours, eager = (_error(x, exact) for x in (found, expected))
    return (
        None
        if ours <= 2 * eager
        else f"off by {error:.0e}; from float64, {ours:.0e} and {eager:.0e}"
    )


def compare(model: torch.nn.Module, step: Step, rounds: int, with_inductor: bool) -> Outcome:
    ours = torch.compile(copy.deepcopy(model), backend="opwright")
    first_call, found = _timed(step, ours)
    expected, contenders = step(model), [model, ours]
    error = _error(found, expected)
    if with_inductor:
        contenders.append(torch.compile(copy.deepcopy(model)))
        if _error(step(contenders[-1]), expected) > TOLERANCE:
            contenders.pop()
    del found, expected
    # A short call is repeated, so that it is not timed with the last contender's caches.
    repeats = max(1, min(int(_SHORTEST_ROUND / _timed(step, model)[0]), _MOST_REPEATS))
    times = [
        [statistics.median(_timed(step, x)[0] for _ in range(repeats)) for x in contenders]
        for _ in range(rounds)
    ]
    eager, own, inductor, *_ = *map(statistics.median, zip(*times, strict=True)), math.inf
    return Outcome(eager, inductor, own, first_call, _share_in_pytorch(step, ours), error)


def _with_empty_cache(measure: Callable[[], Outcome]) -> Outcome | str:
    with tempfile.TemporaryDirectory() as os.environ["OPWRIGHT_CACHE_DIR"]:
        try:
            return measure()
        except Exception as error:
            return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"


def report(rows: Iterable[tuple[str, Callable[[], Outcome]]]) -> dict[str, Outcome | str]:
    """Measures each row in a new process, and prints a table. A row that failed has the cause."""
    lines, ratios, outcomes = [], [], {}
    for title, measure in rows:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            try:
                outcome = pool.submit(_with_empty_cache, measure).result()
            except BrokenProcessPool:
                outcome = "Its process died"
        if isinstance(outcome, str):
            lines.append([title, outcome])
        else:
            lines.append([title, *outcome.cells()])
            ratios.append(outcome.ratio)
        outcomes[title] = outcome
        print(*lines[-1], sep=" | ", file=sys.stderr, flush=True)
    if ratios:
        lines.append(["**Geometric mean**", f"**{statistics.geometric_mean(ratios):.2f}**"])
    header = ["Milliseconds per call", "Ratio", "Opwright", "PyTorch eager", "Inductor"]
    print_table([*header, "First call, s", "In PyTorch", "Error"], lines)
    return outcomes


def all_agree(outcomes: Mapping[str, Outcome | str]) -> bool:
    return all(not isinstance(x, str) and x.error <= TOLERANCE for x in outcomes.values())
