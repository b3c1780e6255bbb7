"""Ops on the bits of numbers."""

import math
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import DTypeError, ShapeError
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, dtypes, ops
from opwright.ir import node as ir
from opwright.ir.dtypes import DType
from opwright.ir.node import Node, apply, cast, where
from opwright.ops.checks import floats, one_of, operand, tested


class Float8(NamedTuple):
    fraction_bits: int
    smallest_normal: float
    greatest: float


FLOAT8 = {
    "e4m3fn": Float8(3, 2.0**-6, 448),
    "e5m2": Float8(2, 2.0**-14, 57344),
    "e4m3fnuz": Float8(3, 2.0**-7, 240),
    "e5m2fnuz": Float8(2, 2.0**-15, 57344),
}


def _signed(itemsize: int) -> DType:
    return np.dtype(f"i{itemsize}")


def bits_of(x: Node) -> Node:
    """As a signed integer of the same width."""
    integer = _signed(x.dtype.itemsize)
    return ir.bitcast(x, integer) if x.is_float else cast(x, integer)


def from_bits(bits: Node, dtype: DType) -> Node:
    return ir.bitcast(bits, dtype) if dtypes.is_inexact(dtype) else cast(bits, dtype)


def _split(bits: Node, count: int) -> Node:
    """Each integer as `count` narrower ones, the least significant first."""
    size, shape = bits.dtype.itemsize // count, (*bits.shape, count)
    shifts = build.broadcast(cast(build.iota(count) * (8 * size), bits.dtype), shape)
    parts = build.broadcast(build.reshape(bits, (*bits.shape, 1)), shape) >> shifts
    return build.reshape(cast(parts, _signed(size)), (*bits.shape[:-1], bits.shape[-1] * count))


def _joined(bits: Node, count: int) -> Node:
    width, wide = 8 * bits.dtype.itemsize, _signed(bits.dtype.itemsize * count)
    shape = (*bits.shape[:-1], bits.shape[-1] // count)
    parts = cast(build.reshape(bits, (*shape, count)), wide) & (1 << width) - 1
    shifts = build.broadcast(cast(build.iota(count) * width, wide), parts.shape)
    return build.reshape(build.reduce(parts << shifts, ops.ADD, [len(shape)]), shape)


@primitive
def bitcast(x: Array, dtype: Any) -> Array:
    """The same bits in another dtype. One of another width scales the last axis, as in NumPy."""
    node, dtype = node_of(operand(x)), dtypes.as_dtype(dtype)
    if kinds := {node.dtype.kind, dtype.kind} & set("bc"):
        what = "booleans" if "b" in kinds else "complex numbers"
        raise DTypeError(f"bitcast does not take or give {what}. Use .astype() or .real and .imag.")
    old, new, bits = node.dtype.itemsize, dtype.itemsize, bits_of(node)
    if old != new and (not node.ndim or node.shape[-1] * old % new):
        raise ShapeError(
            f"bitcast cannot make {dtype} of the last axis of {node.dtype}{node.shape}."
        )
    if old != new:
        bits = _split(bits, old // new) if old > new else _joined(bits, new // old)
    return wrap(from_bits(bits, dtype))


def sort_key(x: Node) -> Node:
    """Integers in the order of `x`, of 32 bits or more. Every NaN must have its sign clear."""
    if x.dtype.itemsize < 4:
        x = cast(x, dtypes.float32 if x.is_float else dtypes.int32)
    return _reordered(bits_of(x), x.dtype)


def from_sort_key(key: Node, dtype: DType) -> Node:
    wide = (
        dtype if dtype.itemsize >= 4 else dtypes.float32 if dtypes.is_inexact(dtype) else key.dtype
    )
    return cast(from_bits(_reordered(key, wide), wide), dtype)


def _reordered(bits: Node, dtype: DType) -> Node:
    """It is its own inverse."""
    limits = np.iinfo(bits.dtype)
    if dtypes.is_inexact(dtype):
        return where(bits < 0, bits ^ limits.max, bits)
    return bits ^ limits.min if dtype.kind == "u" else bits


def on_float8_grid(x: Node, grid: Float8, overflow: float) -> Node:
    """The nearest value of the format, or `overflow` with its sign. Gradients pass unchanged."""
    wide = cast(x, dtypes.widened(x.dtype))
    size = apply(ops.MIN, abs(wide), 2 * grid.greatest)
    exponent_bits = int(np.array(math.inf, wide.dtype).view(_signed(wide.dtype.itemsize)))
    power = from_bits(bits_of(size) & exponent_bits, wide.dtype)
    step = apply(ops.MAX, power, grid.smallest_normal) * 2.0**-grid.fraction_bits
    size = apply(ops.ROUND, size / step) * step
    size = where(size > grid.greatest, overflow, size)
    return apply(ops.OVERWRITE, cast(where(bits_of(wide) < 0, -size, size), x.dtype), x)


@primitive
def round_float8(x: Array, format: str = "e4m3fn") -> Array:
    """The nearest values that an 8-bit float holds, in the dtype of `x`. Gradients pass unchanged.

    Values beyond the format's range become its greatest.
    """
    one_of("round_float8", "format", format, list(FLOAT8))
    grid = FLOAT8[format]
    return wrap(on_float8_grid(node_of(floats("round_float8", tested(x))), grid, grid.greatest))
