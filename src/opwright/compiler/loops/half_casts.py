"""Conversions to and from float16 and bfloat16 in integer arithmetic, for any target."""

import math

from opwright.ir import dtypes, ops
from opwright.ir.dtypes import HALF_FLOATS, float32, int16, int32
from opwright.ir.node import Node, bitcast, cast, where
from opwright.ir.rewrite import Rules

RULES = Rules()
FOR_BFLOAT16 = Rules()
"""For targets that have instructions for float16."""

_SIGN, _MAGNITUDE = -(1 << 31), (1 << 31) - 1
# float16 has 13 fewer fraction bits than float32, and an exponent bias that is 112 smaller.
_LOST_BITS, _REBIAS = 13, 112 << 23
_HALF_INFINITY, _HALF_NAN, _HALF_SMALLEST_NORMAL = 0x7C00, 0x7E00, 0x400
_BFLOAT_NAN = 0x7FC0


@RULES.on(ops.CAST)
def convert(node: Node) -> Node | None:
    (x,) = node.inputs
    if x.dtype in HALF_FLOATS:
        bits = cast(bitcast(x, int16), int32)
        return bitcast(bits << 16 if x.dtype == dtypes.bfloat16 else _from_float16(bits), float32)
    if node.dtype in HALF_FLOATS:
        bits = _to_bfloat16(x) if node.dtype == dtypes.bfloat16 else _to_float16(x)
        return bitcast(cast(bits, int16), node.dtype)
    return None


@FOR_BFLOAT16.on(ops.CAST)
def convert_bfloat16(node: Node) -> Node | None:
    return None if dtypes.float16 in (node.dtype, node.inputs[0].dtype) else convert(node)


def _rounded_off(bits: Node, count: int) -> Node:
    """`bits` without its last `count`, where a half goes to the even neighbour."""
    return (bits + ((bits >> count) & 1) + ((1 << count - 1) - 1)) >> count


def _to_bfloat16(x: Node) -> Node:
    return where(x.differs(x), _BFLOAT_NAN, _rounded_off(bitcast(x, int32), 16))


def _to_float16(x: Node) -> Node:
    bits, size = bitcast(x, int32), abs(x)
    normal = _rounded_off((bits & _MAGNITUDE) - _REBIAS, _LOST_BITS)
    # Beside one half, float32's last place is float16's smallest step, so adding it rounds.
    subnormal = bitcast(size + 0.5, int32) & 0xFFFF
    finite = where(size < 2.0**-14, subnormal, normal)
    special = where(size <= math.inf, normal.like(_HALF_INFINITY), _HALF_NAN)
    return where(size < 2.0**16, finite, special) | (bits & _SIGN) >> 16


def _from_float16(bits: Node) -> Node:
    size = bits & 0x7FFF
    normal = (size << _LOST_BITS) + _REBIAS
    subnormal = bitcast(cast(size, float32) * 2.0**-24, int32)
    large = where(size < _HALF_INFINITY, normal, normal + _REBIAS)
    return where(size < _HALF_SMALLEST_NORMAL, subnormal, large) | bits & _SIGN
