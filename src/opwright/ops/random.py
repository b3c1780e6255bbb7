"""Random numbers, as a hash of each element's position and the draw's key.

A hash is plain arithmetic, so a draw fuses with its neighbours, and a backward kernel that
recomputes it gets the same numbers.
"""

import math
from typing import Any

from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import active, wrap
from opwright.ir import build, dtypes
from opwright.ir.dtypes import DType, as_dtype
from opwright.ir.node import Node, Shape, cast
from opwright.ops.checks import as_shape, whole
from opwright.ops.create import made
from opwright.ops.elementwise import cos, log1p, sqrt
from opwright.runtime.context import recordable
from opwright.runtime.generator import scrambled

_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def _mix32(x: Node) -> Node:
    """The finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _bits32(shape: Shape) -> Node:
    key = scrambled(active().random_key())
    low, high = (build.broadcast(cast(half, dtypes.uint32), shape) for half in (key, key >> 32))
    position = build.reshape(build.iota(math.prod(shape)), shape)
    if position.size > 2**32:
        high ^= _mix32(cast(position >> 32, dtypes.uint32))
    return _mix32(_mix32(cast(position, dtypes.uint32) ^ low) + high)


def _bits64(shape: Shape) -> Node:
    return cast(_bits32(shape), dtypes.uint64) << 32 | cast(_bits32(shape), dtypes.uint64)


@primitive
def _uniform(shape: Shape, dtype: DType) -> Tensor:
    """As many random bits as the dtype has digits, so that no draw rounds up to 1."""
    digits = _DIGITS[dtype.name]
    if dtype == dtypes.float64:
        return wrap(cast(cast(_bits64(shape) >> 64 - digits, dtypes.int64), dtype) * 2.0**-digits)
    return wrap(cast(cast(_bits32(shape) >> 32 - digits, dtypes.int32), dtype) * 2.0**-digits)


@primitive
def _normal(shape: Shape, dtype: DType) -> Any:
    """The Box-Muller transform."""
    u, v = (_uniform(shape, dtypes.widened(dtype)) for _ in range(2))
    return (sqrt(-2 * log1p(-u)) * cos(2 * math.pi * v)).astype(dtype)


@primitive
def _integers(low: int, high: int, shape: Shape, dtype: DType) -> Tensor:
    bits = _bits64(shape)
    offsets = bits - bits / (high - low) * (high - low)
    return wrap(cast(cast(offsets, dtypes.int64) + low, dtype))


def _float_draw(op: str, shape: tuple[Any, ...], dtype: Any) -> tuple[Shape, DType]:
    dtype = as_dtype(dtype or dtypes.float32)
    if dtypes.kind(dtype) != "f":
        raise DTypeError(f"{op} draws floats, not {dtype}.")
    return as_shape(op, shape[0] if len(shape) == 1 else shape), dtype


@recordable
def rand(
    *shape: Any,
    dtype: Any = None,
    device: str = "cpu",
    requires_grad: bool = False,
    key: Any = None,
) -> Tensor:
    """Uniform on [0, 1). The shape is a tuple, or separate lengths."""
    return made(device, requires_grad, _uniform, *_float_draw("rand", shape, dtype), key=key)


@recordable
def randn(
    *shape: Any,
    dtype: Any = None,
    device: str = "cpu",
    requires_grad: bool = False,
    key: Any = None,
) -> Tensor:
    """Normal, with mean 0 and variance 1. The shape is a tuple, or separate lengths."""
    return made(device, requires_grad, _normal, *_float_draw("randn", shape, dtype), key=key)


@recordable
def randint(
    low: int,
    high: int | None = None,
    size: Any = (),
    dtype: Any = None,
    device: str = "cpu",
    *,
    key: Any = None,
) -> Tensor:
    """Integers from `low` up to `high`, which is left out; or from 0 up to `low`."""
    low, high = (
        whole("randint", "a bound", x) for x in ((0, low) if high is None else (low, high))
    )
    if low >= high:
        raise ArgumentError(f"randint needs low below high, but got {low} and {high}.")
    dtype = as_dtype(dtype or dtypes.int64)
    for bound in (low, high - 1):
        dtypes.as_scalar(bound, dtype)
    return made(device, False, _integers, low, high, as_shape("randint", size), dtype, key=key)
