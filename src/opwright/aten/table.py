"""What each ATen op means in ours. Any other is first decomposed into these by PyTorch.

An entry gets every positional argument of the op's schema. Its result is then given the dtype and
the unit axes that PyTorch's has.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from opwright.bridges.torch.compiling import operation_named
from opwright.frontend.tensor import Tensor
from opwright.frontend.trace import active, node_of, wrap
from opwright.ir import dtypes
from opwright.ir.graph import substitute
from opwright.ir.node import cast, make_complex
from opwright.ops import (
    activate,
    attention,
    contract,
    convolve,
    create,
    fourier,
    indexing,
    loss,
    normalise,
    random,
    recurrent,
    reduce,
    shape,
    sort,
)
from opwright.ops import elementwise as each

Entry = Callable[..., Any]


def _only_if(supported: bool, what: str) -> None:
    if not supported:
        raise NotImplementedError(what)


def _axes(x: Tensor, dims: Any) -> Any:
    """PyTorch lets an empty list stand for all axes, and gives a single number an axis 0."""
    return None if dims is None or dims == [] or not x.ndim else dims


def _over(function: Entry) -> Entry:
    return lambda x, dims=None, keepdim=False: function(x, _axes(x, dims))


def _extreme(function: Entry, place: Entry, pairwise: Entry) -> Entry:
    def entry(x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None or isinstance(dim, Tensor):
            return function(x) if dim is None else pairwise(x, dim)
        # Along an axis, the gradient goes to one of the tied elements.
        x = x if x.ndim else x[None]
        index = place(x, dim, keepdims=True)
        return indexing.take_along_axis(x, index, dim), index

    return entry


def _variance(
    x: Tensor, dims: Any = None, *old: Any, correction: Any = None, keepdim: bool = False
) -> Any:
    correction = old[0] if old else 1 if correction is None else correction
    _only_if(correction % 1 == 0, "with a fractional correction")
    return reduce.var(x, _axes(x, dims), ddof=int(correction))


def _vector_norm(x: Tensor, order: float, dims: Any, keepdim: bool) -> Any:
    axes = _axes(x, dims)
    if order == 2 or math.isinf(order):
        return (
            reduce.norm(x, None, axes)
            if order == 2
            else (reduce.max if order > 0 else reduce.min)(abs(x), axes)
        )
    return (
        reduce.sum(x != 0, axes) if order == 0 else reduce.sum(abs(x) ** order, axes) ** (1 / order)
    )


def _add(a: Any, b: Any, *old: Any, alpha: Any = 1, subtracts: bool = False) -> Any:
    if (alpha := [*old, alpha][0]) == 1:
        return each.subtract(a, b) if subtracts else each.add(a, b)
    return each.add_scaled(a, b, alpha, subtracts=subtracts)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode != "trunc":
        return each.floor_divide(a, b) if rounding_mode else each.divide(a, b)
    floored = each.floor_divide(a, b)
    if dtypes.is_inexact(floored.dtype):
        return _truncated(each.divide(a, b))
    return floored + ((floored < 0) & (each.remainder(a, b) != 0))


def _truncated(x: Tensor) -> Any:
    return each.where(x < 0, each.ceil(x), each.floor(x))


def _times_log(log: Entry) -> Entry:
    """It is 0 where `x` is. PyTorch's decomposition also loses the gradient of `x` there."""

    def entry(x: Any, y: Any) -> Any:
        logarithm = log(y)
        is_void = each.equal(x, 0) & ~each.isfinite(logarithm) & ~each.isnan(y)
        return x * each.where(is_void, 0, logarithm)

    return entry


def _with_an_axis(entry: Entry) -> Entry:
    """PyTorch lets an op along an axis take a single number as a vector of one."""
    return lambda *args, **options: entry(
        *(x[None] if isinstance(x, Tensor) and not x.ndim else x for x in args), **options
    )


def _along(x: Tensor, dim: int, item: Any) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (item,)]


def _split(x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [sizes] * max(1, math.ceil(x.shape[dim] / sizes))
    return [_along(x, dim, slice(sum(sizes[:n]), sum(sizes[: n + 1]))) for n in range(len(sizes))]


def _pad(x: Tensor, widths: list[int], value: Any, mode: str = "constant") -> Any:
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(
        zip(widths[::2], widths[1::2], strict=True)
    )[::-1]
    padded = shape.pad(
        x, [[max(n, 0) for n in pair] for pair in pairs], mode, constant_values=value
    )
    return padded[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in pairs)]


def _repeat(x: Tensor, counts: list[int]) -> Tensor:
    lengths = (1,) * (len(counts) - x.ndim) + x.shape
    spaced = x.reshape([n for length in lengths for n in (1, length)])
    return spaced.broadcast_to(
        [n for pair in zip(counts, lengths, strict=True) for n in pair]
    ).clone()


def _key(indices: Sequence[Tensor | None]) -> Any:
    key = tuple(slice(None) if index is None else index for index in indices)
    return key[0] if len(key) == 1 else key


def _put(x: Tensor, indices: Any, values: Tensor, accumulate: bool) -> Tensor:
    if accumulate:
        places = create.arange(x.size).reshape(x.shape)[_key(indices)]
        values = values.broadcast_to(places.shape).reshape(-1)
        return indexing.scatter_add(x.reshape(-1), places.reshape(-1), values)  # type: ignore[no-any-return]
    x = x.clone()
    x[_key(indices)] = values
    return x


def _places(index: Tensor, dim: int) -> list[Tensor]:
    """The full coordinates of what `gather` and `scatter` touch."""
    grid = [
        create.arange(n).reshape(n, *[1] * (index.ndim - 1 - axis))
        for axis, n in enumerate(index.shape)
    ]
    grid[dim] = index
    return grid


def _corner(x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    return x[tuple(slice(None if axis == dim else n) for axis, n in enumerate(index.shape))]


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, *, accumulate: bool = False, reduce: Any = None
) -> Tensor:
    _only_if(reduce is None, "with reduce=")
    return _put(
        x,
        _places(index, dim),
        _corner(source, index) if isinstance(source, Tensor) else source,
        accumulate,
    )


def _sort(x: Tensor, dim: int, descending: bool, count: int | None = None, **_: Any) -> Any:
    order = _along(sort.argsort(x, dim, descending=descending), dim, slice(count))
    return indexing.take_along_axis(x, order, dim), order


def _embedding(table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Any:
    _only_if(not by_frequency, "with scale_grad_by_freq")
    rows = contract.embedding(ids, table)
    return rows if padding < 0 else each.where((ids == padding)[..., None], rows.detach(), rows)


def _convolution(x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    _only_if(not transposed and x.ndim in (3, 4), "when it is transposed or has three dimensions")
    return (convolve.conv1d, convolve.conv2d)[x.ndim - 3](
        x, weight, bias, stride, padding, dilation, groups
    )


def _layer_norm(x: Tensor, lengths: list[int], weight: Any, bias: Any, eps: float) -> Any:
    weight = create.ones(lengths, x.dtype) if weight is None else weight
    return normalise.layer_norm(x, weight, bias, eps), None, None


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Any = None,
    scale: Any = None,
) -> Any:
    return attention.attention(
        q, k, v, attn_mask, causal=causal, scale=scale, dropout=dropout
    ), None


def _transforms(x: Any, dims: list[int], scaling: int, forward: bool) -> Any:
    """`scaling` is 0 for none, 1 for the root of the length and 2 for the length."""
    norm = ("backward", "ortho", "forward")[scaling if forward else 2 - scaling]
    for dim in dims:
        x = (fourier.fft if forward else fourier.ifft)(x, None, dim, norm)
    return x


def _real_transform(x: Tensor, dims: list[int], scaling: int, onesided: bool) -> Any:
    if onesided:
        x = fourier.rfft(x, None, dims[-1], ("backward", "ortho", "forward")[scaling])
    return _transforms(x, dims[:-1] if onesided else dims, scaling, True)


def _real_inverse(x: Tensor, dims: list[int], scaling: int, length: int) -> Any:
    x = _transforms(x, dims[:-1], scaling, False)
    return fourier.irfft(x, length, dims[-1], ("forward", "ortho", "backward")[scaling])


def _primitive(name: str, tensors: list[Tensor]) -> list[Tensor]:
    """One of our own, which the PyTorch code called."""
    graph = operation_named(name, [(x.shape, x.dtype) for x in tensors]).graph
    given = {
        x: cast(node_of(tensor), x.dtype) for x, tensor in zip(graph.inputs, tensors, strict=True)
    }
    graph = graph.with_results(substitute(graph.results, given))
    active().effects += graph.effects
    return [wrap(y) for y in graph.outputs]


def _copied_view(function: Entry) -> Entry:
    """It is a view in PyTorch and a copy here, so neither side may be written afterwards."""

    def entry(x: Tensor) -> Any:
        y = function(x)
        y._is_complex_part = (x if x._base is None else x._base)._is_complex_part = True
        return y

    return entry


def _compared(function: Entry) -> Entry:
    """A float tensor without axes takes the dtype of one that has some."""

    def entry(*pair: Any) -> Any:
        if all(isinstance(x, Tensor) and dtypes.is_inexact(x.dtype) for x in pair):
            single, many = sorted(pair, key=lambda x: x.ndim)
            if many.ndim and not single.ndim and single.dtype.kind != "c":
                pair = tuple(x.astype(many.dtype) for x in pair)
        return function(*pair)

    return entry


def _binary_cross_entropy(p: Tensor, target: Tensor, weight: Any, reduction: int) -> Any:
    return loss.binary_cross_entropy(
        p, target, weight, reduction=("none", "mean", "sum")[reduction]
    )


def _average_pool(x: Tensor, size: Any, stride: Any, *options: Any) -> Any:
    _only_if(not options[-1], "with divisor_override")
    return convolve.avg_pool2d(x, size, stride or None, *options[:-1])


def _reshaped(lengths: tuple[int, ...], dtype: Any, x: Tensor, *_: Any) -> Tensor:
    _only_if(dtype == x.dtype, "to another dtype")
    return x.reshape(lengths)


def _all(names: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)


def _truth(x: Tensor) -> Tensor:
    return x.astype(dtypes.boolean)


_SAME_NAME = """
    abs bitwise_and bitwise_or bitwise_xor ceil cos cosh erf exp exp2 expm1 floor floor_divide isnan
    log log1p log2 maximum minimum remainder rsqrt sin sinh sqrt tan tanh where
"""

TABLE: dict[str, Entry] = {
    **{name: getattr(each, name) for name in _SAME_NAME.split()},
    **{name: getattr(each, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "atan2")},
    **{
        name: getattr(activate, name)
        for name in ("relu", "leaky_relu", "sigmoid", "silu", "softplus", "gelu")
    },
    "add": _add,
    "sub": functools.partial(_add, subtracts=True),
    "rsub": lambda a, b, *old, alpha=1: _add(b, a, *old, alpha=alpha, subtracts=True),
    "mul": each.multiply,
    "div": _divide,
    "neg": each.negative,
    **_all("sign sgn", lambda x: each.where(each.isnan(x), 0, each.sign(x))),
    "pow": each.power,
    "reciprocal": lambda x: 1 / x,
    "round": lambda x, decimals=0: (
        each.round(x * 10**decimals) / 10**decimals if decimals else each.round(x)
    ),
    "trunc": _truncated,
    "clamp": each.clip,
    "clamp_min": each.clip,
    "clamp_max": lambda x, bound: each.clip(x, None, bound),
    "hardtanh": lambda x, low, high: each.where(x <= low, low, each.where(x >= high, high, x)),
    "hardswish": lambda x: each.where(x <= -3, 0, each.where(x >= 3, x, x * (x + 3) / 6)),
    "hardsigmoid": lambda x: each.where(x <= -3, 0, each.where(x >= 3, 1, (x + 3) / 6)),
    "xlogy": _times_log(each.log),
    "special_xlog1py": _times_log(each.log1p),
    "log10": lambda x: each.log(x) / math.log(10),
    "log_sigmoid_forward": lambda x: (activate.log_sigmoid(x), None),
    "isinf": lambda x: abs(x) == math.inf,
    "lt": _compared(each.less),
    "le": _compared(each.less_equal),
    "gt": _compared(lambda a, b: each.less(b, a)),
    "ge": _compared(lambda a, b: each.less_equal(b, a)),
    "eq": _compared(each.equal),
    "ne": _compared(each.not_equal),
    "bitwise_not": each.invert,
    "logical_not": lambda x: ~_truth(x),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "masked_fill": lambda x, mask, value: each.where(mask, value, x),
    # Reductions
    "sum": _over(reduce.sum),
    "mean": _over(reduce.mean),
    "prod": _over(reduce.prod),
    "amax": _over(reduce.max),
    "amin": _over(reduce.min),
    "any": _over(reduce.any),
    "all": _over(reduce.all),
    "argmax": _over(reduce.argmax),
    "argmin": _over(reduce.argmin),
    "logsumexp": _over(reduce.logsumexp),
    "max": _extreme(reduce.max, reduce.argmax, each.maximum),
    "min": _extreme(reduce.min, reduce.argmin, each.minimum),
    "var": _variance,
    "std": lambda *args, **options: each.sqrt(_variance(*args, **options)),
    "var_mean": lambda x, dims=None, *old, **options: (
        _variance(x, dims, *old, **options),
        reduce.mean(x, _axes(x, dims)),
    ),
    "linalg_vector_norm": _vector_norm,
    "cumsum": recurrent.cumsum,
    "cumprod": recurrent.cumprod,
    "_softmax": lambda x, dim, widens: activate.softmax(x, dim),
    "_log_softmax": lambda x, dim, widens: activate.log_softmax(x, dim),
    "sort": lambda x, *given, dim=-1, descending=False, **_: _sort(
        x, *(given or (dim, descending))
    ),
    "topk": lambda x, k, dim, largest, ordered: _sort(x, dim, largest, k),
    # Views and copies
    "alias": lambda x: x[...],
    "lift_fresh": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
    "clone": lambda x, **_: x.clone(),
    "copy_": lambda x, source, waits: x.copy_(source),
    "permute": shape.permute,
    "transpose": lambda x, a, b: x.swapaxes(a, b) if x.ndim else x[...],
    "t": shape.transpose,
    "select": _along,
    "slice": lambda x, dim, *bounds: _along(x, dim, slice(*bounds)),
    "split": _split,
    "split_with_sizes": _split,
    "unbind": shape.unstack,
    "flip": lambda x, dims: x.flip(dims).clone(),
    "roll": lambda x, shifts, dims: shape.roll(x, shifts, dims or None),
    "cat": lambda xs, dim: shape.concat([x for x in xs if x.shape != (0,)] or xs, dim),
    "repeat": _repeat,
    "stack": shape.stack,
    "constant_pad_nd": _pad,
    **{f"reflection_pad{n}d": lambda x, widths: _pad(x, widths, 0, "reflect") for n in (1, 2)},
    **{f"replication_pad{n}d": lambda x, widths: _pad(x, widths, 0, "edge") for n in (1, 2)},
    "tril": create.tril,
    "triu": create.triu,
    # Indexing
    "index": lambda x, indices: x[_key(indices)],
    "index_select": lambda x, dim, index: indexing.take(x, index, dim),
    "index_put": _put,
    "gather": lambda x, dim, index, **_: indexing.take_along_axis(
        _corner(x, index, dim % x.ndim), index, dim
    ),
    "scatter": _scatter,
    "scatter_add": lambda *args: _scatter(*args, accumulate=True),
    "embedding": _embedding,
    # Layers
    **_all("mm bmm mv dot", contract.matmul),
    **_all(
        "addmm baddbmm",
        lambda c, a, b, beta=1, alpha=1: a @ b * alpha + (c * beta if beta else 0),
    ),
    "binary_cross_entropy": _binary_cross_entropy,
    "convolution": _convolution,
    "max_pool2d_with_indices": lambda x, size, stride, *rest: (
        convolve.max_pool2d(x, size, stride or None, *rest),
        None,
    ),
    "avg_pool2d": _average_pool,
    "native_layer_norm": _layer_norm,
    "native_group_norm": lambda x, weight, bias, *rest: (
        normalise.group_norm(x, rest[3], weight, bias, rest[4]),
        None,
        None,
    ),
    "native_batch_norm": lambda x, weight, bias, mean, var, *rest: (
        normalise.batch_norm(x, mean, var, weight, bias, *rest),
        None,
        None,
    ),
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    # Complex numbers
    "complex": lambda a, b: wrap(make_complex(*map(node_of, shape.broadcast_arrays(a, b)))),
    "polar": lambda size, angle: size * each.exp(1j * angle),
    "_conj": _copied_view(lambda x: x.conj()),
    "view_as_real": _copied_view(lambda z: shape.stack([z.real, z.imag], -1)),
    "view_as_complex": _copied_view(
        lambda x: wrap(make_complex(*map(node_of, shape.unstack(x, -1))))
    ),
    "_fft_c2c": _transforms,
    "_fft_r2c": _real_transform,
    "_fft_c2r": _real_inverse,
    "call": _primitive,
}
_ALONG_AN_AXIS = """
    cumsum cumprod _softmax _log_softmax sort topk index_select gather scatter scatter_add
"""
TABLE |= {name: _with_an_axis(TABLE[name]) for name in _ALONG_AN_AXIS.split()}


def _filled(position: int | None, value: Any = 0) -> Entry:
    return lambda lengths, dtype, *args: create.full(
        lengths, value if position is None else args[position], dtype
    )


def _drawn(draw: Entry) -> Entry:
    return lambda lengths, dtype, *_: draw(lengths, dtype=dtype)


def _stepped(lengths: tuple[int], dtype: Any, *args: Any) -> Any:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    return (
        create.arange(*lengths, dtype=dtypes.float64 if dtypes.is_inexact(dtype) else dtypes.int64)
        * step
        + start
    ).astype(dtype)


BY_RESULT: dict[str, Entry] = {
    **_all("view _unsafe_view squeeze unsqueeze", _reshaped),
    "expand": lambda lengths, dtype, x, *_: x.broadcast_to(lengths),
    "_to_copy": lambda lengths, dtype, x, *_: x.astype(dtype),
    **_all(
        "zeros zeros_like new_zeros zero empty empty_like new_empty",
        _filled(None),
    ),
    **_all("ones ones_like new_ones", _filled(None, 1)),
    **_all("full full_like fill", _filled(1)),
    "new_full": _filled(2),
    "scalar_tensor": _filled(0),
    "arange": _stepped,
    "linspace": lambda lengths, dtype, start, stop, count, *_: create.linspace(
        start, stop, count, dtype=dtype
    ),
    "eye": lambda lengths, dtype, *_: create.eye(lengths[0], lengths[1], dtype=dtype),
    **_all("rand rand_like", _drawn(random.rand)),
    **_all("randn randn_like", _drawn(random.randn)),
    "uniform": lambda lengths, dtype, x, low, high, *_: (
        low + (high - low) * random.rand(lengths, dtype=dtype)
    ),
    "normal_functional": lambda lengths, dtype, x, mean, std, *_: (
        mean + std * random.randn(lengths, dtype=dtype)
    ),
    "bernoulli": lambda lengths, dtype, *args: random.rand(lengths) < args[-1],
}
"""These get the shape and the dtype of the result first, and no keyword arguments."""
