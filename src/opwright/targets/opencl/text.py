"""The spelling of types, numbers and elementwise ops in OpenCL C."""

import math
from collections.abc import Sequence

import numpy as np

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import Value
from opwright.compiler.schedule.kernel import LIBRARY
from opwright.ir import dtypes, ops
from opwright.ir.dtypes import DType, Scalar
from opwright.ir.ops import Op

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_ON_ANY = {
    ops.LT: "{0} < {1}",
    ops.LE: "{0} <= {1}",
    ops.EQ: "{0} == {1}",
    ops.NE: "{0} != {1}",
    ops.AND: "{0} & {1}",
    ops.OR: "{0} | {1}",
    ops.XOR: "{0} ^ {1}",
    ops.WHERE: "{0} ? {1} : {2}",
    ops.MAX: "{0} > {1} || {0} != {0} ? {0} : {1}",
    ops.MIN: "{0} < {1} || {0} != {0} ? {0} : {1}",
    ir.SPLAT: "{0}",
}
_ON_FLOATS = _ON_ANY | {
    ops.ADD: "{0} + {1}",
    ops.SUB: "{0} - {1}",
    ops.MUL: "{0} * {1}",
    ops.DIV: "{0} / {1}",
    ops.REM: "fmod({0}, {1})",
    ops.NEG: "-{0}",
    ops.ABS: "fabs({0})",
    ops.FMA: "fma({0}, {1}, {2})",
    ops.MUL0: "{0} == 0 || {1} == 0 ? 0 : {0} * {1}",
    ops.FMA0: "{0} == 0 || {1} == 0 ? {2} : fma({0}, {1}, {2})",
    ops.SQRT: "sqrt({0})",
    ops.FLOOR: "floor({0})",
    ops.ROUND: "rint({0})",
}
# `u` is an unsigned type, in which overflow wraps around and is not undefined.
_ON_UNSIGNED = _ON_ANY | {
    ops.ADD: "({u}){0} + {1}",
    ops.SUB: "({u}){0} - {1}",
    ops.MUL: "({u}){0} * {1}",
    ops.NEG: "-({u}){0}",
    ops.SHL: "({u}){0} << {1}",
    ops.SHR: "{0} >> {1}",
    ops.ABS: "{0}",
    ops.DIV: "{1} == 0 ? 0 : {0} / {1}",
    ops.REM: "{1} == 0 ? 0 : {0} % {1}",
    ops.MAX: "{0} > {1} ? {0} : {1}",
    ops.MIN: "{0} < {1} ? {0} : {1}",
    ir.QUOTIENT: "{0} / {1}",
    ir.MODULO: "{0} % {1}",
}
_ON_SIGNED = _ON_UNSIGNED | {
    ops.ABS: "{0} < 0 ? -({u}){0} : {0}",
    ops.DIV: "{1} == 0 || {1} == -1 ? ({u}){0} * {1} : {0} / {1}",
    ops.REM: "{1} == 0 || {1} == -1 ? 0 : {0} % {1}",
}
_ON_BOOLEANS = _ON_UNSIGNED | {ops.ADD: _ON_ANY[ops.OR], ops.SUB: _ON_ANY[ops.XOR]}
_SPELLINGS = {"f": _ON_FLOATS, "u": _ON_UNSIGNED, "i": _ON_SIGNED, "b": _ON_BOOLEANS}


def type_of(dtype: DType) -> str:
    """A 16-bit float is only loaded and stored, so it counts as its bits."""
    if dtype.kind == "f" and dtype.itemsize > 2:
        return "float" if dtype.itemsize == 4 else "double"
    return "u" * (dtype.kind in "ub") + _INTEGERS[dtype.itemsize]


def literal(value: Scalar, dtype: DType) -> str:
    number = np.array(value, dtype)
    if dtype in (dtypes.float32, dtypes.float64) and math.isfinite(number):
        return f"({float(number)!r}{'f' * (dtype == dtypes.float32)})"
    if dtype.kind in "iub" and 0 <= int(number) < 1 << 31:
        return str(int(number)) if dtype == dtypes.int32 else f"({type_of(dtype)}){int(number)}"
    return from_bits(f"{int(number.view(f'u{dtype.itemsize}'))}UL", dtype)


def from_bits(word: str, dtype: DType) -> str:
    """The value in the low bits of a 64-bit word."""
    return f"as_{type_of(dtype)}((u{_INTEGERS[dtype.itemsize]}){word})"


def elementwise(value: Value, inputs: Sequence[str]) -> str:
    source, target = value.inputs[0].dtype, value.dtype
    if value.op is ops.BITCAST:
        return f"as_{type_of(target)}({inputs[0]})"
    if value.op is LIBRARY:
        return f"{inputs[0]} ? {value.attr}({', '.join(inputs[2:])}) : {inputs[1]}"
    if value.op is not ops.CAST:
        spelling = _SPELLINGS[dtypes.kind(source)][value.op]
        return spelling.format(*inputs, u="ulong" if source.itemsize == 8 else "uint")
    if target.kind == "b":
        return f"{inputs[0]} != 0"
    (x,) = inputs
    if source.kind != "f" or target.kind == "f":
        return x
    # Out of range, a plain cast is undefined. A negative number wraps around, as on a CPU.
    if target == dtypes.uint64:
        return f"{x} < 0 ? (ulong)convert_long_sat({x}) : convert_ulong_sat({x})"
    return f"convert_{'long' if target in (dtypes.int64, dtypes.uint32) else 'int'}_sat({x})"


def atomic(combine: Op, dtype: DType, address: str, value: str) -> str:
    """Floats have no atomic addition, so they retry until no other thread came between."""
    prefix, bits = "atom" if dtype.itemsize == 8 else "atomic", _INTEGERS[dtype.itemsize]
    if dtype.kind != "f":
        return f"{prefix}_{combine}({address}, {value});"
    total = f"as_{bits}(as_{type_of(dtype)}(old) + {value})"
    return (
        f"{{ volatile __global {bits}* at = (__global {bits}*)({address}); {bits} old; "
        f"do old = *at; while ({prefix}_cmpxchg(at, old, {total}) != old); }}"
    )
