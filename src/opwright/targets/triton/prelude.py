"""The few names in a kernel's text that each backend must define in its own way.

`mul0` and `fma0` are calls because Triton's compile time grows with the square of a kernel's ops:
spelled out, the guards of a Clifford product's gradient took a minute.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from opwright.ir import dtypes

_COMMON = """
def to_bfloat16(x):
    return x.to(tl.bfloat16)

def from_bfloat16(x):
    return x.to(tl.float32)

def bfloat16_operand(x):
    return x

def greater_or_nan(a, b):
    if a.dtype == tl.float32:
        y = tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)
    else:
        y = tl.where((a > b) | (a != a), a, b)
    return y

def greatest(x, axis: tl.constexpr):
    return tl.reduce(x, axis, greater_or_nan, keep_dims=True)

def least(x, axis: tl.constexpr):
    return greatest(x * -1.0, axis) * -1.0
"""
ROUND_TO_TF32 = """
def float32_operand(x):
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
"""
"""A tensor core would cut the last digits off, which makes every product a little smaller."""
_PLAIN = """
def mul0(a, b):
    return tl.where((a == 0) | (b == 0), 0, a * b)

def fma0(a, b, c):
    return tl.where((a == 0) | (b == 0), c, tl.fma(a, b, c))
"""
_IN_PTX = """
def {name}({operands}):
    if a.dtype == tl.float32:
        y = tl.inline_asm_elementwise({single}, [{operands}], tl.float32, True, 1)
    else:
        y = tl.inline_asm_elementwise({double}, [{operands}], tl.float64, True, 1)
    return y
"""


def _in_ptx(name: str, operands: str, usual: str, absorbed: str) -> str:
    def code(kind: str, register: str) -> str:
        steps = (
            f".reg .pred zero; .reg .{kind} usual; setp.eq.{kind} zero, $1, 0.0; "
            f"setp.eq.or.{kind} zero, $2, 0.0, zero; {usual.format(kind)}; "
            f"selp.{kind} $0, {absorbed}, usual, zero;"
        )
        return f'"{{ {steps} }}", "={",".join([register] * (2 + operands.count(",")))}"'

    return _IN_PTX.format(
        name=name, operands=operands, single=code("f32", "f"), double=code("f64", "d")
    )


FOR_COMPILER = {
    "cuda": _COMMON
    + ROUND_TO_TF32
    + _in_ptx("mul0", "a, b", "mul.rn.{} usual, $1, $2", "0.0")
    + _in_ptx("fma0", "a, b, c", "fma.rn.{} usual, $1, $2, $3", "$3"),
    "hip": _COMMON + ROUND_TO_TF32 + _PLAIN,
}


def _like(model: Any, values: Any) -> Any:
    return tl.tensor(TensorHandle(values, model.dtype), model.type)


def _in_numpy(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*given: Any) -> Any:
        return _like(
            tl.broadcast(given[0], given[-1])[0], function(*(x.handle.data for x in given))
        )

    return call


def _guarded(usual: Any, a: Any, b: Any, absorbed: Any) -> Any:
    is_zero = (a.handle.data == 0) | (b.handle.data == 0)
    return _like(usual, np.where(is_zero, absorbed, usual.handle.data))


def _converted(x: Any, source: Any, target: Any, kind: Any) -> Any:
    values = x.handle.data.view(source).astype(target)
    form = tl.block_type(kind, x.type.shape) if x.type.is_block() else kind
    return tl.tensor(TensorHandle(values.view(np.uint16 if kind.is_bf16() else target), kind), form)


def _widened(x: Any) -> Any:
    return _converted(x, dtypes.bfloat16, np.float32, tl.float32)


def _extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(x: Any, axis: int) -> Any:
        values = function(x.handle.data, axis, keepdims=True)
        return tl.tensor(TensorHandle(values, x.dtype), tl.block_type(x.dtype, [*values.shape]))

    return reduce


# The interpreter has no `libdevice`, and neither rounds to bfloat16 nor multiplies it.
FOR_INTERPRETER = {
    "libdevice": SimpleNamespace(
        **{x: _in_numpy(getattr(np, x)) for x in ("sin", "cos", "pow", "fmod")}
    ),
    "to_bfloat16": lambda x: _converted(x, np.float32, dtypes.bfloat16, tl.bfloat16),
    "from_bfloat16": _widened,
    "bfloat16_operand": _widened,
    "greatest": _extreme(np.max),
    "least": _extreme(np.min),
    "mul0": lambda a, b: _guarded(a * b, a, b, 0),
    "fma0": lambda a, b, c: _guarded(tl.fma(a, b, c), a, b, c.handle.data),
}
