"""Showing training and sampling as they happen."""

import time
from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from opwright.gpt import GPT
from opwright.train.loop import Recipe, train, validation_loss
from opwright.train.text import Ids

_LINES_IN_A_LOG = 10


def fit(model: GPT, training: Ids, validation: Ids, recipe: Recipe) -> float:
    """Trains with a progress bar, and returns the validation loss."""
    console = Console(stderr=True, highlight=False)
    count = sum(parameter.size for parameter in model.parameters())
    console.print(f"{count:,} parameters, {len(training):,} characters of training text")
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    started, smoothed = time.perf_counter(), 0.0
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task("compiling", total=recipe.steps)
        for step, loss in enumerate(train(model, training, recipe), 1):
            smoothed += (loss - smoothed) / min(step, 20)
            bar.update(task, completed=step, description=f"loss {smoothed:.3f}")
            if not console.is_terminal and step % max(1, recipe.steps // _LINES_IN_A_LOG) == 0:
                console.print(f"step {step}: loss {smoothed:.3f}")
    console.print(f"{recipe.steps:,} steps in {time.perf_counter() - started:.1f} s")
    return validation_loss(model, validation)


def stream(prompt: str, pieces: Iterable[str]) -> None:
    print(prompt, end="")
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
