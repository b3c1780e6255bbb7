"""Training a blend on both sources' data, by its own learning algorithms."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from fractions import Fraction
from operator import itemgetter
from typing import Any

import numpy as np

import opwright as ow
from opwright.blending.config import BlendConfig
from opwright.blending.datasets import Dataset, tensors_for
from opwright.blending.drafts import Config, Draft
from opwright.data import DataLoader
from opwright.networks import NeuralNetwork
from opwright.networks.losses import of_probabilities
from opwright.networks.random_stream import keeping_the_random_stream
from opwright.networks.specs import is_float
from opwright.runtime.context import recording_gradients

BATCH = 32
_FINEST_RATIO = 8


def adapted(
    draft: Draft, datasets: Sequence[Dataset], repeats: Sequence[float], config: BlendConfig
) -> Draft:
    """`repeats` says how often, on average, an epoch meets each example of each set."""
    if not config.adaptation_epochs:
        return draft
    layers = [_without_rates(x) if config.learning_rate else x for x in draft.layers]
    model = Draft(draft.with_layers(layers), draft.tensors).built()
    is_softmax = [x["activation"] for x in layers[-1]["neurons"]] == ["softmax"]
    mixed = _loss_of_probabilities if is_softmax else _loss
    batches = _batches(draft, datasets, repeats, np.random.default_rng(config.seed))
    with keeping_the_random_stream(), recording_gradients(True):
        ow.seed(config.seed)
        (model if draft.is_network else NeuralNetwork([model])).fit(
            DataLoader(batches, shuffle=True, collate_fn=itemgetter(0), shard=False),
            epochs=config.adaptation_epochs,
            learning_rate=config.learning_rate,
            loss=None if all(x.has_labels for x in datasets) else mixed,
        )
    return Draft(draft.config, Draft.of(model, "After adaptation, the blend").tensors)


def _without_rates(layer: Config) -> Config:
    algorithm = layer["learning_algorithm"]
    overrides = {
        domain: {key: x for key, x in own.items() if key != "learning_rate"}
        for domain, own in algorithm["domain_config"].items()
    }
    plain: Config = {"learning_rate": None, "scheduler": None, "scheduler_options": {}}
    return layer | {"learning_algorithm": algorithm | plain | {"domain_config": overrides}}


def _loss(outputs: Any, targets: Any) -> Any:
    if not is_float(targets):
        return ow.cross_entropy(outputs, targets)
    counts = ~ow.isnan(targets)
    errors = ow.where(counts, outputs - ow.where(counts, targets, 0), 0)
    return (errors * errors).sum() / counts.sum()


def _loss_of_probabilities(outputs: Any, targets: Any) -> Any:
    return (_loss if is_float(targets) else of_probabilities)(outputs, targets)


def _batches(
    draft: Draft, datasets: Sequence[Dataset], repeats: Sequence[float], random: np.random.Generator
) -> list[Any]:
    """Both sets are mixed where their shapes agree. A last batch is filled from the start."""
    wide = np.float64 if draft.dtype == "float64" else np.float32
    whole = [
        [*tensors_for(draft, x.inputs), ow.tensor(x.targets, None if x.has_labels else wide)]
        for x in datasets
    ]
    if draft.architecture == "graph":
        # A graph is one batch, so only whole numbers of each can give the ratio.
        ratios = [Fraction(x).limit_denominator(_FINEST_RATIO) for x in repeats]
        unit = math.lcm(*(x.denominator for x in ratios))
        return [x for x, ratio in zip(whole, ratios, strict=True) for _ in range(int(ratio * unit))]
    groups: dict[Hashable, list[Any]] = defaultdict(list)
    for tensors, times in zip(whole, repeats, strict=True):
        arrays, count = [x.numpy() for x in tensors], len(tensors[0])
        if times != 1:
            rows = np.resize(random.permutation(count), round(times * count))
            arrays = [x[rows] for x in arrays]
        groups[tuple((x.shape[1:], x.dtype) for x in tensors)].append(arrays)
    batches = []
    for group in groups.values():
        arrays = [np.concatenate(x) for x in zip(*group, strict=True)]
        count = len(arrays[0])
        shape = math.ceil(count / BATCH), min(count, BATCH)
        order = np.resize(random.permutation(count), shape)
        batches += [[ow.tensor(x[rows]) for x in arrays] for rows in order]
    return batches
