"""Learning-rate schedules.

As in PyTorch, most change the rate that they find, so several on one optimizer multiply.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar, cast

from opwright.errors import ArgumentError
from opwright.ops.checks import at_least, one_of
from opwright.optim.groups import as_group
from opwright.optim.optimizer import Optimizer
from opwright.runtime.context import current
from opwright.signals import uninterrupted

__all__ = [
    "ConstantLR",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
]

_NOT_SAVED = ("optimizer", "lr_lambdas")
_Step = TypeVar("_Step", bound=Callable[..., None])


def _after_a_compiled_call(step: _Step) -> _Step:
    """A rate may be any Python function of the count, so no trace holds a schedule's step."""

    @functools.wraps(step)
    def call(self: "LRScheduler", *args: Any, **kwargs: Any) -> None:
        if current.trace:
            current.trace.defer(
                lambda args, kwargs: step(self, *args, **kwargs),
                args,
                kwargs,
                changes=self._rate_keys(),
            )
        else:
            step(self, *args, **kwargs)

    return cast(_Step, call)


class LRScheduler:
    """A subclass defines `get_lr`, which gives each group's rate for step `last_epoch`."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise ArgumentError(f"A schedule needs an optimizer, not {type(optimizer).__name__}.")
        self.optimizer = optimizer
        self.base_lrs: list[float] = []
        self._note_new_groups()
        self._start()

    def get_lr(self) -> list[float]:
        """Each group's rate for step `last_epoch`. It is for `step` to call: see `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr.")

    def get_last_lr(self) -> list[float]:
        """The rate that each of the optimizer's groups has now."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    @_after_a_compiled_call
    @uninterrupted()
    def step(self) -> None:
        """Inside `ow.jit`, this takes effect when the compiled call returns."""
        self._note_new_groups()
        self.last_epoch += 1
        self._set(self.get_lr())

    def _note_new_groups(self) -> None:
        new = self.optimizer.param_groups[len(self.base_lrs) :]
        self.base_lrs = [*self.base_lrs, *(x.setdefault("initial_lr", float(x["lr"])) for x in new)]

    def _for_each_group(self, values: list[Any]) -> list[Any]:
        """A value that all groups share also serves those that were added later."""
        groups = len(self.optimizer.param_groups)
        if len(values) < groups and values.count(values[0]) < len(values):
            raise ArgumentError("A parameter group was added after the schedule was made.")
        return values + values[:1] * (groups - len(values))

    def _rate_keys(self) -> list[Hashable]:
        return [as_group(group).key("lr") for group in self.optimizer.param_groups]

    def _start(self) -> None:
        self.last_epoch = 0
        self._set(self.get_lr())

    def _set(self, rates: list[float]) -> None:
        if len(rates) != (groups := len(self.optimizer.param_groups)):
            raise ArgumentError(f"The schedule has {len(rates)} rates for {groups} groups.")
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = float(rate)

    def _scaled(self, factor: float) -> list[float]:
        return [rate * factor for rate in self.get_last_lr()]

    def state_dict(self) -> dict[str, Any]:
        """The settings, the place and the present rates, but no functions."""
        own = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}
        return own | {"_last_lr": self.get_last_lr()}

    @uninterrupted()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also sets the optimizer's rates, so the two may be loaded in either order."""
        names = self.state_dict().keys()
        if missing := sorted(names - state_dict.keys()):
            raise ArgumentError(f"The state is not from {type(self).__name__}: no {missing}.")
        self._set(state_dict["_last_lr"])
        vars(self).update({name: state_dict[name] for name in names - {"_last_lr"}})


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(steps so far)`, with one function or one for each group."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
    ) -> None:
        groups = len(optimizer.param_groups)
        self.lr_lambdas = [lr_lambda] * groups if callable(lr_lambda) else list(lr_lambda)
        if len(self.lr_lambdas) != groups:
            raise ArgumentError(
                f"LambdaLR got {len(self.lr_lambdas)} functions for {groups} groups."
            )
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self._for_each_group(self.lr_lambdas), strict=True)
        return [rate * factor(self.last_epoch) for rate, factor in pairs]


class ConstantLR(LRScheduler):
    """The rate times `factor` for `total_iters` steps, and then the whole rate."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor = _share("factor", factor)
        self.total_iters = at_least("ConstantLR", "total_iters", total_iters, 1)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return self._scaled(
            {0: self.factor, self.total_iters: 1 / self.factor}.get(self.last_epoch, 1)
        )


class LinearLR(LRScheduler):
    """A factor that goes in a straight line over `total_iters` steps, and then stays."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self.start_factor = _share("start_factor", start_factor)
        self.end_factor = end_factor and _share("end_factor", end_factor)
        self.total_iters = at_least("LinearLR", "total_iters", total_iters, 1)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_iters:
            return self.get_last_lr()
        rise = self.end_factor - self.start_factor
        before, now = (
            self.start_factor + rise * (n / self.total_iters)
            for n in (self.last_epoch - 1, self.last_epoch)
        )
        return self._scaled(now / before if self.last_epoch else now)


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` once in every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = at_least("StepLR", "step_size", step_size, 1), gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        is_due = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return self._scaled(self.gamma if is_due else 1)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        # A state from PyTorch has the milestones as a table of counts.
        return self._scaled(self.gamma ** Counter(self.milestones)[self.last_epoch])


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = gamma
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self.last_epoch else 1)


class CosineAnnealingLR(LRScheduler):
    """Half a cosine down to `eta_min` over `T_max` steps. After those it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:  # noqa: N803
        self.T_max, self.eta_min = at_least("CosineAnnealingLR", "T_max", T_max, 1), eta_min
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        step, floor = self.last_epoch, self.eta_min
        if step == 0:
            return self.get_last_lr()
        before, now = ((1 + math.cos(math.pi * n / self.T_max)) / 2 for n in (step - 1, step))
        if (step - 1) % (2 * self.T_max) == self.T_max:  # At the floor there is nothing to scale.
            pairs = zip(self.get_last_lr(), self.base_lrs, strict=True)
            return [rate + (first - floor) * now for rate, first in pairs]
        return [floor + (rate - floor) * now / before for rate in self.get_last_lr()]


class SequentialLR(LRScheduler):
    """One schedule after another. At each milestone the next starts from the first rates."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._schedulers, self._milestones = list(schedulers), list(milestones)
        rises = all(a < b for a, b in pairwise([0, *milestones]))
        if len(milestones) != len(schedulers) - 1 or not rises:
            raise ArgumentError(
                f"{len(schedulers)} schedules need {len(schedulers) - 1} rising milestones above "
                f"0, not {self._milestones}."
            )
        if any(
            x.optimizer is not optimizer or isinstance(x, ReduceLROnPlateau) for x in schedulers
        ):
            raise ArgumentError(
                "SequentialLR takes schedules of its optimizer that need no metric."
            )
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        active = self._schedulers[sum(n <= self.last_epoch for n in self._milestones)]
        if self.last_epoch in (0, *self._milestones):
            self._set(self.base_lrs)
            active._start()
        else:
            active.step()
        return self.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [x.state_dict() for x in self._schedulers]}

    @uninterrupted()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        parts = state_dict.get("_schedulers", ())
        if len(parts) != len(self._schedulers):
            raise ArgumentError(
                f"The state has {len(parts)} schedules, not {len(self._schedulers)}."
            )
        for scheduler, part in zip(self._schedulers, parts, strict=True):
            scheduler.load_state_dict(part)
        super().load_state_dict({**state_dict, "_schedulers": self._schedulers})


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once a metric has stalled for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        one_of("ReduceLROnPlateau", "mode", mode, ("min", "max"))
        one_of("ReduceLROnPlateau", "threshold_mode", threshold_mode, ("rel", "abs"))
        groups = len(optimizer.param_groups)
        self.min_lrs = list(min_lr) if isinstance(min_lr, Sequence) else [min_lr] * groups
        if len(self.min_lrs) != groups:
            raise ArgumentError(f"min_lr has {len(self.min_lrs)} rates for {groups} groups.")
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.eps = _share("factor", factor), eps
        self.patience, self.cooldown = patience, cooldown
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        rates = self.get_last_lr()
        if self.num_bad_epochs <= self.patience:
            return rates
        lowered = map(max, self._scaled(self.factor), self._for_each_group(self.min_lrs))
        return [
            new if old - new > self.eps else old for old, new in zip(rates, lowered, strict=True)
        ]

    @_after_a_compiled_call
    @uninterrupted()
    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Inside `ow.jit`, the metric must be a tensor, which is read when the call returns."""
        self.num_bad_epochs += 1
        if self._improves(value := float(metrics)):
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        super().step()
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def _improves(self, value: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return value < bar if self.mode == "min" else value > bar


def _share(name: str, value: float) -> float:
    if not 0 < value <= 1:
        raise ArgumentError(f"{name} must be above 0 and at most 1, not {value}.")
    return value
