"""PyTorch's recurrent layers under `from_torch`, beside eager. Run `python -m bench.recurrent`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import opwright as ow
from bench.report import print_table
from bench.rounds import medians

SIZES = [(200, 1, 64), (200, 32, 64), (256, 10, 256), (64, 64, 256), (35, 20, 650)]
"""Steps, batch and width."""


@torch.no_grad()
def _forward(layer: Any, x: torch.Tensor) -> Any:
    return [layer(x)[0]]


def _both_ways(layer: Any, x: torch.Tensor) -> Any:
    y = layer(x)[0]
    return torch.autograd.grad(y, [*layer.parameters()], x)


def _cells(step: Callable[..., Any], layer: torch.nn.Module, x: torch.Tensor) -> list[str]:
    runs = [partial(step, y, x) for y in (ow.from_torch(copy.deepcopy(layer)), layer)]
    for ours, theirs in zip(*(run() for run in runs), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    ours, theirs = medians(runs, 5)
    return [f"{theirs / ours:.2f}", f"{1e3 * ours:.2f}"]


def _row(kind: str, steps: int, batch: int, width: int) -> list[str]:
    layer, x = getattr(torch.nn, kind)(width, width), torch.randn(steps, batch, width)
    title = f"{kind}, {steps} steps of ({batch}, {width})"
    return [title, *_cells(_forward, layer, x), *_cells(_both_ways, layer, x)]


if __name__ == "__main__":
    rows = [_row(kind, *sizes) for kind in ("LSTM", "GRU") for sizes in SIZES]
    print_table(["Times as fast as eager", "Forward", "ms", "Both ways", "ms"], rows)
