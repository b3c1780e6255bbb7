"""How a layer learns, and how a network learns across domains."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, field

import opwright as ow
from opwright import optim
from opwright.errors import ArgumentError, DTypeError
from opwright.networks.values import (
    Amount,
    Count,
    Name,
    Options,
    Settings,
    Table,
    check_options,
    checked,
)
from opwright.optim import lr_scheduler

OPTIMIZERS: Table[Callable[..., optim.Optimizer]] = Table(
    "optimizer",
    {
        x.__name__.lower(): x
        for x in (optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad)
    },
)
_SCHEDULES: dict[str, Callable[..., lr_scheduler.LRScheduler]] = {
    "constant": lr_scheduler.ConstantLR,
    "linear": lr_scheduler.LinearLR,
    "step": lr_scheduler.StepLR,
    "multi_step": lr_scheduler.MultiStepLR,
    "exponential": lr_scheduler.ExponentialLR,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "plateau": lr_scheduler.ReduceLROnPlateau,
}
_SCHEDULE_OPTIONS: dict[str, Any] = {
    "mode": Literal["min"],  # A plateau schedule watches the loss.
    "threshold_mode": str,
    "milestones": list[Count],
}
_Overrides = dict[Literal["learning_rate", "l1", "l2"], Amount]


def register_optimizer(name: str, optimizer: Any = None, *, replace: bool = False) -> Any:
    """Names a subclass of `optim.Optimizer` whose groups have an `lr`. Also a decorator."""
    return OPTIMIZERS.register(name, optimizer, replace)


class LearningAlgorithm(Settings, frozen=True):
    """A layer's own way to learn. An `optimizer` or a `learning_rate` of None is the network's.

    `domain_config` gives the neurons of a domain another `learning_rate`, `l1` or `l2`.
    """

    optimizer: Name | None = None
    learning_rate: Amount | None = None
    optimizer_options: Options = field(default_factory=dict)
    scheduler: Name | None = None
    scheduler_options: Options = field(default_factory=dict)
    l1: Amount = 0.0
    l2: Amount = 0.0
    dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    patience: Count | None = None
    min_delta: Amount = 0.0
    domain_config: Annotated[dict[Name, _Overrides], Meta(max_length=256)] = field(
        default_factory=dict
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting, needed in (
            ("optimizer_options", "optimizer"),
            ("scheduler_options", "scheduler"),
            ("min_delta", "patience"),
        ):
            if getattr(self, setting) and getattr(self, needed) is None:
                raise ArgumentError(f"{setting} has no effect without {needed}.")
        if self.optimizer:
            check_optimizer(self.optimizer, self.optimizer_options)
        if self.scheduler:
            Schedule(self)


class MetaLearning(Settings, frozen=True):
    """Reptile: take `inner_steps` on one domain, and keep the share `outer_rate` of the change."""

    inner_steps: Count = 5
    outer_rate: Annotated[float, Meta(gt=0, le=1)] = 0.25


def made_optimizer(name: str, options: Mapping[str, Any], params: list[Any]) -> optim.Optimizer:
    kind = OPTIMIZERS[name]
    if "lr" in options:
        raise ArgumentError("Give the rate as learning_rate, not as an option of the optimizer.")
    check_options(f"the optimizer {name!r}", kind, options)
    optimizer = _built(f"the optimizer {name!r}", kind, params, options)
    if not (isinstance(optimizer, optim.Optimizer) and "lr" in optimizer.defaults):
        raise DTypeError(f"The optimizer {name!r} must be an optim.Optimizer with the setting lr.")
    return optimizer


def check_optimizer(name: str, options: Mapping[str, Any]) -> None:
    made_optimizer(name, options, [_stand_in()])


class Schedule:
    """A factor on a layer's rates, since the network's rate may differ from step to step."""

    def __init__(self, algorithm: LearningAlgorithm) -> None:
        name, options = algorithm.scheduler, algorithm.scheduler_options
        if name not in _SCHEDULES:
            raise ArgumentError(f"A scheduler is one of {', '.join(_SCHEDULES)}, not {name!r}.")
        check_options(f"the scheduler {name!r}", _SCHEDULES[name], options)
        if (options.get("eta_min") or options.get("min_lr")) and not algorithm.learning_rate:
            raise ArgumentError("A schedule's lowest rate needs the layer's own learning_rate.")
        for option, value in options.items():
            checked(f"scheduler's {option}", value, _SCHEDULE_OPTIONS.get(option, Amount))
        self._start, self.watches_loss = algorithm.learning_rate or 1.0, name == "plateau"
        clock = optim.SGD([_stand_in()], self._start)
        self.scheduler = _built(f"the scheduler {name!r}", _SCHEDULES[name], clock, options)

    @property
    def factor(self) -> float:
        return float(self.scheduler.get_last_lr()[0] / self._start)


def _stand_in() -> ow.Tensor:
    return ow.tensor([0.0], requires_grad=True)


def _built(what: str, kind: Callable[..., Any], first: Any, options: Mapping[str, Any]) -> Any:
    try:
        return kind(first, **options)
    except (TypeError, ValueError) as error:
        reason = error.message if isinstance(error, ow.Error) else error
        raise ArgumentError(f"Cannot make {what} with {dict(options)}: {reason}") from None
