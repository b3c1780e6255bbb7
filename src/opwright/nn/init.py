"""Fills parameters with their first values, in place."""

from opwright.frontend.context import no_grad
from opwright.frontend.tensor import Tensor
from opwright.ops.random import rand, randn

__all__ = ["normal_", "uniform_", "zeros_"]


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    return tensor.copy_(rand(tensor.shape, dtype=tensor.dtype) * float(b - a) + float(a))


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return tensor.copy_(randn(tensor.shape, dtype=tensor.dtype) * float(std) + float(mean))


@no_grad()
def zeros_(tensor: Tensor) -> Tensor:
    return tensor.copy_(0.0)
