"""Showing a run: a bar while it goes, and a picture of its losses."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from opwright.extras import extra
from opwright.files import replacing
from opwright.train.journal import Record

_LINES_IN_A_LOG = 10
_STEPS_SMOOTHED = 20
_POINTS_DRAWN = 500


class Display:
    """A bar on standard error or, where that is a file, a few lines."""

    def __init__(self, first: int, last: int, visible: bool) -> None:
        self._console = Console(stderr=True, highlight=False, markup=False, quiet=not visible)
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        self._has_bar = visible and self._console.is_terminal
        self._bar = Progress(
            *columns,
            console=self._console,
            refresh_per_second=4,
            disable=not self._has_bar,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("compiling", total=last, completed=first)
        self._line_every = max(1, last // _LINES_IN_A_LOG)
        self._started, self._steps, self._loss = time.perf_counter(), 0, 0.0
        self._scores = ""

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()
        self.say(f"{self._steps:,} steps in {time.perf_counter() - self._started:.1f} s")

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def show(self, record: Record) -> None:
        self._steps += 1
        self._loss += (record["loss"] - self._loss) / min(self._steps, _STEPS_SMOOTHED)
        step, text = record["step"], f"loss {self._loss:.4g}"
        if "validation" in record:
            self._scores = "".join(
                f", validation {name} {x:.4g}" for name, x in record["validation"].items()
            )
        self._bar.update(self._task, completed=step, description=text + self._scores)
        if not self._has_bar and step % self._line_every == 0:
            self.say(f"step {step}: {text}{self._scores}")
            self._scores = ""


def plot(history: Sequence[Record], path: Path) -> None:
    figure = extra("matplotlib.figure", "plot", "A loss plot").Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    points = np.array([(x["step"], x["loss"]) for x in history]).reshape(-1, 2)
    groups = np.array_split(points, min(len(points), _POINTS_DRAWN)) if history else []
    axes.plot(*np.reshape([group.mean(0) for group in groups], (-1, 2)).T, label="training")
    if checks := [(x["step"], x["validation"]["loss"]) for x in history if "validation" in x]:
        axes.plot(*np.transpose(checks), marker=".", label="validation")
    spans_decades = history and 0 < 30 * points[:, 1].min() < points[:, 1].max()
    axes.set(xlabel="step", ylabel="loss", yscale="log" if spans_decades else "linear")
    axes.legend()
    with replacing(path) as draft:
        figure.savefig(draft, format=path.suffix[1:] or "png")
