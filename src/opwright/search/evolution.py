"""Choosing what to train next. Nothing here compiles a kernel."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from opwright import blueprint
from opwright.errors import ArgumentError
from opwright.search.genomes import Genome, crossed, mutant, random_genome
from opwright.search.tasks import Task
from opwright.search.trials import Trial

FOUNDERS = 12
"""So many candidates are drawn at random before any has a child."""
_DRAWS = 4
"""Most random genomes use a small part of the budget, and are not worth training."""
_PARENTS = 6
_CROSSING = 0.25
_ANOTHER_CHANGE = 0.5
_MOST_REJECTIONS = 2000


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """By loss, which chance moves less than it moves accuracy."""
    return sorted(trials, key=lambda x: x.validation.loss)


def offspring(trials: Sequence[Trial], task: Task, rng: random.Random) -> Genome:
    """Each of the best few is half as likely to be a parent as the one above it."""
    best = [x.genome for x in ranked(trials)[:_PARENTS]]
    if rng.random() < _CROSSING:
        child = crossed(best[0], rng.choice(best), rng)
    else:
        (parent,) = rng.choices(best, [0.5**n for n in range(len(best))])
        child = mutant(parent, task, rng)
    while rng.random() < _ANOTHER_CHANGE:
        child = mutant(child, task, rng)
    return child


class _Candidate(NamedTuple):
    genome: Genome
    flops: int
    key: tuple[str, float]


class Sieve:
    """Lets a genome through if it is valid, within the budget and new."""

    def __init__(self, task: Task, flops: int) -> None:
        self.task, self.flops = task, flops
        self.rejected: Counter[str] = Counter()
        self._seen: set[tuple[str, float]] = set()

    def admit(self, genome: Genome) -> int | None:
        """Its FLOPs for one example, if it passes. It will not pass again."""
        if found := self._passed(genome):
            self._seen.add(found.key)
        return found.flops if found else None

    def next(self, parents: Sequence[Trial], rng: random.Random) -> tuple[Genome, int]:
        """The first child of the parents that passes. With none, the largest of a few at random."""
        task, tries = self.task, range(_MOST_REJECTIONS)
        drawn = (
            offspring(parents, task, rng) if parents else random_genome(task, rng) for _ in tries
        )
        passed = islice(filter(None, map(self._passed, drawn)), 1 if parents else _DRAWS)
        if found := max(passed, key=lambda x: x.flops, default=None):
            self._seen.add(found.key)
            return found.genome, found.flops
        raise ArgumentError(
            f"None of {_MOST_REJECTIONS:,} models was new and within {self.flops:,} FLOPs. Raise "
            "that budget, or ask for fewer candidates."
        )

    def _passed(self, genome: Genome) -> _Candidate | None:
        try:
            model = blueprint.load(genome.document(self.task))
            flops = model.cost(batch=2).flops // 2  # Batch norm refuses a single example.
        except blueprint.BlueprintError:
            reason = "invalid"
        else:
            if flops > self.flops:
                reason = "over budget"
            elif (key := (model.hash(), genome.rate)) in self._seen:
                reason = "repeated"
            else:
                return _Candidate(genome, flops, key)
        self.rejected[reason] += 1
        return None
