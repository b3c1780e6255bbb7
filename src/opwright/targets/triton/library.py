"""The steps that PyTorch's libraries take: plain matmuls, sorts and Fourier transforms."""

import math
from collections.abc import Callable, Sequence

import torch

from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.schedule.plan import Routine
from opwright.compiler.schedule.statements import Product
from opwright.ir import ops
from opwright.ir.build import Transform
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.ir.strides import Strides, contiguous

View = Callable[[Shape, DType, Strides], torch.Tensor]
"""Gives the memory at one of a step's places, in this form."""


def run(action: Launch | Routine, views: Sequence[View]) -> None:
    if isinstance(action, Launch):
        assert action.product
        _multiply(action.product, *views)
        return
    node = action.call.node
    forms = zip(views, (node.inputs[0], node), strict=True)
    x, out = (view(y.shape, y.dtype, contiguous(y.shape)) for view, y in forms)
    out.copy_(_transformed(x, node.attr) if node.op is ops.FFT else _order(x, node.attr))


def _multiply(product: Product, left: View, right: View, result: View) -> None:
    batch, dtype = product.batch, product.left.buffer.dtype
    a = left((*batch, product.rows, product.depth), dtype, product.left.layout.strides)
    b = right((*batch, product.depth, product.columns), dtype, product.right.layout.strides)
    shape = (*batch, product.rows, product.columns)
    torch.matmul(a, b, out=result(shape, dtype, contiguous(shape)))


def _order(x: torch.Tensor, axis: int) -> torch.Tensor:
    if x.is_floating_point():
        # A sort by bits would part the two zeros, and put a NaN with its sign set first.
        x = torch.where(x.isnan(), math.nan, x + 0)
    elif x.dtype == torch.uint64:
        x = x.view(torch.int64) ^ torch.iinfo(torch.int64).min
    elif x.dtype in (torch.bool, torch.uint32):
        x = x.to(torch.int64)
    return torch.argsort(x, dim=axis, stable=True)


def _transformed(x: torch.Tensor, transform: Transform) -> torch.Tensor:
    """Complex values are pairs on a last axis."""
    axis, inverse, length, is_real = transform
    if inverse or not is_real:
        x = torch.complex(x[..., 0], x[..., 1])
    if inverse and is_real:
        # NumPy ignores these imaginary parts. cuFFT does not say what it makes of them.
        for frequency in (0, length / 2):
            if frequency == int(frequency) < x.shape[axis]:
                x.imag.select(axis, int(frequency)).zero_()
    routine = getattr(torch.fft, "i" * inverse + "r" * is_real + "fft")
    y: torch.Tensor = routine(x, length, axis, "backward" if inverse else "forward")
    return torch.view_as_real(y) if y.is_complex() else y
