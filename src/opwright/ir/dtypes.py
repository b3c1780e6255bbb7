"""Element types. They are NumPy's dtypes, combined by PyTorch's promotion rules."""

from typing import Any, TypeAlias

import numpy as np

from opwright.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float

boolean: DType = np.dtype("bool")
uint8: DType = np.dtype("uint8")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

SUPPORTED = (boolean, uint8, uint32, uint64, int8, int16, int32, int64, float32, float64)
_CATEGORIES = {"b": 0, "u": 1, "i": 1, "f": 2}


def as_dtype(spec: Any) -> DType:
    """The supported dtype that `spec` names, in the machine's byte order."""
    try:
        dtype: DType = np.dtype(spec).newbyteorder("=")
    except TypeError:
        raise DTypeError(f"{spec!r} is not a dtype.") from None
    if dtype not in SUPPORTED:
        names = ", ".join(known.name for known in SUPPORTED)
        raise DTypeError(f"The dtype {dtype} is not supported. Convert to one of: {names}.")
    return SUPPORTED[SUPPORTED.index(dtype)]


def category(dtype: DType) -> int:
    """Booleans rank below integers, and integers below floats."""
    return _CATEGORIES[dtype.kind]


def promote(a: DType, b: DType) -> DType:
    """The higher category wins outright, so int64 with float32 is float32."""
    if category(a) != category(b):
        return max(a, b, key=category)
    common: DType = np.promote_types(a, b)
    if category(common) != category(a):
        raise DTypeError(f"No integer dtype holds both {a} and {b}. Cast one with .astype().")
    return common


def as_scalar(value: Scalar, dtype: DType) -> Scalar:
    """`value` as an element of `dtype` would hold it."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return float(dtype.type(value))
    if dtype.kind == "b":
        return bool(value)
    limits = np.iinfo(dtype)
    if not limits.min <= value <= limits.max:
        raise DTypeError(f"The number {value} does not fit in {dtype}.")
    return int(value)
