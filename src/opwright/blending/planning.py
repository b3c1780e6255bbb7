"""Choosing the settings that the caller left open, and refusing those that would do nothing."""

import math
from typing import Any

from opwright.blending.adaptation import BATCH
from opwright.blending.adapters import separable
from opwright.blending.analysis import Compatibility
from opwright.blending.config import BlendConfig, configured
from opwright.blending.errors import BlendError
from opwright.blending.sources import Sources
from opwright.blending.strategies import BUILT_IN, strategy_named

_USUAL_BRIDGES = 2
_FEWEST_STEPS, _MOST_STEPS, _MOST_EPOCHS = 200, 2000, 200
_MOST_PARTED = 0.25


def completed(config: BlendConfig, sources: Sources, analysis: Compatibility) -> BlendConfig:
    def chosen(setting: str, choice: Any) -> BlendConfig:
        is_open = getattr(config, setting) is None
        return configured(config, {setting: choice()}) if is_open else config

    config = chosen("strategy", lambda: _strategy(config, sources, analysis))
    strategy_named(str(config.strategy))
    if config.strategy in BUILT_IN and sources.mismatch:
        raise BlendError(sources.mismatch)
    config = chosen("alignment", lambda: sources.best_alignment)
    config = chosen("bridges", lambda: _USUAL_BRIDGES * (config.strategy == "gradual_transfer"))
    config = chosen("bridge_neurons", lambda: _bridge_neurons(config, sources, analysis))
    config = chosen("adaptation_epochs", lambda: _epochs(config, sources))
    _check(config, sources)
    return config


def _strategy(config: BlendConfig, sources: Sources, analysis: Compatibility) -> str:
    advice = analysis.recommended_strategy
    if advice is None:
        raise BlendError(analysis.reason)
    if config.bridges:
        return "gradual_transfer"
    # The advice is for a blend halfway, and knows nothing of the limit.
    if advice == "gradual_transfer" and (
        0 in (config.adaptation_epochs, config.bridges)
        or _is_allowed(_barrier(config, sources), config)
    ):
        advice = "interpolation"
    return "adapter" if config.bridge_neurons and advice == "interpolation" else advice


def _barrier(config: BlendConfig, sources: Sources) -> float:
    sides = "b" if config.preserve_source_accuracy is False else "ab"
    return sources.barrier(
        config.transfer_weight, config.alignment, config.bridge_neurons or 0, sides
    )


def _is_allowed(barrier: float, config: BlendConfig) -> bool:
    return config.max_accuracy_loss is None or barrier <= config.max_accuracy_loss


def _bridge_neurons(config: BlendConfig, sources: Sources, analysis: Compatibility) -> int:
    """An adapter changes the shape anyway. The less alike the features, the more stay apart."""
    if config.strategy != "adapter":
        return 0
    candidates = separable(sources.pair, sources.partners(config.alignment)).values()
    fewest = min((len(x) for x in candidates if len(x)), default=0)
    return round(_MOST_PARTED * fewest * min(1 - (analysis.feature_alignment or 0), 1))


def _epochs(config: BlendConfig, sources: Sources) -> int:
    """0 where interpolation is good enough. Otherwise, more steps for a higher barrier."""
    is_weighted = config.enhance_target_effectiveness != 1
    is_asked = config.strategy == "gradual_transfer" or config.learning_rate or is_weighted
    if not sources.data or not (is_asked or (sources.can_adapt and config.strategy in BUILT_IN)):
        return 0
    barrier = 1.0 if sources.mismatch else _barrier(config, sources)
    if not is_asked and _is_allowed(barrier, config):
        return 0
    steps = _FEWEST_STEPS + (_MOST_STEPS - _FEWEST_STEPS) * min(max(barrier, 0), 1)
    sets = list(sources.data.values())[: 1 if sources.is_shared else 2]
    rows = (1 - config.holdout) * sum(len(x.targets) for x in sets)
    batches = len(sets) if sets[0].is_graph else math.ceil(rows / BATCH)
    return min(math.ceil(steps / batches / ((config.bridges or 0) + 1)), _MOST_EPOCHS)


def _check(config: BlendConfig, sources: Sources) -> None:
    strategy, is_gradual = config.strategy, config.strategy == "gradual_transfer"
    if not sources.data and (config.adaptation_epochs or config.learning_rate or is_gradual):
        what = "Gradual transfer" if is_gradual else "Adaptation"
        raise BlendError(f"{what} trains the blend, so it needs data, or data_a and data_b.")
    if is_gradual and not (config.adaptation_epochs and config.bridges):
        raise BlendError(
            "Gradual transfer without bridges or adaptation_epochs is only interpolation. Give "
            "1 or more of each, or another strategy."
        )
    if config.learning_rate and not config.adaptation_epochs:
        raise BlendError("learning_rate has no effect with adaptation_epochs=0.")
    if config.preserve_source_accuracy and "a" not in sources.data:
        raise BlendError("preserve_source_accuracy measures a, so it needs data or data_a.")
    if config.enhance_target_effectiveness != 1 and (
        sources.is_shared or len(sources.data) < 2 or not config.adaptation_epochs
    ):
        raise BlendError(
            "enhance_target_effectiveness weighs b's data against a's in adaptation, so it needs "
            "data_a, data_b and adaptation_epochs above 0."
        )
    if config.bridges and strategy in BUILT_IN and not is_gradual:
        raise BlendError(f"bridges is a setting of 'gradual_transfer', not of {strategy!r}.")
    if config.bridge_neurons and strategy == "interpolation":
        raise BlendError("Interpolation keeps the shape. For bridge_neurons, use 'adapter'.")
