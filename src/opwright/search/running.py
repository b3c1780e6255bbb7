"""The search's loop: breed, train, score, write down."""

import json
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

import opwright as ow
from opwright import blueprint, nn
from opwright.errors import ArgumentError
from opwright.files import replacing
from opwright.ops.checks import at_least
from opwright.search import journal
from opwright.search.evolution import FOUNDERS, Candidate, Sieve, ranked
from opwright.search.genomes import Genome
from opwright.search.plotting import plot
from opwright.search.tasks import Task
from opwright.search.trials import BATCH, STEPS, Score, Trial, score, trained

FLOPS, CANDIDATES = 400_000, 60
_OUTPUTS = BLUEPRINT, WEIGHTS, PLOT = "blueprint.json", "weights.safetensors", "search.png"


@dataclass(frozen=True)
class Result:
    """What `run` gives. `model`, `module` and `test` are those of the `best` trial."""

    trials: list[Trial]
    best: Trial
    model: blueprint.Model
    module: nn.Module
    test: Score
    rejected: dict[str, int]
    """For each reason, the genomes that this call turned away without compiling them."""

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws accuracy against cost, and against the number of candidates tried."""
        plot(self.trials, Path(path).expanduser())


def run(
    task: Task,
    *,
    flops: int = FLOPS,
    candidates: int = CANDIDATES,
    steps: int = STEPS,
    batch: int = BATCH,
    seed: int = 0,
    evolve: bool = True,
    start: Sequence[Genome] | None = None,
    folder: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: Callable[[list[Trial]], Any] | None = None,
) -> Result:
    """Trains `candidates` models of at most `flops` for one example, and tests the best.

    The genomes in `start` go first, or else the usual designs. Without `evolve`, the others are all
    random. `folder` keeps the trials, for `resume`, and the best model. `progress` gets the trials.
    """
    least = {"flops": 1, "candidates": 1, "steps": 1, "batch": 2, "seed": 0}
    given = zip(least.items(), (flops, candidates, steps, batch, seed), strict=True)
    flops, candidates, steps, batch, seed = (at_least("search", x, y, n) for (x, n), y in given)
    settings = journal.Settings(task.fingerprint(), flops, steps, batch, seed, bool(evolve))
    folder = None if folder is None else Path(folder).expanduser()
    trials, sieve = _earlier_trials(folder, settings, resume), Sieve(task, flops)
    for trial in trials:
        sieve.admit(trial.genome)
    start = sieve.usual() if start is None else start
    first = [_admitted(genome, sieve) for genome in start[len(trials) :]]

    while len(trials) < candidates:
        # A generator for each trial makes a resumed search the same as an unbroken one.
        rng = random.Random(f"{seed} {len(trials)}")
        parents = trials if evolve and len(trials) >= FOUNDERS else []
        genome, cost, _ = first.pop(0) if first else sieve.next(parents, rng)
        module = trained(genome, task, steps=steps, batch=batch, seed=seed)
        trials.append(Trial(genome, cost, score(module, task.validation)))
        if folder:
            journal.write(folder, settings, trials)
        if progress:
            progress(list(trials))

    best = ranked(trials)[0]
    model = blueprint.load(best.genome.document(task))
    module = trained(best.genome, task, steps=steps, batch=batch, seed=seed)
    if folder:
        with replacing(folder / BLUEPRINT) as draft:
            draft.write_text(json.dumps(model.to_dict(), indent=1), "utf-8")
        ow.save(module.state_dict(), folder / WEIGHTS)
    return Result(trials, best, model, module, score(module, task.test), dict(sieve.rejected))


def _admitted(genome: Genome, sieve: Sieve) -> Candidate:
    blueprint.load(genome.document(sieve.task))
    if (found := sieve.admit(genome)) is None:
        raise ArgumentError(f"{genome} is repeated, or over the budget of {sieve.flops:,} FLOPs.")
    return found


def _earlier_trials(folder: Path | None, settings: journal.Settings, resume: bool) -> list[Trial]:
    if folder is None:
        if resume:
            raise ArgumentError("To resume a search, name its folder.")
        return []
    if not resume:
        if taken := [x for x in (journal.FILE, *_OUTPUTS) if (folder / x).exists()]:
            raise ArgumentError(f"{folder} has a {taken[0]}. Resume, or choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        journal.write(folder, settings, [])
    before, trials = journal.read(folder)
    for name, old in msgspec.structs.asdict(before).items():
        if old != (new := getattr(settings, name)):
            change = "other data" if name == "data" else f"{name}={old}, not {new}"
            raise ArgumentError(f"The search in {folder} began with {change}.")
    return trials
