"""The ways to make one model from two."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from opwright.blending.adaptation import adapted
from opwright.blending.config import BlendConfig
from opwright.blending.datasets import Dataset
from opwright.blending.drafts import Draft, Model
from opwright.blending.errors import BlendError
from opwright.blending.merging import between, merged
from opwright.blending.sources import Sources


class BlendJob:
    """What a strategy is given. `a` and `b` are copies, which it may change."""

    def __init__(self, sources: Sources, config: BlendConfig, training: dict[str, Dataset]) -> None:
        self._sources, self._training, self.config = sources, training, config

    @cached_property
    def a(self) -> Any:
        """A copy of the first source, as it was given."""
        return self._sources.drafts["a"].built()

    @cached_property
    def b(self) -> Any:
        """A copy of the second source, as it was given."""
        return self._sources.drafts["b"].built()

    def aligned(self) -> tuple[Model, Model]:
        """The sources in one shape and one order, as the config asks."""
        a, b = self._aligned()
        return a.built(), b.built()

    def adapt(self, model: Model) -> Model:
        """A copy that has trained for `adaptation_epochs`. It never sees the validation data."""
        copy: Model = self._adapted(Draft.of(model, "The model to adapt")).built()
        return copy

    def _aligned(self) -> tuple[Draft, Draft]:
        return self._sources.aligned(self.config.alignment, self.config.bridge_neurons)

    def _adapted(self, draft: Draft) -> Draft:
        data = [
            self._sources.moved(side, x, draft, self.config.alignment)
            for side, x in self._training.items()
        ]
        factor = self.config.enhance_target_effectiveness
        repeats = {"a": max(1 / factor, 1), "b": max(factor, 1)}
        return adapted(draft, data, [repeats[side] for side in self._training], self.config)


def _adapter(job: BlendJob) -> Any:
    return merged(*job._aligned(), job.config.transfer_weight)


def _interpolation(job: BlendJob) -> Any:
    if difference := job._sources.pair.difference:
        raise BlendError(f"{difference} Interpolation needs one shape, so use strategy='adapter'.")
    return _adapter(job)


def _gradual_transfer(job: BlendJob) -> Any:
    """Each bridge takes a step from the one before towards b, and recovers before the next."""
    a, b = job._aligned()
    stops = np.linspace(0, job.config.transfer_weight, (job.config.bridges or 0) + 2).tolist()
    if shares := job.config.interpolation_weights:
        stops = [0, *(1 - x for x in shares)]
    path, tensors = [], a.tensors
    for n in range(1, len(stops)):
        step = (stops[n] - stops[n - 1]) / (1 - stops[n - 1])
        bridge = Draft(merged(a, b, stops[n]).config, between(tensors, b.tensors, step))
        if n < len(stops) - 1:  # The last stop is the blend, which is adapted as any other is.
            bridge = job._adapted(bridge)
        path.append(bridge)
        tensors = bridge.tensors
    return path


BUILT_IN: dict[str, Callable[[BlendJob], Any]] = {
    "interpolation": _interpolation,
    "gradual_transfer": _gradual_transfer,
    "adapter": _adapter,
}
_strategies = dict(BUILT_IN)


def register_strategy(name: str, strategy: Any = None, *, replace: bool = False) -> Any:
    """Names `strategy(job)`, which gives the blend, or a list of bridges that ends in it.

    Also a decorator.
    """
    if not isinstance(name, str) or not name:
        raise BlendError(f"A strategy needs a name, not {name!r}.")
    if strategy is None:
        return lambda decorated: register_strategy(name, decorated, replace=replace)
    if not callable(strategy):
        raise BlendError(f"The strategy {name!r} must be callable, not {strategy!r}.")
    if name in BUILT_IN:
        raise BlendError(f"The strategy {name!r} is built in. Choose another name.")
    if _strategies.get(name, strategy) is not strategy and not replace:
        raise BlendError(f"The strategy {name!r} exists already. Pass replace=True.")
    _strategies[name] = strategy
    return strategy


def strategy_named(name: str) -> Callable[[BlendJob], Any]:
    if name not in _strategies:
        raise BlendError(
            f"There is no strategy {name!r}. Use one of {', '.join(_strategies)}, or call "
            "blending.register_strategy first."
        )
    return _strategies[name]
