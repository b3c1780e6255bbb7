"""Compiles every workload's Triton kernels, with no GPU, and prints what they need.

python -m bench.resources [--rows ...] [--arch sm_90 sm_80 gfx942]
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from typing import Any, NamedTuple

from bench import gpu_workloads, workloads

SHARED_KIB = {"sm_90": 227, "sm_80": 163, "gfx942": 64, "sm_75": 64, "sm_100": 227, "gfx1100": 64}
"""The most that one program may use."""
WORKLOADS = {
    **{name: x for name, x in gpu_workloads.contests().items() if name not in ("model", "host")},
    **workloads.WORKLOADS,
    "connected": replace(
        workloads.WORKLOADS["connected"],
        title="Fully connected product, Cl(3,0), (8, 4096, 512)",
        shapes=[(8, 4096, 512)] * 2 + [(20, 512, 512)],
    ),
}
_LARGE_SHARE = 0.1


class Counts(NamedTuple):
    launches: int
    bytes: int
    least_bytes: int
    programs: int
    """The fewest, among our kernels that move a tenth of the bytes or more."""


class Needs(NamedTuple):
    """The worst of each, over a workload's kernels."""

    registers: int
    spills: int
    shared_bytes: int
    seconds: float
    """To compile, unless Triton has it on disk."""


def counts(reports: list[Any]) -> Counts:
    totals = [sum(getattr(x, name) for x in reports) for name in Counts._fields[:3]]
    kernels = (x for report in reports for x in report.kernels if x.source)
    large = [x.programs for x in kernels if x.bytes >= _LARGE_SHARE * totals[1]]
    return Counts(*totals, min(large, default=0))


def needs(reports: list[Any], arch: str) -> Needs:
    found = [(0, 0, 0, 0.0)]
    for kernel in {x.source: x for report in reports for x in report.kernels if x.source}.values():
        started = time.perf_counter()
        found.append((*kernel.resources(arch), time.perf_counter() - started))
    return Needs(*map(max, zip(*found, strict=True)))


def _print(arch: str, rows: list[str]) -> None:
    names = "Launches|MB|Least MB|Programs|Registers|Spills|Shared KiB|Compile, s".split("|")  # noqa: SIM905
    print(f"\n| {arch} | {' | '.join(names)} |\n| --- |" + " --: |" * len(names))
    for workload in map(WORKLOADS.__getitem__, rows):
        reports = workload.reports()
        (launches, moved, least, programs), needed = counts(reports), needs(reports, arch)
        numbers = launches, moved / 1e6, least / 1e6, programs, *needed[:2], needed[2] / 1024
        cells = " | ".join(f"{x:,.0f}" for x in numbers)
        print(f"| {workload.title} | {cells} | {needed.seconds:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.resources", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--arch", nargs="+", choices=SHARED_KIB, default=["sm_90"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        for arch in options.arch:
            _print(arch, options.rows)


if __name__ == "__main__":
    main()
