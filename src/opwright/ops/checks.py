"""Checks of users' arguments that the families share. Each error names the op."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opwright.errors import ArgumentError, BoundsError, DTypeError, ShapeError, TraceError
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.outside.varying import as_length
from opwright.frontend.tracing.trace import active, as_stored, node_of, source_line, wrap
from opwright.ir import build, dtypes, ops
from opwright.ir.build import broadcast_together
from opwright.ir.dtypes import DType, default_dtype
from opwright.ir.node import Node, Shape, cast, const, rounded
from opwright.ir.sizes import is_symbolic
from opwright.runtime.array_libraries import library_of

Axes: TypeAlias = int | Sequence[int] | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


def method(function: _Function) -> _Function:
    """Makes `function` what the `Tensor` method or operator of its name calls."""
    METHODS[function.__name__] = function
    return function


def is_number(value: Any) -> bool:
    """Whether it is a number of Python's or NumPy's, whose value a check can read."""
    return isinstance(value, int | float | np.integer | np.floating)


def dtype_of(array: Array) -> DType:
    """Of any library's array, also outside a trace."""
    library = None if isinstance(array, Tensor) else library_of(array)
    dtype: DType = library.describe(array)[1] if library else array.dtype
    return dtype


def whole(op: str, what: str, value: Any) -> int:
    if is_symbolic(value := as_length(value)):
        return value  # type: ignore[no-any-return]
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"{op} needs a whole number as {what}, not {value!r}.") from None
    except TraceError:
        got = "a float" if value._weak else "an array, whose value is not known while tracing"
        raise DTypeError(f"{op} needs a Python int as {what}, not {got}.") from None


def wholes(op: str, what: str, values: Any) -> tuple[int, ...]:
    many = values if isinstance(values, Iterable) else [values]
    return tuple(whole(op, what, value) for value in many)


def as_shape(op: str, shape: Any) -> Shape:
    lengths = wholes(op, "a length", shape)
    if any(length < 0 for length in lengths):
        raise ShapeError(f"{op} cannot make the shape {lengths}: a length is negative.")
    return lengths


def one_axis(op: str, axis: int, shape: Shape, extra: int = 0) -> int:
    """`axis` counted from the front, in `shape` with `extra` new axes."""
    axis, count = whole(op, "an axis", axis), len(shape) + extra
    if not -count <= axis < count:
        raise ShapeError(f"{op} got axis {axis}, which an array of shape {shape} does not have.")
    return axis % count


def along_axis(op: str, x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """With no axis, that of the flattened array."""
    return (x.reshape(-1), 0) if axis is None else (x, one_axis(op, axis, x.shape))


def many_axes(op: str, axes: Axes, shape: Shape, extra: int = 0) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(len(shape)))
    found = tuple(one_axis(op, axis, shape, extra) for axis in wholes(op, "an axis", axes))
    if len(set(found)) < len(found):
        raise ShapeError(f"{op} got the same axis twice in {axes}.")
    return found


def one_of(op: str, name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ArgumentError(f"{op} takes one of {listed} as {name}, not {value!r}.")


def common_shape(op: str, shapes: Sequence[Shape]) -> Shape:
    if (shape := broadcast_together(shapes)) is None:
        listed = " and ".join(map(str, shapes))
        raise ShapeError(f"{op} cannot broadcast the shapes {listed} together.")
    return shape


def promoted(
    values: Sequence[Array], *, to_float: bool = False, exact: bool = False
) -> tuple[list[Node], bool]:
    """The values in their common dtype, and whether that is still just a Python float's.

    As in PyTorch, arrays with axes outrank those without, which outrank Python numbers. A lower
    rank matters only if it is of a higher category, as when a float meets integers. With
    `exact`, a number is rounded as a 16-bit array would hold it, so that the two can be equal.
    """
    trace = active()
    items = [
        as_length(x)
        if isinstance(x, int)
        else trace.adopt(int(x) if isinstance(x, np.integer) else x)
        for x in values
    ]
    ranks: list[DType | None] = [None, None, None]
    for item in items:
        if isinstance(item, int):
            rank, own = 2, dtypes.boolean if isinstance(item, bool) else dtypes.int64
        else:
            rank, own = 2 if item._weak else 0 if item.shape else 1, item.dtype
        earlier = ranks[rank]
        ranks[rank] = own if earlier is None else dtypes.promote(earlier, own)
    only_numbers = ranks[0] is None and ranks[1] is None
    dtype = max((found for found in ranks if found is not None), key=dtypes.category)
    # Only an array of floats decides the precision. Python's numbers have none of their own.
    precision = next((x for x in ranks[:2] if x is not None and dtypes.is_inexact(x)), None)
    if to_float or dtypes.is_inexact(dtype):
        default = dtypes.float64 if only_numbers else dtypes.float32
        precision = default if precision is None else precision
        dtype = dtypes.complex_of(precision) if dtype.kind == "c" else precision
    nodes = [const(x, dtype) if isinstance(x, int) else _cast(trace.read(x), dtype) for x in items]
    if exact and dtype in dtypes.HALF_FLOATS:
        pairs = zip(items, nodes, strict=True)
        nodes = [
            rounded(node, dtype) if isinstance(x, int) or x._weak else node for x, node in pairs
        ]
    return nodes, only_numbers and dtypes.is_inexact(dtype)


def _cast(node: Node, dtype: DType) -> Node:
    is_constant = node.op is ops.CONST and dtypes.is_inexact(dtype)
    return const(node.attr, dtype, node.shape) if is_constant else cast(node, dtype)


def tested(x: Array) -> Array:
    """An operand of an op whose result jumps. It must not see more digits than a tensor holds."""
    return (
        wrap(as_stored(node_of(x)))
        if isinstance(x, Tensor) and x.dtype in dtypes.HALF_FLOATS
        else x
    )


def operand(x: Array) -> Array:
    """A list of Python floats meets no other array here, and so is float32."""
    x = active().adopt(x)
    return x.astype(default_dtype(x.dtype)) if x._weak and x.shape else x


def unrounded(x: Tensor, dtype: DType) -> Tensor:
    """Unlike `astype`, this rounds to a 16-bit float only if the value is stored."""
    if active().recorder:  # A blueprint has no cast but `astype`.
        return x.astype(dtype)
    return wrap(cast(node_of(x), dtype))


def inexact(x: Array) -> Array:
    """`x`, converted first if it holds integers, whose arithmetic would wrap around."""
    x = operand(x)
    return x if dtypes.is_inexact(x.dtype) else x.astype(dtypes.float32)


def floats(op: str, x: Array) -> Array:
    return inexact(real_numbers(op, x))


def real_numbers(op: str, x: Array) -> Array:
    x = operand(x)
    if x.dtype.kind == "c":
        raise DTypeError(f"{op} does not take {x.dtype} arrays. Use their .real, .imag or abs().")
    return x


def at_least(op: str, what: str, value: Any, least: int) -> int:
    if (number := whole(op, what, value)) < least:
        raise ArgumentError(f"{op} needs {what} to be {least} or more, not {number}.")
    return number


def integers(op: str, what: str, values: Array) -> Node:
    node = node_of(values)
    if node.dtype.kind not in "iu" and node.size:
        raise DTypeError(f"{op} needs integers as {what}, not {node.dtype}.")
    return cast(node, dtypes.int64)


def checked_index(what: str, index: Node, size: int, *, from_end: bool) -> Node:
    """`index`, checked when the program runs. With `from_end`, -1 is the last position."""
    if size == 0 and index.size:
        raise BoundsError(f"{what} cannot point into an axis of length 0.")
    source = build.without_views(index)
    if source.op is ops.CHECK_INDEX and source.attr.size <= size:
        return index
    return checked(index, build.Bounds(-size if from_end else 0, size, what, source_line()))


def checked(values: Node, bounds: build.Bounds) -> Node:
    """The check is an effect, so that it runs even if nothing reads its result."""
    check = build.check_index(values, bounds)
    if values.size:
        active().effects.append(node_of(wrap(check)))
    return check
