"""Corrections to PyTorch's decompositions. They work on its tensors, and go before its own."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from opwright.bridges.torch.aten import cuda
from opwright.bridges.torch.aten.checks import check_positions
from opwright.bridges.torch.aten.formulas import FORMULAS

aten = torch.ops.aten
_POOL_BACKWARD = aten.max_pool2d_with_indices_backward.default


def _bicubic(x: torch.Tensor, lengths: Sequence[int], *rest: Any, **options: Any) -> Any:
    """Between equal sizes, PyTorch's backward kernel only copies the gradient."""
    y = decomposition_table[aten.upsample_bicubic2d.default](x, lengths, *rest, **options)
    if y.shape != x.shape or not x.is_floating_point():
        return y
    return y.detach() + torch.where(x.isfinite(), x - x.detach(), 0)


def _unpooled(op: Any, x: torch.Tensor, places: torch.Tensor, lengths: Any, *rest: Any) -> Any:
    check_positions(places, math.prod(lengths))
    return decomposition_table[op](x, places, lengths, *rest)


def _batch_norm_with_update(x: torch.Tensor, *args: Any) -> Any:
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(x, *args[:4], True, *args[4:]), reserve


def _with_diagonal(x: torch.Tensor, source: torch.Tensor, *where: Any) -> Any:
    result = x.clone()
    result.diagonal(*where).copy_(source)
    return result


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **FORMULAS,
    **cuda.DECOMPOSITIONS,
    # No gradient passes through the statistics that a batch norm returns.
    aten._native_batch_norm_legit.default: aten.native_batch_norm.default,
    aten._native_batch_norm_legit.no_stats: lambda x, weight, bias, *rest: aten.native_batch_norm(
        x, weight, bias, None, None, *rest
    ),
    aten._batch_norm_with_update.default: _batch_norm_with_update,
    aten.upsample_bicubic2d.default: _bicubic,
    aten.diagonal_scatter.default: _with_diagonal,
    # The pooled tensor gets a gradient of zero, and not none.
    _POOL_BACKWARD: lambda grad, x, *rest: x.clone().copy_(
        decomposition_table[_POOL_BACKWARD](grad, x, *rest)
    ),
    **{
        op: functools.partial(_unpooled, op)
        for op in (aten.max_unpool2d.default, aten.max_unpool3d.default)
    },
}
