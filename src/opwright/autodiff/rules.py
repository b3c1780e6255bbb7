"""One derivative rule for each core op, written in core ops.

A rule takes the result `y`, its cotangent `g` and the inputs, and returns a cotangent for each
input, or None where that is zero. Those that nobody needs are never compiled.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from opwright.ir import build, ops
from opwright.ir.convolution import Role, arrays_of, convolve
from opwright.ir.node import Node, apply, cast, make_complex, parts, rounded, where
from opwright.ir.ops import Op

Cotangents: TypeAlias = Sequence[Node | None]


def chain(g: Node, slope: Node) -> Node:
    """The chain rule's product: 0 when either side is, so 0 x inf never poisons a gradient."""
    if slope.is_const(1) or slope.is_const(-1):
        return g if slope.is_const(1) else -g
    return apply(ops.MUL0, g, slope)


def _multiply(y: Node, g: Node, a: Node, b: Node, *addend: Node) -> Cotangents:
    return chain(g, b), chain(g, a), *(g for _ in addend)


def _divide(y: Node, g: Node, a: Node, b: Node) -> Cotangents:
    scaled = chain(g, 1 / b)
    return scaled, -chain(scaled, y)


def _remainder(y: Node, g: Node, a: Node, b: Node) -> Cotangents:
    return g, -chain(g, apply(ops.ROUND, (a - y) / b))


def _power(y: Node, g: Node, base: Node, exponent: Node) -> Cotangents:
    by_base = chain(exponent, apply(ops.POW, base, exponent - 1))
    log_base = where(base.equals(0) & (exponent >= 0), 0, apply(ops.LOG, base))
    return chain(g, by_base), chain(g, chain(y, log_base))


def _arctangent(angle: Node, g: Node, y: Node, x: Node) -> Cotangents:
    scaled = chain(g, 1 / (x * x + y * y))
    return chain(scaled, x), -chain(scaled, y)


def _extremum(y: Node, g: Node, a: Node, b: Node) -> Cotangents:
    share = where(a.equals(b), g * 0.5, g)
    return tuple(where(x.equals(y) | y.differs(y), share, 0) for x in (a, b))


def _sign(x: Node) -> Node:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def _permute(y: Node, g: Node, x: Node) -> Cotangents:
    return (build.permute(g, [y.attr.index(axis) for axis in range(x.ndim)]),)


def _broadcast(y: Node, g: Node, x: Node) -> Cotangents:
    return (build.reduce(g, ops.ADD, [axis for axis, n in enumerate(x.shape) if n == 1]),)


def _slice(y: Node, g: Node, x: Node) -> Cotangents:
    axis, start, step = y.attr
    count = y.shape[axis]
    if step < 0:
        g = build.slice_axis(g, axis, count - 1, count, -1)
        start, step = start + (count - 1) * step, -step
    if step > 1:
        # Zeros go between the elements by padding a new axis and merging it in.
        spaced = build.reshape(g, (*g.shape[: axis + 1], 1, *g.shape[axis + 1 :]))
        lead = min(start, step - 1)
        spaced = build.pad(spaced, axis + 1, lead, step - 1 - lead)
        start -= lead
        g = build.reshape(spaced, build.resized(g.shape, axis, count * step))
        g = build.slice_axis(g, axis, 0, min(count * step, x.shape[axis] - start))
    return (build.pad(g, axis, start, x.shape[axis] - start - g.shape[axis]),)


def _pad(y: Node, g: Node, x: Node) -> Cotangents:
    axis, before = y.attr
    return (build.slice_axis(g, axis, before, x.shape[axis]),)


def _concat(y: Node, g: Node, *pieces: Node) -> Cotangents:
    axis = y.attr
    return [build.slice_axis(g, axis, at, x.shape[axis]) for at, x in build.placed_pieces(y)]


def _reduce(y: Node, g: Node, x: Node) -> Cotangents:
    combine, axes = y.attr
    if combine is ops.ADD:
        return (build.broadcast(g, x.shape),)
    # Taken again and not read from `y`: equality must see the very values that were compared.
    extreme = build.broadcast(build.reduce(x, combine, axes), x.shape)
    chosen = x.equals(extreme) | x.differs(x)
    ties = build.reduce(cast(chosen, x.dtype), ops.ADD, axes)
    return (where(chosen, build.broadcast(g / ties, x.shape), 0),)


def _matmul(y: Node, g: Node, a: Node, b: Node) -> Cotangents:
    flip = build.transpose_matrices
    return _product_for(a, g, flip(b)), _product_for(b, flip(a), g)


def _product_for(operand: Node, left: Node, right: Node) -> Node:
    """`left @ right`. For a transposed operand it is made transposed too, so the two cancel."""
    if not build.is_transposed(operand):
        return build.matmul(left, right)
    flip = build.transpose_matrices
    return flip(build.matmul(flip(right), flip(left)))


def _convolve(y: Node, g: Node, *given: Node) -> Cotangents:
    arrays = arrays_of(y) | {y.attr.gives: g}
    others = ({other: arrays[other] for other in Role if other != role} for role in y.attr.takes)
    return [convolve(two, y.attr.slides, x.shape[3:]) for x, two in zip(given, others, strict=True)]


def _grouped_matmul(y: Node, g: Node, a: Node, b: Node, bounds: Node) -> Cotangents:
    flip, product = build.transpose_matrices, partial(build.grouped_matmul, bounds=bounds)
    if y.attr:
        return flip(product(b, flip(g))), product(flip(a), g), None
    if build.is_transposed(b):
        return product(g, flip(b)), flip(product(flip(g), a, splits_depth=True)), None
    return product(g, flip(b)), product(flip(a), g, splits_depth=True), None


def _window(y: Node, g: Node, x: Node) -> Cotangents:
    places, terms = (
        build.taps_merged(z, y.attr) for z in (build.window_places(y.attr, y.shape), g)
    )
    return (build.scatter_add(x.like(0), places, terms, y.attr.axis),)


def _fft(y: Node, g: Node, x: Node) -> Cotangents:
    axis, inverse, length, is_real = y.attr
    back = y.attr._replace(inverse=not inverse)
    if not is_real:
        return (build.fft(g, back),)

    def scaled(z: Node, factor: float) -> Node:
        """The real inverse counts twice each frequency whose mirror image was left out."""
        at = build.reshape(
            build.iota(z.shape[axis]), build.resized((1,) * z.ndim, axis, z.shape[axis])
        )
        mirrored = build.broadcast((at > 0) & (at * 2 < length), z.shape)
        return make_complex(*(where(mirrored, part * factor, part) for part in parts(z)))

    return (scaled(build.fft(g, back), 2) if inverse else build.fft(scaled(g, 0.5), back),)


def _gather(y: Node, g: Node, table: Node, index: Node) -> Cotangents:
    return build.scatter_add(table.like(0), index, g, y.attr), None


def _scatter_add(y: Node, g: Node, base: Node, index: Node, updates: Node) -> Cotangents:
    return g, None, build.gather(g, index, y.attr)


RULES: dict[Op, Callable[..., Cotangents]] = {
    ops.ALIAS: lambda y, g, x: (g,),
    ops.OVERWRITE: lambda y, g, new, old: (None, g),
    ops.REPLACE: lambda y, g, new, old: (g, None),
    ops.FLOOR: lambda y, g, x: (None,),
    ops.ROUND: lambda y, g, x: (None,),
    ops.CAST: lambda y, g, x: (cast(rounded(g, y.dtype) if y.attr else g, x.dtype),),
    ops.ADD: lambda y, g, a, b: (g, g),
    ops.SUB: lambda y, g, a, b: (g, -g),
    ops.NEG: lambda y, g, x: (-g,),
    ops.MUL: _multiply,
    ops.MUL0: _multiply,
    ops.FMA: _multiply,
    ops.FMA0: _multiply,
    ops.DIV: _divide,
    ops.REM: _remainder,
    ops.POW: _power,
    ops.MAX: _extremum,
    ops.MIN: _extremum,
    ops.ABS: lambda y, g, x: (chain(g, _sign(x)),),
    ops.SQRT: lambda y, g, x: (chain(g, 0.5 / y),),
    ops.EXP: lambda y, g, x: (chain(g, y),),
    ops.EXPM1: lambda y, g, x: (chain(g, apply(ops.EXP, x)),),
    ops.LOG: lambda y, g, x: (chain(g, 1 / x),),
    ops.LOG1P: lambda y, g, x: (chain(g, 1 / (1 + x)),),
    ops.SIN: lambda y, g, x: (chain(g, apply(ops.COS, x)),),
    ops.COS: lambda y, g, x: (-chain(g, apply(ops.SIN, x)),),
    ops.TANH: lambda y, g, x: (chain(g, 1 - y * y),),
    ops.ERF: lambda y, g, x: (chain(g, apply(ops.EXP, -(x * x)) * (2 / math.sqrt(math.pi))),),
    ops.EXP2: lambda y, g, x: (chain(g, y * math.log(2)),),
    ops.LOG2: lambda y, g, x: (chain(g, (1 / math.log(2)) / x),),
    ops.SINH: lambda y, g, x: (chain(g, apply(ops.COSH, x)),),
    ops.COSH: lambda y, g, x: (chain(g, apply(ops.SINH, x)),),
    ops.ATAN2: _arctangent,
    # As in PyTorch, a complex value's cotangent holds those of its two parts.
    ops.COMPLEX: lambda y, g, real, imag: parts(g),
    ops.REAL: lambda y, g, z: (make_complex(g, g.like(0)),),
    ops.IMAG: lambda y, g, z: (make_complex(g.like(0), g),),
    ops.FFT: _fft,
    ops.RECORD: lambda y, g, x, *values: (g, *(None for _ in values)),
    ops.WHERE: lambda y, g, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    ops.RESHAPE: lambda y, g, x: (build.reshape(g, x.shape),),
    ops.PERMUTE: _permute,
    ops.BROADCAST: _broadcast,
    ops.SLICE: _slice,
    ops.PAD: _pad,
    ops.CONCAT: _concat,
    ops.REDUCE: _reduce,
    ops.CUMSUM: lambda y, g, x: (build.flip(build.cumsum(build.flip(g, x.ndim - 1)), x.ndim - 1),),
    ops.MATMUL: _matmul,
    ops.CONVOLVE: _convolve,
    ops.GROUPED_MATMUL: _grouped_matmul,
    ops.WINDOW: _window,
    ops.GATHER: _gather,
    ops.SCATTER_ADD: _scatter_add,
}

NO_GRADIENT = frozenset(
    {ops.INPUT, ops.CONST, ops.ARRAY, ops.IOTA, ops.STOP_GRADIENT}
    | {ops.AND, ops.OR, ops.XOR, ops.SHL, ops.SHR, ops.BITCAST, ops.CHECK_INDEX}
    | {ops.LIVE, ops.ARGSORT, ops.SCATTER_MAX}
    | ops.COMPARISONS
)
