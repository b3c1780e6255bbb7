"""Times Opwright beside its peers, and prints Markdown tables."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

from bench import limits, report
from bench.contenders import PEERS
from bench.processes import Contender
from bench.report import Row
from bench.workloads import EVERY, SUITES, WORKLOADS
from opwright.targets.llvm import machine, team

TOLERANCE = 1e-4
_MODELS = {"models": "PyTorch models", "held-out": "PyTorch models that nothing was tuned on"}
_SETTLE_SECONDS = 0.05
"""Long enough for the last contender's idle threads to stop spinning."""


@contextmanager
def started(peers: list[str]) -> Iterator[dict[str, Contender]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as closing:
        contenders = {}
        for name in ("reference", "opwright", *peers):
            contenders[name] = Contender(name, Path(folder))
            closing.callback(contenders[name].close)
        yield contenders


def compete(name: str, contenders: dict[str, Contender], rounds: int, best: limits.Limits) -> Row:
    workload = EVERY[name]
    entered = ["opwright", *(x for x in getattr(workload, "peers", PEERS) if x in contenders)]
    contenders["reference"].enter(name)
    first_calls, errors = {}, {}
    for who in entered:
        first_calls[who], errors[who] = contenders[who].enter(name)
        if not errors[who] <= TOLERANCE:
            sys.exit(f"{who} is off by {errors[who]:.1e} from float64 on {name}.")
    times: dict[str, list[float]] = {who: [] for who in entered}
    for who in entered * rounds:
        time.sleep(_SETTLE_SECONDS)
        times[who] += contenders[who].time_round()
    medians = {who: statistics.median(found) for who, found in times.items()}
    limit = max(workload.bytes / best.bytes_per_second, workload.flops / best.flops_per_second)
    row = Row(name, workload.title, medians, first_calls, limit, errors["opwright"])
    print(*row.cells(), sep=" | ", file=sys.stderr, flush=True)
    return row


def model_bars(suite: str, rounds: int, with_inductor: bool) -> list[report.Bar]:
    # Imported late, since each contender's process imports this module too.
    from bench import architectures, beside_eager

    print(f"\n{_MODELS[suite]}")
    found = architectures.outcomes(architectures.SUITES[suite], rounds, with_inductor)
    if not beside_eager.all_agree(found):
        sys.exit("A model failed, or disagrees with eager.")
    return [report.Bar(name, x.ratio) for name, x in found.items() if not isinstance(x, str)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    suites = [*_MODELS, *SUITES]
    parser.add_argument("--rows", nargs="+", choices=[*suites, *EVERY], default=suites)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--chart", type=Path, help="an image file to draw the ratios in")
    options = parser.parse_args()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        best = pool.submit(limits.measure).result()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "jax", "llvmlite"))
    bandwidth, rate = best
    print(f"{team.cores()} cores of {machine.host().cpu}; {versions}.")
    print(f"Limits: {bandwidth / 1e9:.0f} GB/s and {rate / 1e9:.0f} GFLOP/s.")

    bars = {
        title: model_bars(suite, options.rounds, "compiled" in options.peers)
        for suite, title in _MODELS.items()
        if suite in options.rows
    }
    names = [name for row in options.rows if row not in _MODELS for name in SUITES.get(row, [row])]
    # The main rows also time a first call, so each gets new processes. The others share theirs.
    heats = [[x] for x in names if x in WORKLOADS] + [[x for x in names if x not in WORKLOADS]]
    rows = []
    for heat in filter(None, heats):
        with started(options.peers) as contenders:
            rows += [compete(name, contenders, options.rounds, best) for name in heat]
    if rows:
        report.print_tables(rows)
    if options.chart:
        report.draw(bars | report.bars_of(rows), options.chart)


if __name__ == "__main__":
    main()
