"""Element types. They are NumPy's dtypes, combined by PyTorch's promotion rules."""

import functools
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from opwright.errors import DTypeError
from opwright.ir.sizes import is_symbolic

DType: TypeAlias = np.dtype[Any]
Scalar: TypeAlias = bool | int | float | complex

boolean: DType = np.dtype("bool")
uint8: DType = np.dtype("uint8")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
float16: DType = np.dtype("float16")
bfloat16: DType  # Made on first use: see `_bfloat16`.
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")


@functools.cache
def _bfloat16() -> DType:
    """Importing ml_dtypes 0.7 beside NumPy 2.4 takes 0.7 s, so only users of bfloat16 do it."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


if not TYPE_CHECKING:  # A type checker would accept every misspelt name.

    def __getattr__(name: str) -> DType:
        if name != "bfloat16":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, _bfloat16())


class _WithBfloat16(Collection[DType]):
    """Some of NumPy's dtypes, and bfloat16. Iteration imports ml_dtypes, and `in` does not."""

    def __init__(self, *builtin: DType) -> None:
        self.builtin = dict.fromkeys(builtin).keys()

    def __contains__(self, dtype: object) -> bool:
        return dtype in self.builtin or (
            isinstance(dtype, np.dtype) and dtype.type.__name__ == "bfloat16" and dtype.isnative
        )

    def __iter__(self) -> Iterator[DType]:
        yield from self.builtin
        yield _bfloat16()

    def __len__(self) -> int:
        return len(self.builtin) + 1


SUPPORTED = _WithBfloat16(
    *(float32, float64, int64, boolean, uint8, uint32, uint64, int8, int16, int32),
    *(float16, complex64, complex128),
)
HALF_FLOATS = _WithBfloat16(float16)
"""These are only stored. Their arithmetic is done in float32."""
_CATEGORIES = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def as_dtype(spec: Any) -> DType:
    """The supported dtype that `spec` names, in the machine's byte order."""
    if isinstance(spec, str) and spec == "bfloat16":
        return _bfloat16()  # NumPy knows this name only once ml_dtypes is imported.
    try:
        dtype: DType = np.dtype(spec).newbyteorder("=")
    except TypeError:
        raise DTypeError(f"{spec!r} is not a dtype.") from None
    if dtype not in SUPPORTED:
        names = ", ".join(sorted(known.name for known in SUPPORTED))
        raise DTypeError(f"The dtype {dtype} is not supported. Convert to one of: {names}.")
    return next(known for known in SUPPORTED if known == dtype)


def kind(dtype: DType) -> str:
    """NumPy's letter for the family, except that NumPy does not know bfloat16 for a float."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_inexact(dtype: DType) -> bool:
    """Floats and complex numbers: the dtypes that carry gradients."""
    return dtype.kind in "fVc"


def category(dtype: DType) -> int:
    """Booleans rank below integers, integers below floats, and floats below complex numbers."""
    return _CATEGORIES[kind(dtype)]


def widened(dtype: DType) -> DType:
    """The dtype in which arithmetic on `dtype` is done."""
    return float32 if dtype in HALF_FLOATS else dtype


def complex_of(dtype: DType) -> DType:
    return complex128 if dtype in (float64, complex128) else complex64


def real_of(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def promote(a: DType, b: DType) -> DType:
    """The higher category wins outright, so int64 with float32 is float32."""
    if a == b:
        return a
    if is_inexact(a) and is_inexact(b):
        return np.promote_types(widened(a), widened(b))
    if category(a) != category(b):
        return max(a, b, key=category)
    common: DType = np.promote_types(a, b)
    if category(common) != category(a):
        raise DTypeError(f"No integer dtype holds both {a} and {b}. Cast one with .astype().")
    return common


def as_scalar(value: Any, dtype: DType) -> Any:
    """`value` as arithmetic on `dtype` would see it."""
    if is_symbolic(value) and dtype.kind != "b":
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            return as_scalar(int(value), dtype)
        return value
    if isinstance(value, complex) and dtype.kind not in "cb":
        raise DTypeError(f"The number {value} does not fit in {dtype}.")
    if is_inexact(dtype):
        # Entering NumPy's error state takes longer than all the rest.
        is_small = type(value) in (int, float) and abs(value) < 1e38
        with nullcontext() if is_small else np.errstate(over="ignore"):
            return widened(dtype).type(value).item()
    if dtype.kind == "b":
        return bool(value)
    limits = np.iinfo(dtype)
    if not limits.min <= value <= limits.max:
        raise DTypeError(f"The number {value} does not fit in {dtype}.")
    return int(value)


def default_dtype(dtype: DType) -> DType:
    """What Python's floats and complex numbers become when no array decides it."""
    return complex64 if dtype.kind == "c" else float32
