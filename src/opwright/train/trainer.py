"""`Trainer`: what a user sets up. `run.py` has the loop."""

import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import opwright as ow
from opwright import data, nn, optim
from opwright.errors import ArgumentError, DTypeError
from opwright.train.journal import Record
from opwright.train.progress import plot
from opwright.train.run import Run, TrainingPlan
from opwright.train.step import Measure, Steps
from opwright.train.tally import Tally


class Trainer:
    """Trains `model` on batches `(*inputs, targets)`, to lower `loss(model(*inputs), targets)`.

    `loss` gives a batch's mean. `scheduler` steps after the optimizer or, if it watches for a
    plateau, after each validation. `precision` is float32, or the dtype for `ow.autocast`.
    The model moves to `device`, and batches go wherever the model is.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        loss: Measure,
        *,
        scheduler: optim.lr_scheduler.LRScheduler | None = None,
        metrics: Mapping[str, Measure] | None = None,
        max_grad_norm: float | None = None,
        precision: Any = ow.float32,
        device: str | None = None,
        jit: bool = True,
    ) -> None:
        if not (isinstance(model, nn.Module) and isinstance(optimizer, optim.Optimizer)):
            raise DTypeError(
                "A Trainer takes one of Opwright's modules, then one of its optimizers."
            )
        precision = np.dtype(ow.bfloat16 if precision == "bfloat16" else precision)
        if precision.name not in ("float32", "bfloat16", "float16"):
            raise DTypeError(f"precision must be float32, bfloat16 or float16, not {precision}.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ArgumentError(f"max_grad_norm must be above 0, not {max_grad_norm}.")
        if scheduler and scheduler.optimizer is not optimizer:
            raise ArgumentError("The scheduler belongs to another optimizer.")
        if "loss" in (metrics or {}):
            raise ArgumentError("The name 'loss' is taken. Call the metric something else.")
        self.model, self.optimizer, self.scheduler = model.to(device), optimizer, scheduler
        self.history: list[Record] = []
        self._before_checkpoint: Callable[[], object] | None = None
        self._steps = Steps(
            model, optimizer, loss, dict(metrics or {}), max_grad_norm, precision, jit
        )

    def fit(
        self,
        training: data.DataLoader,
        validation: data.DataLoader | None = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        accumulate: int = 1,
        validate_every: int | None = None,
        patience: int | None = None,
        folder: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        notes: Any = None,
        progress: bool = True,
    ) -> list[Record]:
        """Trains for so many `epochs` or `steps` in all, and returns one record for each step.

        A step joins `accumulate` batches. Validation comes after each epoch, or `validate_every`
        steps; after `patience` of them with no better loss the run stops, and the model gets its
        best weights back. `folder` receives the log, a plot, and a checkpoint each minute or
        `checkpoint_every` steps. `resume` goes on from there. `notes` are saved with it.
        """
        counts = {"epochs": epochs, "steps": steps, "accumulate": accumulate, "patience": patience}
        counts |= {"validate_every": validate_every, "checkpoint_every": checkpoint_every}
        for name, count in counts.items():
            if count is not None and not (isinstance(count, int | np.integer) and count >= 1):
                raise ArgumentError(f"{name} must be a whole number above 0, not {count!r}.")
        if (epochs is None) == (steps is None):
            raise ArgumentError("Say how long to train with either epochs= or steps=.")
        if folder is None and (resume or checkpoint_every or notes is not None):
            raise ArgumentError("Checkpoints and their notes need a folder=.")
        watches = isinstance(self.scheduler, optim.lr_scheduler.ReduceLROnPlateau)
        if validation is None and (patience or validate_every or watches):
            raise ArgumentError(
                "patience, validate_every and a plateau schedule need validation data."
            )
        per_epoch = math.ceil(len(_checked("training", training)) / accumulate)
        plan = TrainingPlan(
            training=training,
            validation=None if validation is None else _checked("validation", validation),
            steps=steps or per_epoch * (epochs or 0),
            steps_per_epoch=per_epoch,
            accumulate=int(accumulate),
            validate_every=validate_every or per_epoch,
            patience=patience,
            folder=None if folder is None else Path(folder).expanduser(),
            checkpoint_every=checkpoint_every,
            notes=notes,
            before_checkpoint=self._before_checkpoint,
        )
        run = Run(plan, self._steps, self.scheduler, resume)
        self.history = run.history
        run.finish(progress)
        return self.history

    def _epoch(self, training: data.DataLoader) -> float:
        """Trains for one epoch, and returns the loss of its batches taken together."""
        self._steps.tally = tally = Tally()
        try:
            self.fit(training, epochs=1, progress=False)
        finally:
            self._steps.tally = None
        return tally.loss

    def evaluate(self, loader: data.DataLoader) -> dict[str, float]:
        """The mean loss and each metric over all of `loader`, in evaluation mode."""
        return self._steps.evaluate(_checked("evaluation", loader))

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws the losses of the last `fit`."""
        plot(self.history, Path(path))


def _checked(purpose: str, loader: data.DataLoader) -> data.DataLoader:
    if not isinstance(loader, data.DataLoader):
        raise DTypeError(f"The {purpose} data must be a DataLoader, not {type(loader).__name__}.")
    if not len(loader):
        raise ArgumentError(f"The {purpose} data has no batches.")
    return loader
