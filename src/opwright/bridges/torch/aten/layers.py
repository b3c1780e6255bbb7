"""Entries for softmax, convolution, normalisation and attention, forward and backward.

A forward op also gives the by-products that autograd saves for its backward op. Those that nothing
reads are never compiled.
"""

import math
from typing import Any

from opwright.bridges.torch.aten.entries import Entry, pulled_back, with_an_axis
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.custom import graded
from opwright.frontend.transforms.derivatives import stop_gradient
from opwright.ir.dtypes import float32
from opwright.ops import attention, convolve, create, normalise, reduce
from opwright.ops import elementwise as each
from opwright.ops.checks import floats


def _shifted(x: Tensor, dim: int, widens: bool) -> Any:
    """An infinite peak is subtracted too, since PyTorch makes its whole row NaN."""
    x = x.astype(float32) if widens else x
    return x - stop_gradient(reduce.max(floats("softmax", x), dim, keepdims=True)) if x.size else x


def _softmax(x: Tensor, dim: int, widens: bool) -> Any:
    weights = each.exp(_shifted(x, dim, widens))
    return weights * (1 / weights.sum(dim, keepdims=True))


def _log_softmax(x: Tensor, dim: int, widens: bool) -> Any:
    shifted = _shifted(x, dim, widens)
    return shifted - each.log(each.exp(shifted).sum(dim, keepdims=True))


def _convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, extra, groups = options
    if not (x.shape[1] or transposed):  # PyTorch then gives no channels either.
        weight, bias = weight[:0], None
    moves = (stride, padding, extra, groups, dilation) if transposed else (*options[:3], groups)
    name = f"conv{'_transpose' * transposed}{x.ndim - 2}d"
    return getattr(convolve, name)(x, weight, bias, *moves)


def _convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    found = pulled_back(lambda *pair: _convolution(*pair, None, *options[:-1]), grad, x, weight)
    return *found, grad.sum((0, *range(2, grad.ndim)))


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
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "native_batch_norm": _batch_norm,
    "_scaled_dot_product_flash_attention_for_cpu": _attention_with_totals,
    "convolution_backward": _convolution_backward,
    "_weight_norm_interface_backward": _weight_norm_backward,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm_backward": _group_norm_backward,
    "native_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _attention_backward,
}
