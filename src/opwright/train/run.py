"""The loop of one run, from its start or its checkpoint to its end."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import opwright as ow
from opwright import data, distributed, nn, optim, storage
from opwright.errors import ArgumentError, MissingExtraError, NonFiniteError
from opwright.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from opwright.train.interrupts import Interrupts, leave
from opwright.train.journal import PLOT, Journal, Record
from opwright.train.progress import Display, plot
from opwright.train.settings import Settings
from opwright.train.step import Batch, Steps, batches_of
from opwright.train.stopping import Best

_SECONDS_BETWEEN_CHECKPOINTS = 60


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    training: data.DataLoader
    validation: data.DataLoader | None
    steps: int
    steps_per_epoch: int
    accumulate: int
    validate_every: int
    patience: int | None
    folder: Path | None
    checkpoint_every: int | None
    notes: Any
    before_checkpoint: Callable[[], object] | None


class Run:
    def __init__(
        self, plan: TrainingPlan, steps: Steps, scheduler: LRScheduler | None, resume: bool
    ):
        self._plan, self._steps, self._scheduler = plan, steps, scheduler
        self._model, self._is_first = steps.model, distributed.get_rank() == 0
        self._journal = journal = Journal(plan.folder) if plan.folder and self._is_first else None
        parts: dict[str, Any] = {
            "loader": plan.training,
            "scheduler": scheduler,
            "scaler": steps.scaler,
        }
        parts |= {"model": steps.model, "optimizer": steps.optimizer}
        self._parts = {name: x for name, x in parts.items() if x is not None}
        self._settings = Settings(steps.optimizer, scheduler)

        self._step, self._seed, self._best = 0, 0, Best()
        if plan.folder:
            self._check_that_all_can_be_saved()
        self._seed, saved = distributed.on_first(
            lambda: (ow.get_rng_state(), journal and journal.saved_state(resume))
        )
        self._is_resumed = bool(saved)
        if saved:
            self._restore(saved)
        distributed.broadcast(
            dict.fromkeys([*self._model.parameters(), *self._model.buffers(), *steps.parameters()])
        )
        self._never_finite = _not_finite(self._model)  # Such as a mask.
        self.history = journal.rewind(self._step) if journal else []
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def finish(self, progress: bool) -> None:
        try:
            self._finish(progress)
        finally:
            self._settings.remember()

    def _finish(self, progress: bool) -> None:
        plan = self._plan
        if not self._model.training:
            self._model.train()
        self._steps.clear_gradients()
        display = Display(self._step, plan.steps, progress and self._is_first)
        with display, Interrupts(enabled=plan.folder is not None) as interrupts:
            if self._step:
                display.say(f"Resuming from step {self._step}")
            groups, stop = self._groups(), 0
            while self._step < plan.steps and not (stop or self._is_out_of_patience):
                stop = self._advance(groups, interrupts)
                display.show(self.history[-1])
                if self._is_checkpoint_due:
                    self._save()
            self._save()
            if stop and self._journal:
                display.say(f"Interrupted. Saved step {self._step} in {self._journal.checkpoint}")
            elif self._is_out_of_patience:
                display.say(f"Stopped early: step {self._best.step} had the best validation loss")
            self._plot(display)
        if stop := stop or interrupts.pending:
            leave(stop)
        if plan.patience and self._best.weights:
            self._model.load_state_dict(self._best.weights)
        # What the script does next must not depend on whether this process took the last step.
        self._seed_draws(self._step + 1)
        if (place := plan.training.state_dict())["batches"]:
            plan.training.load_state_dict(place | {"epoch": place["epoch"] + 1, "batches": 0})

    def _seed_draws(self, step: int) -> None:
        """Each step of each process has draws of its own, which no checkpoint has to remember."""
        ow.seed(self._seed << 96 | distributed.get_rank() << 64 | step)

    def _groups(self) -> Iterator[list[Batch]]:
        """The batches of each step. An epoch's last step takes what is left of it."""
        while True:
            batches = batches_of(self._plan.training)
            while group := list(islice(batches, self._plan.accumulate)):
                yield group

    def _advance(self, groups: Iterator[list[Batch]], interrupts: Interrupts) -> int:
        """Takes a step. Returns the signal that any process has had, so that all stop together."""
        plan, step = self._plan, self._step + 1
        self._seed_draws(step)
        rate = float(self._steps.optimizer.param_groups[0]["lr"])
        loss = self._steps.take(next(groups))
        signals = distributed.gather(interrupts.pending)
        self._step = step
        record: Record = {"step": step, "epoch": (step - 1) // plan.steps_per_epoch + 1}
        record |= {"loss": self._finite("loss", loss), "lr": rate}
        if self._scheduler and not isinstance(self._scheduler, ReduceLROnPlateau):
            self._step_schedule()
        if plan.validation is not None and (step % plan.validate_every == 0 or step == plan.steps):
            record["validation"] = self._validate(plan.validation)
        self.history.append(record)
        if self._journal:
            self._journal.append(record)
        return int(max(signals))

    def _validate(self, loader: data.DataLoader) -> dict[str, float]:
        scores = self._steps.evaluate(loader)
        loss = self._finite("validation loss", scores["loss"])
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._step_schedule(loss)
        if self._plan.patience:
            self._best.compare(loss, self._step, self._model)
        return scores

    def _step_schedule(self, *metric: float) -> None:
        assert self._scheduler
        try:
            self._scheduler.step(*metric)
        except (ArithmeticError, TypeError, ValueError) as error:
            if not self._is_resumed or isinstance(error, ow.Error):
                raise
            raise ArgumentError(
                f"The schedule that was restored from {self._plan.folder} gives no learning rate "
                f"after step {self._step}: {error}."
            ) from error

    @property
    def _is_out_of_patience(self) -> bool:
        return self._best.checks_since >= (self._plan.patience or math.inf)

    def _finite(self, name: str, value: float) -> float:
        if not math.isfinite(value):
            raise self._diverged(f"The {name} became {value}")
        return value

    def _diverged(self, what: str) -> NonFiniteError:
        message = f"{what} at step {self._step}. Lower the learning rate, or check the data."
        if self._journal and self._saved_step:
            message += f" {self._journal.checkpoint} still holds step {self._saved_step}."
        return NonFiniteError(message)

    def _plot(self, display: Display) -> None:
        try:
            if self._journal:
                plot(self.history, self._journal.folder / PLOT)
        except MissingExtraError as error:
            display.say(error.message)

    # Checkpoints

    @property
    def _is_checkpoint_due(self) -> bool:
        if every := self._plan.checkpoint_every:
            return self._step % every == 0
        return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self) -> None:
        if self._step == self._saved_step:
            return
        # A finite loss can have a gradient that is not, and the next loss would tell too late.
        if spoilt := [x for x in _not_finite(self._model) if x not in self._never_finite]:
            raise self._diverged(f"The {spoilt[0]} stopped being finite")
        if self._journal:
            if self._plan.before_checkpoint:
                self._plan.before_checkpoint()
            self._journal.save(self._state())
        self._saved_step, self._saved_at = self._step, time.monotonic()

    def _state(self) -> dict[str, Any]:
        counts = {"step": self._step, "seed": self._seed, "accumulate": self._plan.accumulate}
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        others = {"settings": self._settings.given, "best": vars(self._best)}
        return counts | parts | others | {"notes": self._plan.notes}

    def _check_that_all_can_be_saved(self) -> None:
        storage.flattened(self._state())
        if {*self._steps.parameters()} - {*self._model.parameters(), *self._model.buffers()}:
            raise ArgumentError(
                "The optimizer trains a tensor that is not in the model, so checkpoints would "
                "lack it. Assign it to an attribute of the model, as an nn.Parameter."
            )

    def _restore(self, saved: dict[str, Any]) -> None:
        with storage.reading(self._plan.folder, "holds a damaged checkpoint", "resume from"):
            if saved["accumulate"] != self._plan.accumulate:
                raise ArgumentError(f"it has accumulate={saved['accumulate']}.")
            if ("scheduler" in saved) != ("scheduler" in self._parts):
                raise ArgumentError("only one of the two runs has a scheduler.")
            for name, part in self._parts.items():
                _check_kinds(name, saved[name], part.state_dict())
                if name not in ("optimizer", "scheduler"):
                    part.load_state_dict(saved[name])
            self._settings.restore(saved)
            _check_steppable(self._steps.optimizer)
        self._step, self._seed, self._best = saved["step"], saved["seed"], Best(**saved["best"])


def _check_steppable(optimizer: optim.Optimizer) -> None:
    """Only a subclass's own `step` can use state other than tensors."""
    kept = (item for state in optimizer.state.values() for item in state.items())
    for name, value in kept if type(optimizer).step is optim.Optimizer.step else ():
        if not isinstance(value, ow.Tensor):
            raise ArgumentError(f"its optimizer's {name!r} is no tensor.")


def _check_kinds(name: str, saved: Any, own: Any) -> None:
    """A part takes its settings on trust, and would fail only in some later step."""
    if isinstance(own, int | float):
        if not isinstance(saved, int | float | ow.Tensor | None):
            raise ArgumentError(f"its {name} is no number.")
    elif isinstance(own, dict):
        for key in own.keys() & saved.keys():
            _check_kinds(f"{name}.{key}", saved[key], own[key])
    elif isinstance(own, list | tuple) and saved is not None:
        for n, (theirs, ours) in enumerate(zip(saved, own, strict=False)):
            _check_kinds(f"{name}.{n}", theirs, ours)


def _not_finite(model: nn.Module) -> list[str]:
    kinds = {"parameter": model.named_parameters(), "buffer": model.named_buffers()}
    return [
        f"{kind} {name}"
        for kind, members in kinds.items()
        for name, x in members
        if not np.isfinite(x.numpy()).all()
    ]
