"""Random numbers, as a hash of each element's position and the draw's key.

A hash is plain arithmetic, so a draw fuses with its neighbours, and a backward kernel that
recomputes it gets the same numbers.
"""

import math
from typing import Any

from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.primitive import primitive
from opwright.frontend.tensor import Tensor
from opwright.frontend.trace import active, wrap
from opwright.ir import build, dtypes
from opwright.ir.dtypes import DType, as_dtype
from opwright.ir.node import Node, Shape, cast
from opwright.ops.checks import as_shape, whole
from opwright.ops.create import finished
from opwright.ops.elementwise import cos, log1p, sqrt


def _mix64(x: Node) -> Node:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def _mix32(x: Node) -> Node:
    """The finaliser of MurmurHash3."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _bits32(shape: Shape) -> Node:
    key = _mix64(active().random_key())
    low, high = (build.broadcast(cast(half, dtypes.uint32), shape) for half in (key, key >> 32))
    position = build.reshape(build.iota(math.prod(shape)), shape)
    if position.size > 2**32:
        high ^= _mix32(cast(position >> 32, dtypes.uint32))
    return _mix32(_mix32(cast(position, dtypes.uint32) ^ low) + high)


def _bits64(shape: Shape) -> Node:
    return cast(_bits32(shape), dtypes.uint64) << 32 | cast(_bits32(shape), dtypes.uint64)


@primitive
def _uniform(shape: Shape, dtype: DType) -> Tensor:
    if dtype == dtypes.float32:
        return wrap(cast(cast(_bits32(shape) >> 8, dtypes.int32), dtype) * 2.0**-24)
    return wrap(cast(cast(_bits64(shape) >> 11, dtypes.int64), dtype) * 2.0**-53)


@primitive
def _normal(shape: Shape, dtype: DType) -> Any:
    """The Box-Muller transform."""
    return sqrt(-2 * log1p(-_uniform(shape, dtype))) * cos(2 * math.pi * _uniform(shape, dtype))


@primitive
def _integers(low: int, high: int, shape: Shape, dtype: DType) -> Tensor:
    bits = _bits64(shape)
    offsets = bits - bits / (high - low) * (high - low)
    return wrap(cast(cast(offsets, dtypes.int64) + low, dtype))


def _float_draw(op: str, shape: tuple[Any, ...], dtype: Any) -> tuple[Shape, DType]:
    dtype = as_dtype(dtype or dtypes.float32)
    if dtype.kind != "f":
        raise DTypeError(f"{op} draws floats, not {dtype}.")
    return as_shape(op, shape[0] if len(shape) == 1 else shape), dtype


def rand(
    *shape: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    """Uniform on [0, 1). The shape is a tuple, or separate lengths."""
    return finished(_uniform(*_float_draw("rand", shape, dtype)), device, requires_grad)


def randn(
    *shape: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    """Normal, with mean 0 and variance 1. The shape is a tuple, or separate lengths."""
    return finished(_normal(*_float_draw("randn", shape, dtype)), device, requires_grad)


def randint(
    low: int, high: int | None = None, size: Any = (), dtype: Any = None, device: str = "cpu"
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
    return finished(_integers(low, high, as_shape("randint", size), dtype), device, False)
