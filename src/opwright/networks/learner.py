"""One optimizer for a whole network, made of an optimizer and a schedule for each layer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import opwright as ow
from opwright import nn, optim
from opwright.networks.algorithm import LearningAlgorithm, Schedule, made_optimizer
from opwright.networks.layer import Layer
from opwright.signals import uninterrupted


@dataclass
class _Progress:
    best: float = math.inf
    checks_since: int = 0


class _Section:
    """Parameters that follow one algorithm. Each group holds those of one domain."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        algorithm: LearningAlgorithm,
        fallback: tuple[str, Mapping[str, Any]],
    ) -> None:
        own = algorithm.optimizer
        name, options = (own, algorithm.optimizer_options) if own else fallback
        self.algorithm, self.progress = algorithm, _Progress()
        self.optimizer = made_optimizer(name, options, [{"params": x["params"]} for x in groups])
        self.schedule = Schedule(algorithm) if algorithm.scheduler else None
        self.settings = groups

    @property
    def has_stopped(self) -> bool:
        return self.progress.checks_since >= (self.algorithm.patience or math.inf)

    def set_rates(self, network_rate: float | None) -> None:
        for group, own in zip(self.optimizer.param_groups, self.settings, strict=True):
            choices = (own.get("learning_rate"), network_rate, self.optimizer.defaults["lr"])
            rate = next(x for x in choices if x is not None)
            group["lr"] = float(rate) * (self.schedule.factor if self.schedule else 1.0)

    def step(self) -> None:
        for own in self.settings:
            for weight in own["penalised"] if own["l1"] or own["l2"] else ():
                if weight.grad is not None:
                    weight.grad = _penalised(weight.grad, weight, own["l1"], own["l2"])
        self.optimizer.step()


@ow.primitive
def _penalised(grad: Any, weight: Any, l1: float, l2: float) -> Any:
    return grad + l1 * ow.sign(weight) + 2 * l2 * weight


def _groups(layer: Layer) -> list[dict[str, Any]]:
    algorithm = layer.learning_algorithm
    by_domain: dict[str, dict[str, Any]] = {}
    usual: dict[Any, Any] = {
        "learning_rate": algorithm.learning_rate,
        "l1": algorithm.l1,
        "l2": algorithm.l2,
    }
    for neuron in layer.neurons:
        settings: dict[Any, Any] = usual | algorithm.domain_config.get(neuron.domain, {})
        group = by_domain.setdefault(neuron.domain, settings | {"params": [], "penalised": []})
        group["params"] += neuron.parameters()
        group["penalised"].append(neuron.weights)
    return list(by_domain.values())


class Learner(optim.Optimizer):
    """Has a group for each layer, and a last one for the architecture's own weights, if any."""

    _lowest: float
    _best: dict[str, ow.Tensor]

    def __init__(
        self, network: nn.Module, layers: Sequence[Layer], fallback: tuple[str, Mapping[str, Any]]
    ) -> None:
        self.network, self._layer_count = network, len(layers)
        self._sections = [_Section(_groups(x), x.learning_algorithm, fallback) for x in layers]
        if extras := list(network.architecture.parameters()):
            group = {"params": extras, "l1": 0.0, "l2": 0.0}
            self._sections.append(_Section([group], LearningAlgorithm(), fallback))
        groups = [{"params": [x for g in s.settings for x in g["params"]]} for s in self._sections]
        super().__init__(groups, {"lr": 0.0, "stopped": False})
        self._rate: float | None = None
        self.restart_stopping()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with ow.no_grad():
            for section, group in zip(self._sections, self.param_groups, strict=True):
                if not group["stopped"]:  # Read from the group, so that a compiled step follows.
                    section.step()
        return loss

    def set_rate(self, rate: float | None) -> None:
        """For the layers that have none of their own. None is each optimizer's default."""
        self._rate = rate
        self._refresh()

    @uninterrupted()
    def advance_schedules(self) -> None:
        for section in self._sections:
            if section.schedule and not section.schedule.watches_loss:
                section.schedule.scheduler.step()
        self._refresh()

    @uninterrupted()
    def observe(self, loss: float, weights: dict[str, ow.Tensor] | None = None) -> None:
        """One check for early stopping and plateau schedules, of `weights` or the present ones."""
        for section in self._sections:
            if section.schedule and section.schedule.watches_loss:
                section.schedule.scheduler.step(loss)
            if loss < section.progress.best - section.algorithm.min_delta:
                section.progress = section.progress if section.has_stopped else _Progress(loss)
            else:
                section.progress.checks_since += 1
        if all(x.algorithm.patience for x in self._of_layers) and loss < self._lowest:
            self._lowest, self._best = loss, weights or snapshot(self.network)
        if self.has_stopped and self._best:
            self.network.load_state_dict(self._best)
        self._refresh()

    def restart_stopping(self) -> None:
        self._lowest, self._best = math.inf, {}
        for section in self._sections:
            section.progress = _Progress()
        self._refresh()

    @uninterrupted()
    def forget_moments(self) -> None:
        """In place, so that a compiled step stays valid."""
        with ow.no_grad():
            for optimizer in (x.optimizer for x in self._sections):
                for group in optimizer.param_groups:
                    for weight in group["params"]:
                        for name, value in optimizer.initial_state(weight, group).items():
                            optimizer.state[weight][name].copy_(value)

    def _refresh(self) -> None:
        for section, group in zip(self._sections, self.param_groups, strict=True):
            section.set_rates(self._rate)
            group["lr"] = section.optimizer.param_groups[0]["lr"]
            group["stopped"] = section.has_stopped or self.has_stopped

    @property
    def _of_layers(self) -> list[_Section]:
        return self._sections[: self._layer_count]

    @property
    def has_stopped(self) -> bool:
        return all(x.has_stopped for x in self._of_layers)

    @property
    def needs_loss(self) -> bool:
        return any(
            x.algorithm.patience or (x.schedule and x.schedule.watches_loss) for x in self._sections
        )

    def status(self) -> dict[str, Any]:
        return {
            "learning_rates": [x["lr"] for x in self.param_groups[: self._layer_count]],
            "stopped": [n for n, x in enumerate(self._of_layers) if x.has_stopped],
        }


class Schedules(optim.lr_scheduler.LRScheduler):
    """What a `Trainer` steps, to move every layer's schedule on."""

    optimizer: Learner

    def get_lr(self) -> list[float]:
        if self.last_epoch:
            self.optimizer.advance_schedules()
        return self.get_last_lr()


def snapshot(module: nn.Module) -> dict[str, ow.Tensor]:
    return {name: x.clone() for name, x in module.state_dict().items()}
