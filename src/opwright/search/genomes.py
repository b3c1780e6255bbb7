"""A candidate as a list of genes, and the random changes that breed new ones."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, Self

from opwright.errors import ArgumentError
from opwright.search.genes import KINDS, Draft, Gene, Stage
from opwright.search.tasks import Task

RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05)
_MOST_GENES = 12
_SINGLE = (Stage.EMBEDDING, Stage.READOUT)
"""A model that has such a stage has exactly one gene in it."""


class Genome:
    """A model's layers in order, and the peak learning rate that it is trained with."""

    def __init__(self, genes: Iterable[Gene], rate: float = 0.01) -> None:
        self.genes, self.rate = tuple(genes), rate
        if list(self.genes) != _by_stage(self.genes):
            order = ", ".join(x.name.lower() for x in Stage)
            raise ArgumentError(f"The genes of {self} must come by stage: {order}.")

    def document(self, task: Task) -> dict[str, Any]:
        """Its blueprint, which ends with a linear layer that scores each class."""
        node, stage = Draft(task), Stage.IMAGE
        state = {}
        if task.scaling:
            state = {
                x: {"start": y.tolist()}
                for x, y in zip(("mean", "spread"), task.scaling, strict=True)
            }
            node.layers = [node("divide", node("subtract", "x", "mean"), "spread")]
        for gene in self.genes:
            if gene.stage not in _stages(task):
                raise ArgumentError(f"{gene} cannot read inputs of shape {task.shape}.")
            if gene.stage != stage:
                x = node.layers[-1]
                if stage == Stage.IMAGE and len(task.shape) == 3:
                    x = node("permute", x, axes=[0, 2, 3, 1])
                    x = node("reshape", x, shape=["batch", node.time, -1])
                node.layers, stage = [x], gene.stage
            node.layers.append(KINDS[gene.kind].write(node, node.layers[-1], **gene.settings))
        scores = node("linear", node.layers[-1], out_features=task.classes)
        form = {"shape": ["batch", *task.shape], "dtype": task.train.inputs.dtype.name}
        graph = {"inputs": {"x": form}, "state": state, "nodes": node.nodes, "outputs": [scores]}
        return {"format": 1, **graph}

    def to_dict(self) -> dict[str, Any]:
        """As data that JSON can hold."""
        return {"genes": [[x.kind, x.settings] for x in self.genes], "rate": self.rate}

    @classmethod
    def from_dict(cls, given: dict[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        return cls((Gene(kind, **settings) for kind, settings in given["genes"]), given["rate"])

    def __repr__(self) -> str:
        return f"{' > '.join(map(repr, self.genes)) or 'linear'} at rate {self.rate}"


def random_genome(task: Task, rng: random.Random) -> Genome:
    """With up to two layers in each stage."""
    counts = {stage: 1 if stage in _SINGLE else rng.randint(0, 2) for stage in _stages(task)}
    genes = [_random_gene(stage, rng) for stage, count in counts.items() for _ in range(count)]
    return Genome(genes, rng.choice(RATES))


def mutant(genome: Genome, task: Task, rng: random.Random) -> Genome:
    """With a layer added, removed or replaced, or with one setting or the rate changed."""
    genes, rate = list(genome.genes), genome.rate
    change = rng.choice(
        ["insert", "insert", "remove", "replace", "replace", "tune", "tune", "rate"]
    )
    at = rng.randrange(len(genes)) if genes else None
    if change == "rate":
        rate = _neighbour(rate, RATES, rng)
    elif at is None or (change == "insert" and len(genes) < _MOST_GENES):
        # A stage that has earned layers is the likelier to gain from another.
        stages = [*_stages(task), *(x.stage for x in genes)]
        stage = rng.choice([x for x in stages if x not in _SINGLE])
        genes.insert(rng.randint(0, len(genes)), _random_gene(stage, rng))
    elif change == "remove" and genes[at].stage not in _SINGLE:
        del genes[at]
    elif change == "tune" and (settings := genes[at].settings):
        kind, name = genes[at].kind, rng.choice(list(settings))
        value = _neighbour(settings[name], KINDS[kind].choices[name], rng)
        genes[at] = Gene(kind, **settings | {name: value})
    else:
        genes[at] = _random_gene(genes[at].stage, rng)
    return Genome(_by_stage(genes), rate)


def narrowed(genome: Genome, rng: random.Random) -> Genome:
    """With one layer a size narrower, to make room in the budget."""
    genes = list(genome.genes)
    options = [
        (at, name, max(smaller))
        for at, gene in enumerate(genes)
        for name, size in gene.settings.items()
        if name in ("width", "channels")
        and (smaller := [x for x in KINDS[gene.kind].choices[name] if x < size])
    ]
    for at, name, size in rng.sample(options, min(len(options), 1)):
        genes[at] = Gene(genes[at].kind, **genes[at].settings | {name: size})
    return Genome(genes, genome.rate)


def crossed(first: Genome, second: Genome, rng: random.Random) -> Genome:
    """Each stage, and the rate, comes from one parent or the other."""
    parents = {stage: rng.choice([first, second]) for stage in Stage}
    genes = [x for stage, parent in parents.items() for x in parent.genes if x.stage == stage]
    return Genome(genes, rng.choice([first, second]).rate)


def _stages(task: Task) -> list[Stage]:
    if len(task.shape) == 1 and not task.tokens:
        return [Stage.VECTOR]
    first = [Stage.EMBEDDING] * bool(task.tokens) + [Stage.IMAGE] * (len(task.shape) == 3)
    return [*first, Stage.SEQUENCE, Stage.READOUT, Stage.VECTOR]


def _by_stage(genes: Iterable[Gene]) -> list[Gene]:
    return sorted(genes, key=lambda gene: gene.stage)


def _random_gene(stage: Stage, rng: random.Random) -> Gene:
    kinds = {name: x for name, x in KINDS.items() if x.stage == stage}
    (name,) = rng.choices(list(kinds), [x.odds for x in kinds.values()])
    return Gene(name, **{x: rng.choice(values) for x, values in kinds[name].choices.items()})


def _neighbour(value: Any, choices: Sequence[Any], rng: random.Random) -> Any:
    """A number moves to one of the nearest choices, and anything else to any other."""
    if isinstance(value, str):
        return rng.choice([x for x in choices if x != value])
    smaller, larger = [x for x in choices if x < value], [x for x in choices if x > value]
    return rng.choice(smaller[-2:] + larger[:2])
