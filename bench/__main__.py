"""Times Opwright beside its peers, and prints Markdown tables."""

import argparse
import math
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from bench import limits
from bench.contenders import PEERS, Contender
from bench.workloads import EVERY, SUITES
from opwright.targets.cpu import machine, team

TOLERANCE = 1e-4
_SETTLE_SECONDS = 0.1
"""Long enough for the last contender's idle threads to stop spinning."""


def compete(workload: str, names: list[str], rounds: int) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {}
    with tempfile.TemporaryDirectory() as folder:
        Contender("reference", workload, Path(folder)).close()
        try:
            for name in names:
                contenders[name] = Contender(name, workload, Path(folder))
                if not (error := contenders[name].error) <= TOLERANCE:
                    sys.exit(f"{name} is off by {error:.1e} from float64 on {workload}.")
            for contender in [*contenders.values()] * rounds:
                time.sleep(_SETTLE_SECONDS)
                contender.time_round()
        finally:
            for contender in contenders.values():
                contender.close()
    return contenders


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for cells in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=[*SUITES, *EVERY], default=["main"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        bandwidth, rate, call, eager_op = pool.submit(limits.measure).result()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "jax", "llvmlite"))
    print(f"{team.cores()} cores of {machine.host().cpu}; {versions}.")
    print(f"Limits: {bandwidth / 1e9:.0f} GB/s and {rate / 1e9:.0f} GFLOP/s.")
    print(f"A primitive on 8 numbers: {call * 1e6:.1f} µs, or {call / eager_op:.1f} eager ops.")

    steady, first, everyone = [], [], ["opwright", *options.peers]
    for name in (name for row in options.rows for name in SUITES.get(row, [row])):
        workload = EVERY[name]
        entered = [peer for peer in options.peers if peer in getattr(workload, "peers", PEERS)]
        found = compete(name, ["opwright", *entered], options.rounds)
        medians = {who: statistics.median(contender.times) for who, contender in found.items()}
        ratio = min((medians[peer] for peer in entered), default=math.nan) / medians["opwright"]
        limit = max(workload.bytes / bandwidth, workload.flops / rate)
        times = [_number(1e3 * medians[who]) if who in found else "" for who in everyone]
        error = f"{found['opwright'].error:.0e}"
        steady.append([workload.title, f"{ratio:.2f}", *times, _number(1e3 * limit), error])
        waits = [f"{found[who].first_call:.2f}" if who in found else "" for who in everyone]
        first.append([workload.title, *waits])
        print(*steady[-1], sep=" | ", file=sys.stderr, flush=True)

    columns = ["Opwright", *(PEERS[peer] for peer in options.peers)]
    _print_table(["Milliseconds per call", "Ratio", *columns, "Limit", "Error"], steady)
    _print_table(["Seconds for the first call", *columns], first)


if __name__ == "__main__":
    main()
