"""Entries for softmax, convolution, pooling, normalisation and attention, forward and backward.

A forward op also gives the by-products that autograd saves for its backward op. Those that nothing
reads are never compiled.
"""

import math
from collections.abc import Sequence
from typing import Any

from opwright.aten.entries import Entry, backward_of, graded, only_if, pulled_back, with_an_axis
from opwright.frontend.derivatives import stop_gradient
from opwright.frontend.tensor import Tensor
from opwright.ir import build, dtypes, ops
from opwright.ops import attention, convolve, create, indexing, normalise, reduce
from opwright.ops import elementwise as each
from opwright.ops.checks import floats


def _shifted(x: Tensor, dim: int) -> Any:
    """An infinite peak is subtracted too, since PyTorch makes its whole row NaN."""
    return x - stop_gradient(reduce.max(floats("softmax", x), dim, keepdims=True)) if x.size else x


def _softmax(x: Tensor, dim: int, widens: bool) -> Any:
    weights = each.exp(_shifted(x, dim))
    return weights * (1 / weights.sum(dim, keepdims=True))


def _log_softmax(x: Tensor, dim: int, widens: bool) -> Any:
    shifted = _shifted(x, dim)
    return shifted - each.log(each.exp(shifted).sum(dim, keepdims=True))


def _convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    only_if(not transposed and x.ndim in (3, 4), "when it is transposed or has three dimensions")
    return (convolve.conv1d, convolve.conv2d)[x.ndim - 3](
        x, weight, bias, stride, padding, dilation, groups
    )


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    found = pulled_back(lambda *pair: _convolution(*pair, None, *options[:-1]), grad, x, weight)
    return *found, grad.sum((0, *range(2, grad.ndim)))


def _place_of_max(values: Tensor, places: Tensor) -> Any:
    """Along the last axis: the first greatest, or the last NaN. A negative place is padding."""
    is_greatest = (places >= 0) & (values == values.max(-1, keepdims=True))
    never = build.identity(ops.MIN, places.dtype)
    found = each.where(each.isnan(values), ~places, each.where(is_greatest, places, never)).min(-1)
    return each.where(found < 0, ~found, found)


def _max_pool(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> Any:
    y = convolve.max_pool2d(x, size, stride or None, padding, dilation, ceil)
    if not y.size:
        return y, create.zeros(y.shape, dtypes.int64)
    rows, columns = (
        create.arange(y.shape[n])[:, None] * _of_axis(stride or size, n)
        + create.arange(_of_axis(size, n)) * _of_axis(dilation, n)
        - _of_axis(padding, n)
        for n in (-2, -1)
    )
    (height, width), rows, columns = x.shape[-2:], rows[:, None, :, None], columns[:, None]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    places = each.where(inside, rows * width + columns, -1).reshape(*y.shape[-2:], -1)
    values = x.reshape(*x.shape[:-2], height * width)[..., places]
    return y, _place_of_max(
        each.where(places < 0, build.identity(ops.MAX, x.dtype), values), places
    )


def _of_axis(option: int | Sequence[int], axis: int) -> int:
    return option if isinstance(option, int) else option[axis % len(option)]


def _adaptive_max_pool(x: Tensor, lengths: list[int]) -> Any:
    count = len(lengths)
    space = x.shape[-count:]
    if set(lengths) == {1}:
        flat, places = (
            x.reshape(*x.shape[:-count], math.prod(space)),
            create.arange(math.prod(space), dtype=dtypes.int32 if x.size < 2**31 else dtypes.int64),
        )
        chosen = _place_of_max(flat, places)
        return graded(
            flat.max(-1), each.where(places == chosen[..., None], flat, 0).sum(-1)
        ), chosen
    pairs = list(zip(space, lengths, strict=True))
    only_if(count == 2 and all(m and n % m == 0 for n, m in pairs), "with windows of these sizes")
    return _max_pool(x, [n // m for n, m in pairs], None, 0, 1, False)


def _adaptive_max_pool_backward(grad: Tensor, x: Tensor, places: Tensor) -> Any:
    rows = math.prod(x.shape[:-2])
    places, grad = (y.reshape(rows, math.prod(y.shape[-2:])) for y in (places, grad))
    return indexing.scatter_add(
        create.zeros((rows, math.prod(x.shape[-2:])), x.dtype), places, grad, 1
    )


def _adaptive_average_pool_backward(grad: Tensor, x: Tensor) -> Any:
    def shares(old: int, new: int) -> Any:
        """For each window, the weight of each element."""
        windows, at = create.arange(new)[:, None], create.arange(old)
        start, end = windows * old // new, -(-(windows + 1) * old // new)
        return ((at >= start) & (at < end)).astype(x.dtype) / (end - start)

    down, across = map(shares, x.shape[-2:], grad.shape[-2:])
    return down.swapaxes(0, 1) @ grad @ across


def _average_pool(x: Tensor, size: Any, stride: Any, *options: Any) -> Any:
    only_if(not options[-1], "with divisor_override")
    only_if(dtypes.is_inexact(x.dtype), "of integers")
    return convolve.avg_pool2d(x, size, stride or None, *options[:-1])


def _statistics(x: Tensor, axes: Any, eps: float) -> tuple[Any, Any]:
    """The mean, and the reciprocal of the standard deviation."""
    return reduce.mean(x, axes), each.rsqrt(reduce.var(x, axes) + eps)


def _standardised(rows: Tensor, scale: Tensor) -> Any:
    """The backward op gets `scale` and not eps. The factor below is 1, and has its derivatives."""
    centred = rows - rows.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    scale = scale.detach().reshape(variance.shape)
    return centred * graded(
        scale, scale * each.rsqrt(1 + scale**2 * (variance - variance.detach()))
    )


def _affine_backward(grad: Tensor, x: Tensor, weight: Any, shape: Any, standardise: Entry) -> Any:
    """The gradients of `standardise(x) * weight + bias`, whose parameters have this shape."""
    weight = create.ones(shape, x.dtype) if weight is None else weight.reshape(shape)
    return pulled_back(
        lambda x, weight, bias: standardise(x).reshape(x.shape) * weight + bias,
        *(grad, x, weight, create.zeros(shape, weight.dtype)),
    )


def _layer_norm(x: Tensor, lengths: list[int], weight: Any, bias: Any, eps: float) -> Any:
    weight = create.ones(lengths, x.dtype) if weight is None else weight
    axes = tuple(range(-len(lengths), 0))
    return normalise.layer_norm(x, weight, bias, eps), *_statistics(x.detach(), axes, eps)


def _layer_norm_backward(grad: Tensor, x: Tensor, lengths: list[int], *rest: Any) -> Any:
    _, scale, weight, _, _ = rest
    rows = (scale.size, math.prod(lengths))
    return _affine_backward(
        grad, x, weight, lengths, lambda x: _standardised(x.reshape(rows), scale)
    )


def _group_norm(x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    batch, channels, space, groups, eps = rest
    rows = x.reshape(batch * groups, channels // groups * space)
    return normalise.group_norm(x, groups, weight, bias, eps), *_statistics(rows, 1, eps)


def _per_channel(x: Tensor) -> tuple[int, ...]:
    return (x.shape[1], *[1] * (x.ndim - 2))


def _group_norm_backward(
    grad: Tensor, x: Tensor, _: Any, scale: Tensor, weight: Any, *rest: Any
) -> Any:
    batch, channels, space, groups, _ = rest
    rows = (batch * groups, channels // groups * space)
    return _affine_backward(
        grad, x, weight, _per_channel(x), lambda x: _standardised(x.reshape(rows), scale)
    )


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, *rest: Any) -> Any:
    training, _, eps = rest
    axes = (0, *range(2, x.ndim))
    saved = _statistics(x.detach(), axes, eps) if training else [create.zeros(0)] * 2
    return normalise.batch_norm(x, mean, var, weight, bias, *rest), *saved


def _batch_norm_backward(grad: Tensor, x: Tensor, weight: Any, *rest: Any) -> Any:
    mean, var, _, _, training, eps, _ = rest

    def standardise(x: Tensor) -> Any:
        if training:
            return normalise.batch_norm(x, training=True, eps=eps)
        return (x - mean.reshape(_per_channel(x))) * each.rsqrt(var.reshape(_per_channel(x)) + eps)

    return _affine_backward(grad, x, weight, _per_channel(x), standardise)


def _weight_norm_backward(grad: Tensor, v: Tensor, gain: Tensor, norms: Tensor, dim: int) -> Any:
    axes = tuple(n for n in range(v.ndim) if n != dim)
    return pulled_back(
        lambda v, gain: v * (gain * each.rsqrt((v * v).sum(axes, keepdims=True))), grad, v, gain
    )


def _attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, **options: Any
) -> Any:
    mask, scale = options.get("attn_mask"), options.get("scale")
    return attention.attention(q, k, v, mask, causal=causal, scale=scale, dropout=dropout)


def _attention_with_totals(q: Tensor, k: Tensor, *rest: Any, **options: Any) -> Any:
    """Also gives the logarithm of each row's sum of weights, or 0 for a row that sees no key."""
    keys = k[:, create.arange(q.shape[1]) // (q.shape[1] // k.shape[1])] if k.shape[1] else k
    scale, mask = options.get("scale"), options.get("attn_mask")
    scores = q @ keys.swapaxes(-1, -2) * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = scores if mask is None else scores + mask
    totals = reduce.logsumexp(attention.hide_later(scores) if rest[-1] else scores, -1).detach()
    return _attention(q, k, *rest, **options), each.where(totals == -math.inf, 0, totals)


def _attention_backward(grad: Tensor, *args: Any, **options: Any) -> Any:
    q, k, v, _, _, dropout, causal = args
    return pulled_back(
        lambda q, k, v: _attention(q, k, v, dropout, causal, **options), grad, q, k, v
    )


TABLE: dict[str, Entry] = {
    "_softmax": with_an_axis(_softmax),
    "_log_softmax": with_an_axis(_log_softmax),
    "convolution": _convolution,
    "max_pool2d_with_indices": _max_pool,
    "adaptive_max_pool2d": _adaptive_max_pool,
    "adaptive_max_pool3d": _adaptive_max_pool,
    "avg_pool2d": _average_pool,
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_scaled_dot_product_flash_attention_for_cpu": _attention_with_totals,
    "convolution_backward": _convolution_backward,
    "adaptive_max_pool2d_backward": _adaptive_max_pool_backward,
    "_adaptive_avg_pool2d_backward": _adaptive_average_pool_backward,
    "_weight_norm_interface_backward": _weight_norm_backward,
    "avg_pool2d_backward": backward_of(_average_pool),
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm_backward": _group_norm_backward,
    "native_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
