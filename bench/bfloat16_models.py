"""The `transformers` models in bfloat16, forward plus backward, beside eager and Inductor."""

import argparse
import copy
import statistics
import sys
from functools import partial
from typing import Any

import torch

from bench.architectures import ARCHITECTURES, HELD_OUT, built
from bench.report import print_table
from bench.rounds import medians


def _step(model: Any, inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    model.zero_grad()
    model(**inputs).loss.backward()
    return [x.grad for x in model.parameters() if x.grad is not None]


def _converted(inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}


def _distance(found: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    return float(torch.stack([(x - y).norm() for x, y in zip(found, exact, strict=True)]).norm())


def measure(name: str, with_inductor: bool) -> tuple[list[float], float]:
    """Our time and the peers', then our distance from float32's gradients over eager's."""
    model, inputs = built(name)
    model, inputs = model.bfloat16(), _converted(inputs, torch.bfloat16)
    exact = _step(copy.deepcopy(model).float(), _converted(inputs, torch.float32))
    torch.compiler.reset()
    contenders = [torch.compile(copy.deepcopy(model), backend="opwright"), model]
    if with_inductor:
        contenders.append(torch.compile(copy.deepcopy(model)))
    ours, eager = (_distance(_step(x, inputs), exact) for x in contenders[:2])
    return medians([partial(_step, x, inputs) for x in contenders], 1), ours / eager


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.bfloat16_models", description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=ARCHITECTURES | HELD_OUT, default=ARCHITECTURES
    )
    parser.add_argument("--inductor", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    rows, ratios = [], []
    for name in options.rows:
        times, error = measure(name, options.inductor)
        ratios.append(min(times[1:]) / times[0])
        rows.append([name, f"{ratios[-1]:.2f}", f"{error:.2f}", *(f"{1e3 * x:.1f}" for x in times)])
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    rows.append(["**Geometric mean**", f"**{statistics.geometric_mean(ratios):.2f}**"])
    header = ["Milliseconds per call", "Ratio", "Error over eager's", "Opwright", "PyTorch eager"]
    print_table([*header, "Inductor"], rows)


if __name__ == "__main__":
    main()
