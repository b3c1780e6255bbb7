"""KernelBench's forward passes, under the `opwright` backend and in eager.

The problems are those of github.com/ScalingIntelligence/KernelBench at its tag v0. Each file is
run as Python.
"""

import argparse
import runpy
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.beside_eager import Outcome, compare, report, tensors_in


def measure(path: Path, rounds: int) -> Outcome:
    """In `eval` mode, since the two sides' dropout would draw different numbers."""
    problem = runpy.run_path(str(path))
    torch.manual_seed(0)
    model, inputs = problem["Model"](*problem["get_init_inputs"]()), problem["get_inputs"]()

    @torch.no_grad()
    def step(model: Any) -> list[torch.Tensor]:
        return tensors_in(model(*inputs))

    return compare(model.eval(), step, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernelbench", description=__doc__)
    parser.add_argument("folder", type=Path, help="the one that holds level1, level2 and level3")
    parser.add_argument("--match", default="level[123]/*.py", help="which of its files to run")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th of them")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob(options.match))[:: options.every]):
        parser.error(f"{options.folder} holds no {options.match}.")
    rows = ((f"{x.parent.name}/{x.stem}", partial(measure, x, options.rounds)) for x in paths)
    sys.exit(not report(rows))


if __name__ == "__main__":
    main()
