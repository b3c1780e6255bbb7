"""The steps that PyTorch's libraries take: plain matmuls, sorts and Fourier transforms."""

import math

import torch

from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.schedule.plan import Routine
from opwright.ir import ops
from opwright.ir.build import Transform


def run(action: Launch | Routine, *tensors: torch.Tensor) -> None:
    *operands, result = tensors
    if isinstance(action, Launch):
        torch.matmul(*operands, out=result)
    elif (node := action.call.node).op is ops.FFT:
        result.copy_(_transformed(operands[0], node.attr))
    else:
        result.copy_(_order(operands[0], node.attr))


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
