"""The grouped matmul of a mixture of experts, which PyTorch can trace only in bfloat16."""

from typing import Any

import torch

from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, dtypes
from opwright.ops.checks import checked_index
from opwright.ops.create import arange, full
from opwright.ops.elementwise import minimum, where
from opwright.ops.shape import concat

_SPELLINGS = ("aten._grouped_mm", "transformers.grouped_mm_fallback")


@primitive
def product_of_sorted_rows(rows: Array, matrices: Array, ends: Array) -> Array:
    """Group n has the rows up to `ends[n]`. Any after the last give zeros."""
    count = rows.shape[0]
    ends = minimum(ends.astype(dtypes.int64), count)
    sizes = node_of(ends - concat([full((1,), 0, dtypes.int64), ends[:-1]]))
    ends = wrap(build.cumsum(checked_index("The group's size", sizes, count + 1, from_end=False)))
    bounds = concat([full((1,), 0, dtypes.int64), ends[:-1], full((1,), count, dtypes.int64)])
    is_used = (arange(count) < ends[-1])[:, None]
    found = build.grouped_matmul(*map(node_of, (where(is_used, rows, 0), matrices, bounds)))
    return where(is_used, wrap(found), 0)


def grouped_operands(func: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """Those for `product_of_sorted_rows`, if the call is such a product on a CPU."""
    is_op = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    if func is not torch._grouped_mm and not (
        is_op and str(func).removesuffix(".default") in _SPELLINGS
    ):
        return None
    given = tuple(x for x in (*args, *kwargs.values()) if x is not None)
    if [getattr(x, "ndim", None) for x in given] != [2, 3, 1]:
        return None
    rows, matrices, ends = given
    fits = matrices.shape[:2] == (ends.shape[0], rows.shape[1]) and ends.shape[0] > 0
    is_plain = rows.dtype == matrices.dtype and rows.is_floating_point() and rows.itemsize > 1
    return given if fits and is_plain and rows.is_cpu and ends.dtype == torch.int32 else None
