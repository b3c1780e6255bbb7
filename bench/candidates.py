"""Counts the candidates of a search that each contender trains and scores in a minute."""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from bench.contenders import CHECKED_CALL, PEERS
from bench.report import print_table
from bench.steps import RATE, make_step
from opwright import blueprint, optim, search
from opwright.search.evolution import Sieve
from opwright.targets.llvm import machine, team

CONTENDERS = {"opwright": "Opwright", **{name: PEERS[name] for name in ("eager", "compiled")}}
BUDGET, BATCH, BATCHES, VALIDATION = 400_000, 64, 16, 1000
IMAGE, CLASSES = (1, 28, 28), 10
TOLERANCE = 1e-5


class Candidate(NamedTuple):
    title: str
    document: dict[str, Any]
    weights: dict[str, Any]


class Result(NamedTuple):
    first_step: float
    """Seconds to load, build, compile and take one step."""
    later_steps: float
    scoring: float
    losses: list[float]
    accuracy: float

    @property
    def seconds(self) -> float:
        return self.first_step + self.later_steps + self.scoring


def draw(count: int, seed: int) -> list[Candidate]:
    task = search.Task(*[(np.zeros((CLASSES, *IMAGE)), np.arange(CLASSES))] * 3)
    rng, sieve, found = random.Random(seed), Sieve(task, BUDGET), list[Candidate]()
    for genome in (sieve.next([], rng).genome for _ in range(count)):
        ow.seed(0)
        module = blueprint.load(document := genome.document(task)).build()
        weights = {name: x.numpy() for name, x in module.state_dict().items()}
        found.append(Candidate(str(genome), document, weights))
    return found


def _ours(candidate: Candidate) -> tuple[Callable[..., Any], Callable[..., Any]]:
    ow.seed(0)
    ow.telemetry.reset()
    module = blueprint.load(candidate.document).build()
    step = make_step(module, optim.Adam(module.parameters(), RATE))

    def scores(images: Any) -> Any:
        with ow.no_grad():
            return module(ow.Tensor(images)).numpy()

    return lambda images, labels: step(ow.Tensor(images), ow.Tensor(labels)), scores


def _trainees(name: str) -> Callable[[Candidate], tuple[Callable[..., Any], Callable[..., Any]]]:
    if name == "opwright":
        return _ours
    # Its optimizers import this on first use, and no contender's imports are timed.
    import torch._dynamo  # noqa: F401

    from bench.torch_blueprints import trainee

    return lambda x: trainee(x.document, x.weights, RATE, compiled=name == "compiled")


def _serve(pipe: Connection, name: str, candidates: list[Candidate], steps: int) -> None:
    # A group of its own, so that its C++ compilers can be stopped with it.
    os.setpgid(0, 0)
    prepare, rng = _trainees(name), np.random.default_rng(0)
    size = BATCHES * BATCH + VALIDATION
    images = rng.random((size, *IMAGE), np.float32)
    labels = rng.integers(CLASSES, size=size)
    starts = [n % BATCHES * BATCH for n in range(steps)]
    first, *later = [(images[n : n + BATCH], labels[n : n + BATCH]) for n in starts]
    pipe.send(None)
    for candidate in candidates:
        clock = [time.perf_counter()]
        step, scores = prepare(candidate)
        losses = [step(*first)]
        clock.append(time.perf_counter())
        losses += [step(*batch) for batch in later]
        clock.append(time.perf_counter())
        accuracy = np.mean(scores(images[-VALIDATION:]).argmax(-1) == labels[-VALIDATION:])
        clock.append(time.perf_counter())
        checked = [x.item() for x in losses[:CHECKED_CALL]]
        pipe.send(Result(*np.diff(clock), checked, float(accuracy)))


def compete(name: str, candidates: list[Candidate], steps: int, cap: float) -> list[Result]:
    """What a new process with empty compiler caches finishes within `cap` seconds."""
    context, results = multiprocessing.get_context("spawn"), list[Result]()
    pipe, theirs = context.Pipe()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        before = dict(os.environ)
        os.environ.update(OPWRIGHT_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches, TMPDIR=caches)
        process = context.Process(target=_serve, args=(theirs, name, candidates, steps))
        process.start()
        os.environ.clear()
        os.environ.update(before)
        theirs.close()
        try:
            pipe.recv()
            end = time.monotonic() + cap
            while len(results) < len(candidates) and pipe.poll(max(end - time.monotonic(), 0)):
                results.append(pipe.recv())
        except EOFError:
            sys.exit(f"{CONTENDERS[name]} fails on {candidates[len(results)].title}.")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
    return results


def check(
    name: str, candidates: list[Candidate], ours: list[Result], theirs: list[Result]
) -> float:
    """From the same weights, the first losses show that the values and the updates agree."""
    worst = 0.0
    for candidate, a, b in zip(candidates, ours, theirs, strict=False):
        error = float(np.max(np.abs(np.divide(b.losses, a.losses) - 1)))
        if not error <= TOLERANCE:
            sys.exit(f"{CONTENDERS[name]} is off by {error:.1e} from ours on {candidate.title}.")
        worst = max(worst, error)
    return worst


def row(name: str, results: list[Result], steps: int, error: float) -> list[str]:
    if not results:
        return [CONTENDERS[name], "0", *[""] * 5]
    # The candidate that the cap cut short counts for nothing, and nor does its time.
    return [
        CONTENDERS[name],
        str(len(results)),
        f"{60 * len(results) / sum(x.seconds for x in results):.1f}",
        f"{statistics.median(x.first_step for x in results):.3f}",
        f"{statistics.median(1e3 * x.later_steps / (steps - 1) for x in results):.2f}",
        f"{statistics.median(x.scoring for x in results):.3f}",
        "" if name == "opwright" else f"{error:.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.candidates", description=__doc__)
    peers = list(CONTENDERS)[1:]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--candidates", type=int, default=16)
    parser.add_argument("--steps", type=int, default=400, help="training steps for each")
    parser.add_argument("--seconds", type=float, default=90, help="each contender's time cap")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < CHECKED_CALL or options.candidates < 1:
        parser.error(f"It takes at least one candidate and {CHECKED_CALL} steps.")

    candidates, found, rows = draw(options.candidates, options.seed), {}, []
    for name in ("opwright", *options.peers):
        found[name] = compete(name, candidates, options.steps, options.seconds)
        error = check(name, candidates, found["opwright"], found[name])
        rows.append(row(name, found[name], options.steps, error))
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)

    print(f"{team.cores()} cores of {machine.host().cpu}; torch {version('torch')}.")
    print(
        f"{len(candidates)} candidates, each with {options.steps} Adam steps at batch {BATCH} and "
        f"a score on {VALIDATION:,} images; at most {options.seconds:g} s for each contender. "
        "Times are medians."
    )
    header = ["Contender", "Finished", "Per minute", "First step, s", "Later step, ms"]
    header += ["Score, s", "Loss error"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
