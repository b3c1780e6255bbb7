"""How alike two sources are, and which strategy suits them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.blending.config import BlendConfig
from opwright.blending.drafts import Array, Draft, Model
from opwright.blending.matching import cosines
from opwright.blending.sources import Sources

_HIGH_BARRIER = 0.1


@dataclass(frozen=True)
class Compatibility:
    """A figure is None if there is nothing to measure it on."""

    domain_similarity: float
    capability_overlap: float | None
    weight_alignment: float | None
    activation_alignment: float | None
    feature_alignment: float | None
    barrier: float | None
    recommended_strategy: str | None
    reason: str


def analyze_compatibility(
    a: Model,
    b: Model,
    *,
    samples: Any = None,
    data: Any = None,
    data_a: Any = None,
    data_b: Any = None,
    align_outputs: bool = False,
) -> Compatibility:
    """Compares two layers or two networks. `samples` are inputs, and data is (inputs, targets)."""
    config = BlendConfig(align_outputs=align_outputs)
    return analysed(Sources(a, b, config.align_outputs, samples, data, data_a, data_b))


def analysed(sources: Sources) -> Compatibility:
    a, b = sources.drafts.values()
    domains = _overlap(_domain_words(a), _domain_words(b)) or 0.0
    capabilities = _overlap(_capabilities(a), _capabilities(b))
    if sources.mismatch:
        return Compatibility(domains, capabilities, None, None, None, None, None, sources.mismatch)
    weights, activations = _alignments(sources)
    features = _mean([np.array([x]) for x in (weights, activations) if x is not None])
    barrier = sources.barrier(0.5, None) if sources.data else None
    advice = _recommended(sources, barrier)
    return Compatibility(domains, capabilities, weights, activations, features, barrier, *advice)


def _domain_words(draft: Draft) -> set[str]:
    domains = (x["domain"].casefold() for x in draft.layers)
    return {word for x in domains for word in re.findall(r"[^\W_]+", x) or [x]}


def _capabilities(draft: Draft) -> set[str]:
    return {x.casefold() for layer in draft.layers for x in layer["capabilities"]}


def _overlap(first: set[str], second: set[str]) -> float | None:
    return len(first & second) / len(first | second) if first or second else None


def _mean(groups: Iterable[Array]) -> float | None:
    values = [value for group in groups for value in group if not np.isnan(value)]
    return float(np.clip(np.mean(values), -1, 1)) if values else None


def _alignments(sources: Sources) -> tuple[float | None, float | None]:
    pair, partners = sources.pair, sources.partners()
    spaces = pair.symmetry.outputs
    weights = _mean(cosines(pair, partners, n) for n in range(len(spaces)))
    if not sources.samples:
        return weights, None
    layers = zip(sources.correlations, spaces, strict=True)
    return weights, _mean(x[partners[space]] for x, space in layers)


def _recommended(sources: Sources, barrier: float | None) -> tuple[str, str]:
    if sources.pair.difference:
        return "adapter", sources.pair.difference
    if barrier is None:
        return "interpolation", "The shapes agree, and there is no data to adapt on."
    reason = f"Halfway between the sources, interpolation loses {barrier:.4f}."
    is_gradual = barrier > _HIGH_BARRIER and sources.can_adapt
    return "gradual_transfer" if is_gradual else "interpolation", reason
