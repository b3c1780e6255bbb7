"""A guess at a genome's loss from the trials so far, so that only promising children are trained.

It is a Gaussian process over a bag of features, such as "has a gated layer" or "uses tanh".
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from opwright.search.genomes import Genome
from opwright.search.trials import Trial

_NOISE = 0.1
"""The variance of a score that the features cannot explain."""
_REACH = 3.0
"""Genomes whose features lie this far apart say little of each other."""
_OPTIMISM = 1.5
"""In standard deviations. It favours what has not been tried."""


def most_promising(children: Sequence[tuple[Genome, int]], trials: Sequence[Trial]) -> int:
    """Its position. Each child is a genome with its FLOPs."""
    bags = [_features(*x) for x in (*((x.genome, x.flops) for x in trials), *children)]
    names = list(dict.fromkeys(name for bag in bags for name in bag))
    points = np.array([[bag[name] for name in names] for bag in bags], float)
    distances = np.square(points[:, None] - points).sum(-1)
    kernel, known = np.exp(-distances / (2 * _REACH**2)), len(trials)

    # Ranks, since the few that diverged would otherwise be all that it learns from.
    ranks = np.argsort(np.argsort([x.validation.loss for x in trials], kind="stable"))
    scores = np.array([NormalDist().inv_cdf((n + 0.5) / known) for n in ranks])
    across = kernel[:known, known:]
    weights = np.linalg.solve(kernel[:known, :known] + _NOISE * np.eye(known), across)
    spread = np.sqrt(1 - (weights * across).sum(0))
    return int(np.argmin(scores @ weights - _OPTIMISM * spread))


def _features(genome: Genome, flops: int) -> dict[tuple[object, ...], float]:
    bag = defaultdict[tuple[object, ...], float](float)
    bag["rate",], bag["flops",] = 1.5 * math.log(genome.rate), 2 * math.log(max(flops, 1))
    for gene in genome.genes:
        bag["kind", gene.kind] += 1
        for name, value in gene.settings.items():
            if isinstance(value, str | bool):
                bag[name, value] += 0.5
            else:
                bag[gene.kind, name] += math.log(value) / 4
    return bag
