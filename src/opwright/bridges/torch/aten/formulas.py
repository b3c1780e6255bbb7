"""Ops that PyTorch does not decompose, in its other ops. `NotImplemented` leaves one to PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _hypot(a: Tensor, b: Tensor) -> Any:
    if a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    return torch.where(a.isinf() | b.isinf(), math.inf, torch.complex(a, b).abs())


def _angle(x: Tensor) -> Any:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    if not x.is_floating_point():
        return NotImplemented
    return torch.where(x < 0, math.pi, torch.where(x.isnan(), x.floor(), 0))


def _searchsorted(
    rows: Tensor, values: Tensor, *, out_int32: bool = False, right: bool = False, **options: Any
) -> Any:
    """PyTorch's own bisection, so that NaN and unsorted rows give its results."""
    side, length = options.get("side"), rows.shape[-1] if rows.ndim else 0
    if options.get("sorter") is not None or rows.dtype != values.dtype:
        return NotImplemented
    wanted = values.reshape(-1) if rows.ndim == 1 else values
    start, end = (torch.full_like(wanted, n, dtype=torch.int64) for n in (0, length))
    for _ in range(length.bit_length()):
        middle = (start + end) >> 1
        met = rows.gather(-1, middle.clamp(max=length - 1))
        is_enough = (met > wanted if right or side == "right" else met >= wanted) | (start == end)
        start, end = torch.where(is_enough, start, middle + 1), torch.where(is_enough, middle, end)
    return start.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64).contiguous()


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    if not source.numel():
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    places = torch.where(mask, mask.reshape(-1).cumsum(0).reshape(mask.shape) - 1, 0)
    return torch.where(mask, source.reshape(-1)[places], x).contiguous()


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    flat = x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate)
    return torch.empty_like(x).copy_(flat.reshape(x.shape))


def _trilinear(*args: Any) -> Any:
    """Each of three operands lacks the axes in its list, and the fourth list is summed over."""
    operands, lacking, summed = args[:3], args[3:6], args[6]
    count = operands[0].ndim + len(lacking[0])

    def axes_without(absent: Sequence[int]) -> list[int]:
        return sorted(set(range(count)) - {n % count for n in absent})

    pairs = zip(operands, map(axes_without, lacking), strict=True)
    return torch.einsum(
        *(item for pair in pairs for item in pair), axes_without(summed)
    ).contiguous()


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular
    )
    return x, a.expand(*x.shape[:-2], -1, -1).mT.clone(memory_format=torch.contiguous_format).mT


FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.hypot.default: _hypot,
    aten.angle.default: _angle,
    aten.searchsorted.Tensor: _searchsorted,
    aten.bucketize.Tensor: lambda values, rows, **options: _searchsorted(rows, values, **options),
    aten.masked_scatter.default: _masked_scatter,
    aten.triangular_solve.default: _triangular_solve,
    aten.put.default: _put,
    aten._trilinear.default: _trilinear,
}
