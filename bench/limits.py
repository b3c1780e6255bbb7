"""What the machine can do at best, and what a call costs when there is nothing to compute."""

import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import opwright as ow


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float
    call_seconds: float
    eager_op_seconds: float


def _best(function: Callable[[], Any], number: int) -> float:
    return min(timeit.repeat(function, number=number, repeat=15)) / number


def measure() -> Limits:
    import torch

    source, target = torch.ones(2, 1 << 26)
    a, b, product = torch.randn(3, 2000, 2000)
    small, snake = torch.randn(8), ow.primitive(lambda x, y: x + ow.sin(x * y) ** 2)
    return Limits(
        3 * source.nbytes / _best(lambda: target.add_(source), 1),
        2 * 2000**3 / _best(lambda: torch.mm(a, b, out=product), 1),
        _best(lambda: snake(small, small), 2000),
        _best(lambda: small + small, 2000),
    )
