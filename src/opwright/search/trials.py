"""Training and scoring one candidate. Every candidate is treated alike."""

import math
from typing import NamedTuple

import numpy as np

import opwright as ow
from opwright import blueprint, nn, optim
from opwright.search.genomes import Genome
from opwright.search.tasks import Split, Task

STEPS, BATCH = 400, 128
_WARM_UP = 0.05
"""The share of the steps over which the learning rate rises. A cosine then takes it to 0."""
_SCORED_AT_ONCE = 500


class Score(NamedTuple):
    """The mean cross-entropy, which is infinite for a model that diverged, and the share right."""

    loss: float
    accuracy: float


class Trial(NamedTuple):
    """A candidate, its FLOPs for one example, and its score on the validation set."""

    genome: Genome
    flops: int
    validation: Score


def trained(
    genome: Genome, task: Task, *, steps: int = STEPS, batch: int = BATCH, seed: int = 0
) -> nn.Module:
    """The genome's model after Adam's steps. It depends on nothing that ran before."""
    stream = ow.get_rng_state()
    try:
        ow.seed(seed)
        module = blueprint.load(genome.document(task)).build()
    finally:
        ow.set_rng_state(stream)
    ow.telemetry.reset()
    optimizer = optim.Adam(module.parameters(), genome.rate)

    def share(step: int) -> float:
        rising = (step + 1) / max(_WARM_UP * steps, 1)
        return min(rising, (1 + math.cos(math.pi * step / steps)) / 2)

    schedule = optim.lr_scheduler.LambdaLR(optimizer, share)

    @ow.jit
    def learn(inputs: ow.Tensor, labels: ow.Tensor) -> None:
        ow.cross_entropy(module(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    rng = np.random.default_rng(seed)
    for _ in range(steps):
        rows = rng.integers(len(task.train.labels), size=batch)
        learn(*(ow.tensor(x[rows]) for x in task.train))
        schedule.step()
    return module.eval()


def score(module: nn.Module, examples: Split) -> Score:
    """Of a trained model on one of a task's sets."""
    inputs, labels = examples
    # The pieces have one size, the last by wrapping round, so that they share their kernels.
    size = min(_SCORED_AT_ONCE, len(inputs))
    pieces = (np.arange(n, n + size) % len(inputs) for n in range(0, len(inputs), size))
    with ow.no_grad():
        scores = np.concatenate([module(ow.tensor(inputs[x])).numpy() for x in pieces])
    scores = scores[: len(labels)]
    if not np.isfinite(scores).all():
        return Score(math.inf, 0.0)
    loss = ow.cross_entropy(scores, labels)
    return Score(float(loss), float(np.mean(scores.argmax(-1) == labels)))
