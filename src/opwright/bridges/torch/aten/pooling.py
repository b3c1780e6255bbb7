"""Entries for pooling. Each window is a row of positions along an axis, where -1 is padding."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from opwright.bridges.torch.aten.entries import Entry, backward_of, for_all, only_if
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.custom import graded
from opwright.ir import build, dtypes, ops
from opwright.ops import create, indexing, pool, scatter
from opwright.ops import elementwise as each


def _of_axis(option: int | Sequence[int], axis: int) -> int:
    return option if isinstance(option, int) else option[axis % len(option)]


def _sliding(count: int, axis: int, size: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """These positions may lie on either side of the axis."""
    starts = create.arange(count)[:, None] * _of_axis(stride or size, axis)
    taps = create.arange(_of_axis(size, axis)) * _of_axis(dilation, axis)
    return starts + taps - _of_axis(padding, axis)


def _adaptive(length: int, count: int) -> Any:
    starts = create.arange(count)[:, None] * length // count
    ends = -(-create.arange(1, count + 1)[:, None] * length // count)
    widest = max(-(-(n + 1) * length // count) - n * length // count for n in range(count))
    places = starts + create.arange(widest)
    return each.where(places < ends, places, -1)


def _gathered(x: Tensor, windows: Sequence[Tensor], fill: float) -> tuple[Any, Any]:
    """The values of each window along a last axis, and their flat positions in a channel."""
    count = len(windows)
    space, places = x.shape[-count:], create.zeros((), dtypes.int64)
    for axis, (window, length) in enumerate(zip(windows, space, strict=True)):
        at = window.reshape(window.shape[0], *[1] * (count - 1), -1, *[1] * (count - 1 - axis))
        is_inside = (places >= 0) & (at >= 0) & (at < length)
        places = each.where(is_inside, places * length + at, -1)
    places = places.reshape(*places.shape[:count], -1)
    values = x.reshape(*x.shape[:-count], math.prod(space))[..., places]
    return each.where(places < 0, fill, values), places


def _place_of_max(values: Tensor, places: Tensor) -> Any:
    """Along the last axis: the first greatest, or the last NaN."""
    is_greatest = (places >= 0) & (values == values.max(-1, keepdims=True))
    never = build.identity(ops.MIN, places.dtype)
    found = each.where(each.isnan(values), ~places, each.where(is_greatest, places, never)).min(-1)
    return each.where(found < 0, ~found, found)


def _greatest(values: Tensor, places: Tensor) -> Any:
    chosen = _place_of_max(values, places)
    return graded(
        values.max(-1), each.where(places == chosen[..., None], values, 0).sum(-1)
    ), chosen


def _max_pool(count: int, x: Tensor, size: Any, stride: Any, *options: Any) -> Any:
    padding, dilation, ceil = options
    y = pool.max_pool(count, x, size, (stride or None, padding, dilation), ceil)
    if not y.size:
        return y, create.zeros(y.shape, dtypes.int64)
    windows = [_sliding(y.shape[n], n, size, stride, padding, dilation) for n in range(-count, 0)]
    return y, _place_of_max(*_gathered(x, windows, build.identity(ops.MAX, x.dtype)))


def _adaptive_windows(x: Tensor, lengths: Sequence[int]) -> list[Tensor]:
    only_if(x.size > 0 and 0 not in lengths, "of empty tensors")
    return list(map(_adaptive, x.shape[-len(lengths) :], lengths))


def _adaptive_max_pool(x: Tensor, lengths: list[int]) -> Any:
    count = len(lengths)
    space = x.shape[-count:]
    if set(lengths) == {1}:
        integer = dtypes.int32 if x.size < 2**31 else dtypes.int64
        flat = x.reshape(*x.shape[:-count], math.prod(space))
        return _greatest(flat, create.arange(math.prod(space), dtype=integer))
    pairs = list(zip(space, lengths, strict=True))
    if all(m and n % m == 0 for n, m in pairs):
        return _max_pool(count, x, [n // m for n, m in pairs], None, 0, 1, False)
    return _greatest(*_gathered(x, _adaptive_windows(x, lengths), -math.inf))


def _adaptive_max_pool_backward(count: int, grad: Tensor, x: Tensor, places: Tensor) -> Any:
    rows = math.prod(x.shape[:-count])
    places, grad = (y.reshape(rows, math.prod(y.shape[-count:])) for y in (places, grad))
    zeros = create.zeros((rows, math.prod(x.shape[-count:])), x.dtype)
    return scatter.scatter_add(zeros, places, grad, 1)


def _summed(x: Tensor, windows: Sequence[Tensor]) -> Any:
    """One axis after another."""
    for axis, window in enumerate(windows, x.ndim - len(windows)):
        at = window.reshape(*window.shape, *[1] * (x.ndim - 1 - axis))
        values = indexing.take(x, each.clip(window, 0, x.shape[axis] - 1), axis)
        x = each.where((at >= 0) & (at < x.shape[axis]), values, 0).sum(axis + 1)
    return x


def _outer(counts: Sequence[Tensor]) -> Any:
    return functools.reduce(lambda a, b: a[..., None] * b, counts)


def _adaptive_average_pool(x: Tensor, lengths: Sequence[int]) -> Any:
    if 0 in (shape := (*x.shape[: -len(lengths)], *lengths)):
        return x.reshape(-1)[:0].reshape(shape).clone()
    windows = _adaptive_windows(x, lengths)
    return _summed(x, windows) / _outer([(window >= 0).sum(1) for window in windows])


def _adaptive_average_pool_backward(count: int, grad: Tensor, x: Tensor) -> Any:
    return backward_of(_adaptive_average_pool)(grad, x, grad.shape[-count:])


def _average_pool(count: int, x: Tensor, size: Any, stride: Any, *options: Any) -> Any:
    padding, ceil, counts_padding, divisor = options
    only_if(dtypes.is_inexact(x.dtype), "of integers")
    return pool.avg_pool(
        count, x, size, (stride or None, padding, 1), ceil, counts_padding, divisor
    )


TABLE: dict[str, Entry] = {
    **for_all("adaptive_max_pool2d adaptive_max_pool3d", _adaptive_max_pool),
    "_adaptive_avg_pool3d": _adaptive_average_pool,
}
for _count in (2, 3):
    TABLE |= {
        f"max_pool{_count}d_with_indices": functools.partial(_max_pool, _count),
        f"avg_pool{_count}d": functools.partial(_average_pool, _count),
        f"avg_pool{_count}d_backward": backward_of(functools.partial(_average_pool, _count)),
        f"adaptive_max_pool{_count}d_backward": functools.partial(
            _adaptive_max_pool_backward, _count
        ),
        f"_adaptive_avg_pool{_count}d_backward": functools.partial(
            _adaptive_average_pool_backward, _count
        ),
    }
