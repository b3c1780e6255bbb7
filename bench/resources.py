"""Compiles every workload's Triton kernels, with no GPU, and prints what they need.

python -m bench.resources [--rows ...] [--arch sm_90 sm_80 gfx942]
"""

import argparse
from typing import Any, NamedTuple

from bench.workloads import WORKLOADS

SHARED_BYTES = {"sm_90": 227 << 10, "sm_80": 163 << 10, "gfx942": 64 << 10}
"""The most that one block may use."""


class Needs(NamedTuple):
    kernels: int
    registers: int
    spills: int
    shared_bytes: int


def needs(workload: Any, arch: str) -> Needs:
    """The worst of each, over the workload's distinct kernels."""
    kernels = {x.source: x for report in workload.reports() for x in report.kernels if x.source}
    found = [kernel.resources(arch) for kernel in kernels.values()]
    return Needs(len(found), *(max(column) for column in zip((0, 0, 0), *found, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.resources", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--arch", nargs="+", choices=SHARED_BYTES, default=["sm_90"])
    options = parser.parse_args()
    for arch in options.arch:
        print(f"\n| {arch} | Kernels | Registers | Spills | Shared bytes |\n| --- |" + " --: |" * 4)
        for workload in map(WORKLOADS.get, options.rows):
            cells = (f"{count:,}" for count in needs(workload, arch))
            print(f"| {workload.title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
