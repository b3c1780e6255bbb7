"""Entries for views whose elements may overlap. Ours are copies, so neither side can be written."""

from collections.abc import Sequence
from typing import Any

import torch

from opwright.bridges.torch.aten.entries import Entry, only_if
from opwright.bridges.torch.aten.layouts import memory_order
from opwright.frontend.tensor.tensor import Tensor
from opwright.ops import create, shape


def forbid_writes(*tensors: Tensor) -> None:
    """For a view in PyTorch that is a copy here, and the tensor that it came from."""
    for x in tensors:
        (x if x._base is None else x._base)._has_copied_view = True


def copied_view(function: Entry) -> Entry:
    def entry(x: Tensor, *args: Any) -> Any:
        forbid_writes(x, y := function(x, *args))
        return y

    return entry


def unfold(x: Tensor, dim: int, size: int, step: int) -> Any:
    only_if(size > 0, "with empty windows")
    return shape.unfold(x if x.ndim else x[None], dim, size, step)


def as_strided_of(fake: torch.Tensor, *, knows_offset: bool) -> Entry:
    """The entry for one operand, whose layout only its fake has."""
    order, own = memory_order(fake) or range(fake.ndim), fake.stride()
    is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false(fake)
    first = fake.storage_offset()

    def entry(x: Tensor, lengths: Sequence[int], strides: Sequence[int], offset: Any) -> Any:
        only_if(offset is None or knows_offset, "with an offset into memory from outside")
        start = 0 if offset is None else offset - first
        steps = list(zip(lengths, strides, strict=True))
        is_same = tuple(lengths) == x.shape and not start
        if is_same and all(n == 1 or a == b for (n, a), b in zip(steps, own, strict=True)):
            return x[...]
        last = start + sum((n - 1) * stride for n, stride in steps)
        only_if(
            is_dense and 0 not in lengths and start >= 0 and last < x.size, "beyond its operand"
        )
        places = create.full((), start)
        for n, stride in steps:
            places = places[..., None] + create.arange(n) * stride
        return copied_view(lambda x: x.permute(*order).reshape(-1)[places].clone())(x)

    return entry
