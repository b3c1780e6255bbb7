"""Blending from start to end: analysis, settings, strategy, adaptation and validation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opwright.blending.analysis import Compatibility, analysed
from opwright.blending.config import BlendConfig, configured
from opwright.blending.datasets import Dataset, held_out
from opwright.blending.drafts import Draft, Model
from opwright.blending.errors import AccuracyError, BlendError
from opwright.blending.merging import between, merged
from opwright.blending.planning import completed
from opwright.blending.sources import Sources
from opwright.blending.strategies import BUILT_IN, BlendJob, strategy_named
from opwright.blending.validation import Score

_Settings = BlendConfig | Mapping[str, Any] | None
_HELD_TO_THE_LIMIT = {None: "ab", True: "a", False: "b"}
"""The sources whose scores must not fall too far, by `preserve_source_accuracy`."""
_RETREATS = 16


@dataclass(frozen=True)
class BlendReport:
    """How a blend was made, and what was measured at that time."""

    config: BlendConfig
    compatibility: Compatibility
    scores: dict[str, Score]
    """Under "a" and "b", for the sources that came with data."""
    bridges: tuple[Model, ...] = field(repr=False)
    retreat: float = 0.0
    """How far `preserve_source_accuracy` moved the blend back towards a, from 0 to 1."""

    @property
    def validated(self) -> bool:
        """Whether the blend was held to a limit on both sources' data, and kept to it."""
        allowed = self.config.max_accuracy_loss
        kept = [x for x in self.scores.values() if not x.exceeds(allowed)]
        return allowed is not None and len(kept) == 2

    def __str__(self) -> str:
        config = self.config
        lines = [
            f"{'Validated' if self.validated else 'Not validated'}: {config.strategy} at weight "
            f"{config.transfer_weight:g}, alignment {config.alignment!r}, "
            f"adaptation_epochs {config.adaptation_epochs}.",
            *[f"Moved {self.retreat:.0%} of the way back to a."] * bool(self.retreat),
            *(f"On {side}'s data, {x}." for side, x in self.scores.items()),
            *(f"No data was given for {side}." for side in "ab" if side not in self.scores),
        ]
        return "\n".join(lines)


def blend_layers(
    a: Model,
    b: Model,
    config: _Settings = None,
    *,
    samples: Any = None,
    data: Any = None,
    data_a: Any = None,
    data_b: Any = None,
    **options: Any,
) -> Any:
    """A new layer or network between `a` and `b`, with a `blend_report`.

    Data is a pair (inputs, targets). `options` are fields of `BlendConfig`.
    """
    config = configured(config, options)
    sources = Sources(a, b, config.align_outputs, samples, data, data_a, data_b)
    analysis = analysed(sources)
    config = completed(config, sources, analysis)
    training, validation = _divided(sources, config)

    job = BlendJob(sources, config, training)
    made = strategy_named(str(config.strategy))(job)
    *bridges, last = (
        x if isinstance(x, Draft) else Draft.of(x, f"What the strategy {config.strategy!r} gives")
        for x in (made if isinstance(made, list | tuple) and made else [made])
    )
    draft = _named(job._adapted(last), config)

    retreat = 0.0
    if config.preserve_source_accuracy:
        draft, retreat = _preserving(draft, sources, validation["a"], config)

    scores = sources.scores(draft, validation, config.alignment)
    report = BlendReport(config, analysis, scores, tuple(x.built() for x in bridges), retreat)
    held = _HELD_TO_THE_LIMIT[config.preserve_source_accuracy]
    if any(x.exceeds(config.max_accuracy_loss) for side, x in scores.items() if side in held):
        error = AccuracyError(
            f"The blend loses more than the {config.max_accuracy_loss:g} that max_accuracy_loss "
            f"allows.\n{report}\nTry more adaptation_epochs, a learning_rate or bridge_neurons."
        )
        error.report = report
        raise error
    blend = draft.model.to(sources.device)
    blend.blend_report = report
    return blend


def auto_config(
    a: Model,
    b: Model,
    config: _Settings = None,
    *,
    samples: Any = None,
    data: Any = None,
    data_a: Any = None,
    data_b: Any = None,
    **options: Any,
) -> BlendConfig:
    """The settings that `blend_layers` would use with these arguments."""
    config = configured(config, options)
    sources = Sources(a, b, config.align_outputs, samples, data, data_a, data_b)
    return completed(config, sources, analysed(sources))


def align(
    a: Model,
    b: Model,
    alignment: str | None = None,
    *,
    samples: Any = None,
    bridge_neurons: int = 0,
    align_outputs: bool = False,
) -> tuple[Any, Any]:
    """Copies of both in one shape, with units that do the same work in the same place."""
    settings = {"bridge_neurons": bridge_neurons, "align_outputs": align_outputs}
    config = configured(settings, {"alignment": alignment})
    sources = Sources(a, b, config.align_outputs, samples)
    first, second = sources.aligned(config.alignment, config.bridge_neurons)
    return first.built().to(sources.device), second.built().to(sources.device)


def interpolate(a: Model, b: Model, weight: float = 0.5) -> Any:
    """The model that is `weight` of the way from `a` to `b`, neither aligned nor validated."""
    weight, sources = BlendConfig(transfer_weight=weight).transfer_weight, Sources(a, b)
    if difference := sources.pair.difference:
        raise BlendError(f"{difference} Give them one shape with align first.")
    return merged(*sources.aligned("none"), weight).built().to(sources.device)


def _preserving(
    draft: Draft, sources: Sources, data: Dataset, config: BlendConfig
) -> tuple[Draft, float]:
    """The first model on the line from the blend to a that keeps to the limit, if any does."""

    def keeps(model: Draft) -> bool:
        score = sources.scores(model, {"a": data}, config.alignment)["a"]
        return not score.exceeds(config.max_accuracy_loss)

    if keeps(draft):
        return draft, 0.0
    is_own = config.strategy not in BUILT_IN
    a = (
        sources.drafts["a"]
        if is_own
        else sources.aligned(config.alignment, config.bridge_neurons)[0]
    )
    own, theirs = ({name: x.shape for name, x in y.tensors.items()} for y in (draft, a))
    for n in range(1, _RETREATS) if own == theirs else ():
        model = Draft(draft.config, between(draft.tensors, a.tensors, n / _RETREATS))
        if keeps(model):
            return model, n / _RETREATS
    return draft, 0.0


def _divided(sources: Sources, config: BlendConfig) -> tuple[dict[str, Dataset], ...]:
    """The data to adapt on, and the data to validate on."""
    if not config.adaptation_epochs:
        return {}, sources.data
    masks = held_out(list(sources.data.values()), config.holdout, config.seed)
    training, validation = {}, {}
    for (side, data), mask in zip(sources.data.items(), masks, strict=True):
        if mask[data.counted].all() or not mask[data.counted].any():
            raise BlendError(
                f"{data.name} has too few distinct examples to adapt on some and to hold out "
                f"{config.holdout:g} of them. Give more, or adaptation_epochs=0."
            )
        training[side], validation[side] = data.only(~mask), data.only(mask)
    if sources.is_shared and not config.align_outputs:
        del training["b"]
    return training, validation


def _named(draft: Draft, config: BlendConfig) -> Draft:
    layers = [dict(x) for x in draft.layers]
    for n, layer in enumerate(layers):
        if config.name:
            layer["name"] = f"{config.name}-{n}" if draft.is_network else config.name
        if config.domain:
            layer["domain"] = config.domain
    return Draft(draft.with_layers(layers), draft.tensors)
