"""What the machine can do at best."""

import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import opwright as ow


class Limits(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


def _best(function: Callable[[], Any]) -> float:
    return min(timeit.repeat(function, number=1, repeat=30))


def measure() -> Limits:
    import torch

    source, target = torch.ones(2, 1 << 26)
    a, b, product = torch.randn(3, 2000, 2000)
    # On some CPUs, PyTorch's library does not use the widest vectors.
    matmuls = (lambda: torch.mm(a, b, out=product)), (lambda: ow.matmul(a, b))
    return Limits(
        3 * source.nbytes / _best(lambda: target.add_(source)),
        2 * 2000**3 / min(map(_best, matmuls)),
    )
