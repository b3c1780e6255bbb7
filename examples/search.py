"""Evolves blueprints that read MNIST row by row, and holds the best against a fixed baseline.

    python -m examples.search [FOLDER] [--candidates 48] [--seed 0] [--plot PLOT.png]

MNIST is the digits of LeCun, Cortes and Burges. Without a folder of IDX files, it downloads them.
Every model is trained alike. Validation images decide which survive, and test images decide
nothing. The plot needs `pip install 'opwright[plot]'`.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

import opwright as ow
from examples.genomes import Gene, Genome, Sieve, describe, document, mutant, random_genome
from opwright import blueprint, data, optim

BUDGET = 400_000
"""FLOPs for one image."""
BASELINE = (Gene("convolution", (32, 3)), Gene("convolution", (32, 3)), Gene("flatten"))
STEPS, BATCH, RATE = 400, 64, 1e-2
TRAINING, VALIDATION = 4000, 1000
POPULATION, TOURNAMENT = 10, 4

Split = tuple[np.ndarray, np.ndarray]


class Trial(NamedTuple):
    genome: Genome
    flops: int
    validation: float
    test: float


def splits(folder: Path | None) -> tuple[Split, Split, Split]:
    (images, labels), (test_images, test_labels) = (
        [x.numpy() for x in data.MNIST(folder, train, download=not folder).tensors]
        for train in (True, False)
    )
    order = np.random.default_rng(0).permutation(len(images))
    fitted, held = order[:TRAINING], order[-VALIDATION:]
    return (
        (images[fitted], labels[fitted]),
        (images[held], labels[held]),
        (test_images, test_labels),
    )


def trial(genome: Genome, model: blueprint.Model, sets: tuple[Split, ...], steps: int) -> Trial:
    """Its scores depend on the blueprint alone, and not on what was tried before."""
    ow.seed(0)
    ow.telemetry.reset()
    module = model.build()
    optimizer = optim.Adam(module.parameters(), RATE)
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @ow.jit
    def step(images: ow.Tensor, labels: ow.Tensor) -> None:
        ow.cross_entropy(module(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    def accuracy(images: np.ndarray, labels: np.ndarray) -> float:
        # In pieces of one size, so that validation and test share their kernels.
        pieces = (images[n : n + VALIDATION] for n in range(0, len(images), VALIDATION))
        with ow.no_grad():
            scores = np.concatenate([module(ow.tensor(x)).numpy() for x in pieces])
        return float(np.mean(scores.argmax(-1) == labels))

    (images, labels), validation, test = sets
    for batch in np.random.default_rng(0).integers(len(images), size=(steps, BATCH)):
        step(ow.tensor(images[batch]), ow.tensor(labels[batch]))
        schedule.step()
    return Trial(genome, model.cost(batch=1).flops, accuracy(*validation), accuracy(*test))


def fittest(trials: list[Trial]) -> Trial:
    return max(trials, key=lambda x: x.validation)


def evolve(sets: tuple[Split, ...], sieve: Sieve, seed: int, steps: int) -> Iterator[Trial]:
    """The winner of a small tournament has a child, which takes the place of the least fit."""
    rng, population = random.Random(seed), list[Trial]()
    while True:
        if len(population) < POPULATION:
            genome = random_genome(rng)
        else:
            genome = mutant(fittest(rng.sample(population, TOURNAMENT)).genome, rng)
        if (model := sieve.admit(genome)) is not None:
            child = trial(genome, model, sets, steps)
            population = sorted([*population, child], key=lambda x: -x.validation)[:POPULATION]
            yield child


def draw(trials: list[Trial], baseline: Trial, plot: Path) -> None:
    figure = Figure((10, 4), layout="constrained")
    counts = range(1, len(trials) + 1)
    leaders = [fittest(trials[:n]) for n in counts]
    left, right = figure.subplots(1, 2, sharey=True)
    left.plot(counts, [x.validation for x in trials], ".", color="silver", label="candidates")
    for axes, score, role in (left, "validation", "selects"), (right, "test", "is held out"):
        axes.step(counts, [getattr(x, score) for x in leaders], where="post", label="best so far")
        axes.axhline(getattr(baseline, score), color="black", linestyle="--", label="baseline")
        axes.set(title=f"The {score} set {role}", xlabel="candidates tried")
        axes.legend(loc="lower right")
    left.set(ylabel="accuracy", ylim=(min(leaders[0].test, baseline.test) - 0.05, None))
    figure.savefig(plot)


def main(
    folder: Path | None, plot: Path, candidates: int, seed: int, steps: int = STEPS
) -> tuple[list[Trial], Trial]:
    sets, sieve, trials = splits(folder), Sieve(BUDGET), list[Trial]()
    baseline = trial(BASELINE, blueprint.load(document(BASELINE)), sets, steps)
    search = evolve(sets, sieve, seed, steps)
    for n in range(1, candidates + 1):
        trials.append(x := next(search))
        print(f"{n:3} {x.validation:6.1%} {x.flops:8,} FLOPs  {describe(x.genome)}", flush=True)

    print(f"Rejected without compiling: {dict(sieve.rejected)}")
    for name, x in ("Baseline", baseline), ("Best", fittest(trials)):
        print(f"{name}: validation {x.validation:.1%}, test {x.test:.2%}, {x.flops:,} FLOPs")
        print(f"  {describe(x.genome)}")
    draw(trials, baseline, plot)
    return trials, baseline


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Evolve a model that reads MNIST row by row.")
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--plot", type=Path, default="search.png")
    parser.add_argument("--candidates", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.candidates < 1:
        parser.error("--candidates must be at least 1.")
    try:
        main(**vars(options))
    except ow.Error as error:
        parser.exit(1, f"{error.message}\n")
