"""What each ATen op means in ours. Any other is first decomposed into these by PyTorch.

An entry gets every positional argument of the op's schema. Its result is then given the dtype and
the unit axes that PyTorch's has. The files beside this one hold the larger families of entries.
"""

import functools
import math
from typing import Any

import numpy as np
import torch

from opwright.bridges.torch.aten import cuda, layers, losses, pointwise, pooling, resampling
from opwright.bridges.torch.aten import indexing as by_position
from opwright.bridges.torch.aten.checks import held, is_probability, require
from opwright.bridges.torch.aten.entries import (
    Entry,
    along,
    backward_of,
    for_all,
    only_if,
    with_an_axis,
)
from opwright.bridges.torch.aten.strided import copied_view, unfold
from opwright.bridges.torch.eager.compiling import operation_named
from opwright.bridges.torch.eager.memory import TO_TORCH
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.custom import graded
from opwright.frontend.tracing.trace import active, node_of, wrap
from opwright.ir import build, dtypes
from opwright.ir.graph import substitute
from opwright.ir.node import cast, make_complex
from opwright.ops import (
    bits,
    contract,
    create,
    fourier,
    indexing,
    matrices,
    random,
    recurrent,
    reduce,
    shape,
    sort,
)
from opwright.ops import elementwise as each

_LARGEST_UNROLLED_SOLVE = 16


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
    only_if(correction % 1 == 0, "with a fractional correction")
    return reduce.var(x, _axes(x, dims), ddof=int(correction))


def _deviation(*args: Any, **options: Any) -> Any:
    return _root(_variance(*args, **options))


def _root(x: Tensor) -> Any:
    """At 0, its derivatives are 0."""
    return each.where(x == 0, 0, each.sqrt(each.where(x == 0, 1, x)))


def _with_mean(spread: Entry) -> Entry:
    return lambda x, dims=None, *old, **options: (
        spread(x, dims, *old, **options),
        reduce.mean(x, _axes(x, dims)),
    )


def _vector_norm(x: Tensor, order: float, dims: Any, keepdim: bool) -> Any:
    axes = _axes(x, dims)
    if order == 2 or math.isinf(order):
        return (
            reduce.norm(x, None, axes)
            if order == 2
            else (reduce.max if order > 0 else reduce.min)(abs(x), axes)
        )
    if order == 0:
        return reduce.sum(each.where(x != 0, 1, each.floor(abs(x))), axes)  # Its gradient is 0.
    return reduce.sum(abs(x) ** order, axes) ** (1 / order)


def _split(x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [sizes] * max(1, -(-x.shape[dim] // sizes))
    return [along(x, dim, slice(sum(sizes[:n]), sum(sizes[: n + 1]))) for n in range(len(sizes))]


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


def _sort(x: Tensor, dim: int, descending: bool, **_: Any) -> Any:
    order = sort.argsort(x, dim, descending=descending)
    return indexing.take_along_axis(x, order, dim), order


def _ranked(x: Tensor, dim: int, rank: Any) -> Any:
    """The value with `rank` others before it, and its position."""
    order = sort.argsort(x, dim)
    rank = create.zeros(build.resized(x.shape, dim % x.ndim, 1), dtypes.int64) + rank
    index = indexing.take_along_axis(order, rank, dim)
    return indexing.take_along_axis(x, index, dim), index


def _median(x: Tensor, dim: int | None = None, keepdim: bool = False, *, skips_nan: bool) -> Any:
    """The lower of two middle values. Otherwise any NaN wins, and the first one's position."""
    only_if(x.size > 0, "of an empty tensor")
    if dim is None:
        value, _ = _median(x.reshape(-1), 0, skips_nan=skips_nan)
        is_equal = (x == value) | (each.isnan(x) & each.isnan(value))
        return graded(value, (each.where(is_equal, x, 0).sum() / is_equal.sum())[None])
    numbers = (~each.isnan(x)).sum(dim, keepdims=True)
    middle = each.maximum(numbers - 1, 0) // 2
    return _ranked(
        x, dim, middle if skips_nan else each.where(numbers < x.shape[dim], numbers, middle)
    )


def _add_product(c: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if not dtypes.is_inexact(a.dtype):
        beta, alpha = held(beta, a.dtype), held(alpha, a.dtype)
    return a @ b * alpha + (c * beta if beta else 0)


def _log_cumsum_exp(x: Tensor, dim: int) -> Any:
    only_if(x.dtype.kind != "c", "of complex numbers")
    return recurrent.logcumsumexp(x, dim)


def _distances(a: Tensor, b: Tensor, order: float, mode: Any) -> Any:
    gaps = a[..., :, None, :] - b[..., None, :, :]
    return _lengths(each.where(each.isnan(gaps), 0, gaps) if math.isinf(order) else gaps, order)


def _distances_by_product(a: Tensor, b: Tensor) -> Any:
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :]
    return _root(each.maximum(squares - 2 * a @ b.swapaxes(-1, -2), 0))


def _lengths(gaps: Tensor, order: float) -> Any:
    """A gap of 0 passes no gradient, and every tie for the greatest passes all of it."""
    if not gaps.size:
        return gaps.sum(-1)
    if order == 0:
        return each.minimum(each.ceil(abs(gaps)), 1).sum(-1)
    if order in (1, 2):
        return _vector_norm(gaps, order, -1, False)
    sizes = abs(gaps)
    if math.isinf(order):
        greatest = sizes.max(-1, keepdims=True)
        return graded(greatest[..., 0], each.where(sizes == greatest, sizes, 0).sum(-1))
    return _vector_norm(each.where(gaps == 0, 0, sizes), order, -1, False)


def _pair_distances(x: Tensor, order: float) -> Any:
    first, second = np.triu_indices(len(x), 1)
    return _lengths(x[first] - x[second], order)


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    only_if(a.shape[-1] <= _LARGEST_UNROLLED_SOLVE, "at this size")
    if not left:
        a, b = a.swapaxes(-1, -2), b.swapaxes(-1, -2)
    x = matrices.solve_triangular(a, b, lower=upper != left, unit_diagonal=unitriangular)
    return x if left else x.swapaxes(-1, -2).clone()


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


def _reshaped(lengths: tuple[int, ...], dtype: Any, x: Tensor, *_: Any) -> Any:
    if dtype == x.dtype:
        return x.reshape(lengths)
    only_if(not {dtype.kind, x.dtype.kind} & set("bc"), "of booleans or complex numbers")
    return copied_view(bits.bitcast)(x, dtype)


_PADS: dict[str, Entry] = {
    f"{name}_pad{n}d": functools.partial(_pad, value=0, mode=mode)
    for name, mode in (("reflection", "reflect"), ("replication", "edge"))
    for n in (1, 2, 3)
}

TABLE: dict[str, Entry] = {
    **pointwise.TABLE,
    **by_position.TABLE,
    **layers.TABLE,
    **cuda.TABLE,
    **losses.TABLE,
    **pooling.TABLE,
    **resampling.TABLE,
    "_assert_async": lambda x, message="An assertion failed.": require(x != 0, message),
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
    "std": _deviation,
    "var_mean": _with_mean(_variance),
    "std_mean": _with_mean(_deviation),
    "linalg_vector_norm": _vector_norm,
    "cumsum": recurrent.cumsum,
    "cumprod": recurrent.cumprod,
    "logcumsumexp": _log_cumsum_exp,
    "cummax": functools.partial(recurrent.running_extreme, "cummax", greatest=True),
    "cummin": functools.partial(recurrent.running_extreme, "cummin", greatest=False),
    "sort": lambda x, *given, dim=-1, descending=False, **_: _sort(
        x, *(given or (dim, descending))
    ),
    "topk": lambda x, k, dim, largest, ordered: sort.topk(x, k, dim, largest=largest),
    "kthvalue": lambda x, k, dim, keepdim: _ranked(x, dim, k - 1),
    "median": functools.partial(_median, skips_nan=False),
    "nanmedian": functools.partial(_median, skips_nan=True),
    # Views and copies
    "alias": lambda x: x[...],
    "lift_fresh": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
    "clone": lambda x, **_: x.clone(),
    "copy_": lambda x, source, waits: x.copy_(source),
    "permute": shape.permute,
    "transpose": lambda x, a, b: x.swapaxes(a, b) if x.ndim else x[...],
    "t": shape.transpose,
    "select": along,
    "slice": lambda x, dim, *bounds: along(x, dim, slice(*bounds)),
    "split": _split,
    "split_with_sizes": _split,
    "unbind": shape.unstack,
    "diagonal": matrices.on_diagonal,
    "unfold": copied_view(unfold),
    "flip": lambda x, dims: x.flip(dims).clone(),
    "roll": lambda x, shifts, dims: shape.roll(x, shifts, dims or None),
    "cat": lambda xs, dim: shape.concat([x for x in xs if x.shape != (0,)] or xs, dim),
    "repeat": _repeat,
    "stack": shape.stack,
    "constant_pad_nd": lambda x, widths, value: _pad(x, widths, held(value, x.dtype)),
    **_PADS,
    **{f"{name}_backward": backward_of(entry) for name, entry in _PADS.items()},
    "tril": create.tril,
    "triu": create.triu,
    # Products
    **for_all("mm bmm mv dot", contract.matmul),
    **for_all("addmm baddbmm", _add_product),
    "addbmm": lambda c, a, b, **scales: _add_product(
        c,
        a.swapaxes(0, 1).reshape(a.shape[1], a.shape[0] * a.shape[2]),
        b.reshape(b.shape[0] * b.shape[1], b.shape[2]),
        **scales,
    ),
    "_cdist_forward": _distances,
    "_euclidean_dist": _distances_by_product,
    "_pdist_forward": _pair_distances,
    "linalg_solve_triangular": _solve_triangular,
    # Complex numbers
    "complex": lambda a, b: wrap(make_complex(*map(node_of, shape.broadcast_arrays(a, b)))),
    "polar": lambda size, angle: graded(size, abs(size)) * each.exp(1j * angle),
    **for_all("conj_physical _conj_physical", lambda x: x.conj()),
    "_conj": copied_view(lambda x: x.conj()),
    "view_as_real": copied_view(lambda z: shape.stack([z.real, z.imag], -1)),
    "view_as_complex": copied_view(
        lambda x: wrap(make_complex(*map(node_of, shape.unstack(x, -1))))
    ),
    "_fft_c2c": _transforms,
    "_fft_r2c": _real_transform,
    "_fft_c2r": _real_inverse,
    "call": _primitive,
}
_ALONG_AN_AXIS = "cumsum cumprod logcumsumexp cummax cummin sort topk kthvalue median nanmedian"
TABLE |= {name: with_an_axis(TABLE[name]) for name in _ALONG_AN_AXIS.split()}


def _filling(value: Any, lengths: tuple[int, ...], dtype: Any) -> Any:
    """PyTorch lets a number overflow to infinity in a 16-bit tensor of one element."""
    if isinstance(value, Tensor):
        return value
    return held(
        value, dtypes.float64 if math.prod(lengths) == 1 and dtype in dtypes.HALF_FLOATS else dtype
    )


def _filled(position: int | None, value: Any = 0) -> Entry:
    return lambda lengths, dtype, *args: create.full(
        lengths, value if position is None else _filling(args[position], lengths, dtype), dtype
    )


def _overwriting(entry: Entry) -> Entry:
    """The first operand gets a gradient of zero, and not none."""
    return lambda lengths, dtype, x, *rest: x.clone().copy_(entry(lengths, dtype, x, *rest))


def _drawn(draw: Entry) -> Entry:
    return lambda lengths, dtype, *_: draw(lengths, dtype=dtype)


def _stepped(lengths: tuple[int], dtype: Any, *args: Any) -> Any:
    start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
    return (
        create.arange(*lengths, dtype=dtypes.float64 if dtypes.is_inexact(dtype) else dtypes.int64)
        * step
        + start
    ).astype(dtype)


def _spaced(lengths: tuple[int], dtype: Any, *args: Any) -> Any:
    if dtypes.is_inexact(dtype):
        return create.linspace(args[0], args[1], lengths[0], dtype=dtype)
    start, stop = (held(x, dtype) for x in args[:2])
    start, stop = (x.astype(dtypes.float64) if isinstance(x, Tensor) else x for x in (start, stop))
    # PyTorch counts from the nearer end, and truncates.
    count, steps = lengths[0], create.arange(*lengths, dtype=dtypes.float64)
    step = (stop - start) / max(count - 1, 1)
    return each.where(
        steps < max(count // 2, 1), steps * step + start, stop - (count - 1 - steps) * step
    ).astype(dtype)


def _normal(lengths: tuple[int, ...], dtype: Any, mean: Any, std: Any, *_: Any) -> Any:
    """PyTorch gives its parameters a gradient of zero."""
    require(std >= 0, "The standard deviation of normal must be 0 or more.")
    drawn = mean + std * random.randn(lengths, dtype=dtype)
    return graded(drawn, each.floor(drawn)) if dtype.kind != "c" else drawn.detach()


def _bernoulli(lengths: tuple[int, ...], dtype: Any, *args: Any) -> Any:
    require(is_probability(args[-1]), "The probability of bernoulli must lie between 0 and 1.")
    return random.rand(lengths) < args[-1]


def _random_integers(lengths: tuple[int, ...], dtype: Any, bounds: Any) -> Any:
    only_if(all(isinstance(x, int) for x in bounds), "with a tensor as its bound")
    low, high = (0, *bounds)[-2:]
    require(low < high, f"randint needs low below high, but got {low} and {high}.")
    only_if(dtype.kind != "b", "of booleans")
    is_exact = dtype.kind in "iu" or max(-low, high) <= 1 / torch.finfo(TO_TORCH[dtype]).eps
    only_if(is_exact and (dtype.kind != "u" or low >= 0), "with bounds that its dtype cannot hold")
    return random.randint(low, high, lengths, dtype if dtype.kind in "iu" else dtypes.int64)


BY_RESULT: dict[str, Entry] = {
    "randint": lambda lengths, dtype, *args: _random_integers(lengths, dtype, args[:-1]),
    "randint_like": lambda lengths, dtype, x, *bounds: _random_integers(lengths, dtype, bounds),
    **for_all("view _unsafe_view squeeze unsqueeze", _reshaped),
    "expand": lambda lengths, dtype, x, *_: x.broadcast_to(lengths),
    "_to_copy": lambda lengths, dtype, x, *_: x.astype(dtype),
    **for_all(
        "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided"
        " new_empty_strided empty_permuted",
        _filled(None),
    ),
    **for_all("ones ones_like new_ones", _filled(None, 1)),
    **for_all("full full_like", _filled(1)),
    "fill": _overwriting(_filled(1)),
    "new_full": _filled(2),
    "scalar_tensor": _filled(0),
    "arange": _stepped,
    "linspace": _spaced,
    "eye": lambda lengths, dtype, *_: create.eye(lengths[0], lengths[1], dtype=dtype),
    **for_all("rand rand_like", _drawn(random.rand)),
    **for_all("randn randn_like", _drawn(random.randn)),
    "uniform": lambda lengths, dtype, x, low, high, *_: (
        low + (high - low) * random.rand(lengths, dtype=dtype)
    ),
    "normal": _normal,
    "normal_functional": lambda lengths, dtype, x, *rest: _normal(lengths, dtype, *rest),
    "bernoulli": _overwriting(_bernoulli),
}
"""These get the shape and the dtype of the result first, and no keyword arguments."""
