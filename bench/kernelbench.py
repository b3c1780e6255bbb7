"""KernelBench's forward passes, under the `opwright` backend and its peers.

The problems are those of github.com/ScalingIntelligence/KernelBench at its tag v0. Each file is
run as Python. For timing, a batch of images or volumes is cut to 8.
"""

import argparse
import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bench.beside_eager import Outcome, all_agree, compare, disagreement, report, tensors_in

_IMAGES = 8


def _loaded(
    path: Path, most_images: int | None = None
) -> tuple[torch.nn.Module, Callable[..., list[torch.Tensor]]]:
    """In `eval` mode, since the two sides' dropout would draw different numbers."""
    problem = runpy.run_path(str(path))
    torch.manual_seed(0)
    model, inputs = problem["Model"](*problem["get_init_inputs"]()), problem["get_inputs"]()
    inputs = [x[:most_images].clone() if getattr(x, "ndim", 0) > 3 else x for x in inputs]

    @torch.no_grad()
    def step(model: Any, convert: Callable[[Any], Any] = lambda x: x) -> list[torch.Tensor]:
        torch.default_generator.manual_seed(0)
        return tensors_in(model(*map(convert, inputs)))

    return model.eval(), step


def measure(path: Path, rounds: int, with_inductor: bool) -> Outcome:
    return compare(*_loaded(path, _IMAGES), rounds, with_inductor)


def _widened(x: Any) -> Any:
    return x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def check(paths: list[Path]) -> bool:
    """Compares results alone, in one process."""
    agreed = 0
    for path in paths:
        try:
            model, step = _loaded(path)
            fault = disagreement(model, step, partial(step, convert=_widened))
        except Exception as error:
            fault = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        print(f"{path.parent.name}/{path.stem}: {fault or 'agrees'}", flush=True)
        agreed += fault is None
    print(f"{agreed} of {len(paths)} agree.")
    return agreed == len(paths)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernelbench", description=__doc__)
    parser.add_argument("folder", type=Path, help="the one that holds level1, level2 and level3")
    parser.add_argument("--match", default="level[123]/*.py", help="which of its files to run")
    parser.add_argument("--every", type=int, default=1, help="take only every n-th of them")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--inductor", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--check", action="store_true", help="compare results, and time nothing")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob(options.match))[:: options.every]):
        parser.error(f"{options.folder} holds no {options.match}.")
    if options.check:
        sys.exit(not check(paths))
    timing = partial(measure, rounds=options.rounds, with_inductor=options.inductor)
    rows = ((f"{x.parent.name}/{x.stem}", partial(timing, x)) for x in paths)
    sys.exit(not all_agree(report(rows)))


if __name__ == "__main__":
    main()
