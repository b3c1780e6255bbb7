"""Choosing what to train next. Nothing here compiles a kernel."""

import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from opwright import blueprint
from opwright.errors import ArgumentError
from opwright.search.designs import designs
from opwright.search.genes import KINDS, Gene, Stage
from opwright.search.genomes import Genome, crossed, mutant, narrowed, random_genome
from opwright.search.surrogate import most_promising
from opwright.search.tasks import Task
from opwright.search.trials import Trial

FOUNDERS = 20
"""So many candidates are tried before any has a child: the usual designs, then random ones."""
_DRAWS = 4
"""The largest of so many random genomes is trained. Most use little of the budget, and are poor."""
_CHILDREN = 16
"""The most promising of so many is trained."""
_PARENTS = 6
_OTHER_NICHE, _CROSSING = 0.5, 0.25
_ANOTHER_CHANGE = 0.3
_MOST_NARROWINGS = 4
_MOST_REJECTIONS = 1000
_LARGEST_DESIGN = 64


class Candidate(NamedTuple):
    genome: Genome
    flops: int
    """For one example."""
    key: tuple[str, float]
    """The same for genomes that compute and learn alike."""


def ranked(trials: Sequence[Trial]) -> list[Trial]:
    """By loss, which chance moves less than it moves accuracy."""
    return sorted(trials, key=lambda x: x.validation.loss)


def offspring(trials: Sequence[Trial], task: Task, rng: random.Random) -> Genome:
    """A parent is one of the best few or, so that no family takes over, the best of its niche."""
    best = [x.genome for x in ranked(trials)]
    niches = list(dict.fromkeys(map(_niche, best)))
    leaders = [next(x for x in best if _niche(x) == niche) for niche in niches[:_PARENTS]]
    (parent,) = rng.choices(best[:_PARENTS], [0.5**n for n in range(len(best[:_PARENTS]))])
    if rng.random() < _OTHER_NICHE:
        parent = rng.choice(leaders)
    if rng.random() < _CROSSING:
        child = crossed(parent, rng.choice(leaders), rng)
    else:
        child = mutant(parent, task, rng)
    while rng.random() < _ANOTHER_CHANGE:
        child = mutant(child, task, rng)
    return child


def _niche(genome: Genome) -> tuple[str, ...]:
    """What does the main work: its first large layer, and its readout."""
    main = [x.kind for x in genome.genes if x.stage != Stage.EMBEDDING and KINDS[x.kind].odds > 1]
    return (*main[:1], *(x.kind for x in genome.genes if x.stage == Stage.READOUT))


class Sieve:
    """Lets a genome through if it is valid, within the budget and new."""

    def __init__(self, task: Task, flops: int) -> None:
        self.task, self.flops = task, flops
        self.rejected: Counter[str] = Counter()
        self._seen: set[tuple[str, float]] = set()

    def admit(self, genome: Genome) -> Candidate | None:
        """If it passes, it will not pass again."""
        if self._passes(found := self._costed(genome)) and found:
            self._seen.add(found.key)
            return found
        return None

    def usual(self) -> list[Genome]:
        """Each of the usual designs that fits the budget, as large as it can be."""

        def is_too_large(genes: list[Gene]) -> bool:
            found = self._costed(Genome(genes))
            return not found or found.flops > self.flops

        sizes, found = range(1, _LARGEST_DESIGN + 1), []
        for design in designs(self.task):
            if size := bisect_left(sizes, True, key=lambda n: is_too_large(design(n))):
                found.append(Genome(design(size)))
        return found

    def next(self, parents: Sequence[Trial], rng: random.Random) -> Candidate:
        """A child of the parents that passes. With no parents, a random genome."""

        def drawn() -> Candidate | None:
            task = self.task
            found = self._costed(
                offspring(parents, task, rng) if parents else random_genome(task, rng)
            )
            for _ in range(_MOST_NARROWINGS):
                if found and found.flops > self.flops:
                    found = self._costed(narrowed(found.genome, rng))
            return found

        passed = filter(self._passes, (drawn() for _ in range(_MOST_REJECTIONS)))
        if found := [x for x in islice(passed, _CHILDREN if parents else _DRAWS) if x]:
            largest = max(found, key=lambda x: x.flops)
            chosen = found[most_promising([x[:2] for x in found], parents)] if parents else largest
            self._seen.add(chosen.key)
            return chosen
        raise ArgumentError(
            f"None of {_MOST_REJECTIONS:,} models was new and within {self.flops:,} FLOPs. Raise "
            "that budget, or ask for fewer candidates."
        )

    def _costed(self, genome: Genome) -> Candidate | None:
        try:
            model = blueprint.load(genome.document(self.task))
            flops = model.cost(batch=2).flops // 2  # Batch norm refuses a single example.
        except blueprint.BlueprintError:
            return None
        return Candidate(genome, flops, (model.hash(), genome.rate))

    def _passes(self, x: Candidate | None) -> bool:
        if not x:
            reason = "invalid"
        elif x.key in self._seen:
            reason = "repeated"
        elif x.flops > self.flops:
            reason = "over budget"
        else:
            return True
        self.rejected[reason] += 1
        return False
