"""New tensors. Floats are float32 unless a dtype is given."""

import functools
import math
from collections.abc import Callable
from itertools import takewhile
from typing import Any, TypeVar, cast

import numpy as np

from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.frontend.tensor.probabilities import carried
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.outside.varying import as_length, is_varying
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import array_from_python, wrap
from opwright.frontend.transforms.derivatives import stop_gradient
from opwright.ir import build, dtypes
from opwright.ir.dtypes import DType, as_dtype, default_dtype
from opwright.ir.node import Shape, const
from opwright.ir.strides import check_size
from opwright.ops.checks import as_shape, at_least, checked_index, integers, whole
from opwright.ops.elementwise import floor, where
from opwright.ops.shape import broadcast_to, stacked
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current, recordable
from opwright.runtime.devices import made_on

_Function = TypeVar("_Function", bound=Callable[..., Any])


def made(device: str, requires_grad: bool, op: Any, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = made_on(device, lambda: op(*args, **kwargs))
    return result.requires_grad_() if requires_grad else result


@recordable
def tensor(
    data: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    """A copy of `data`. Python floats become float32, and arrays keep their dtype."""
    data = stacked(data)
    if current.trace and is_varying(data) and not isinstance(data, int):
        data = current.trace.adopt(data)
    if isinstance(data, Tensor) and current.trace:
        own = default_dtype(data.dtype) if data._weak else data.dtype
        return made(device, requires_grad, stop_gradient(data).astype, dtype or own)
    source = data
    if library := library_of(data):
        data = library.to_numpy(data)
    elif dtype is None:
        data = array_from_python(data)
    dtype = as_dtype(data.dtype if dtype is None else dtype)
    try:
        array = np.array(data, dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise DTypeError(f"This data does not form an array: {error}") from None
    result = wrap(build.array(array)) if current.trace else Tensor(array)
    copy: Tensor = carried(source, made(device, requires_grad, result.to, device))
    return copy


@primitive
def _filled(value: Array, shape: Shape, dtype: DType) -> Tensor:
    fill = value if isinstance(value, Tensor) else wrap(const(value, dtype))
    spread: Tensor = broadcast_to(fill.astype(dtype), shape).clone()
    return spread


@recordable
def full(
    shape: Any, fill_value: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    """A tensor of `shape` in which every element is `fill_value`."""
    lengths = as_shape("full", shape)
    if current.trace and is_varying(fill_value) and isinstance(fill_value, float):
        fill_value = current.trace.adopt(fill_value)
    if isinstance(fill_value, Tensor):
        dtype = dtype or (dtypes.float32 if fill_value._weak else fill_value.dtype)
        return made(device, requires_grad, _filled, fill_value, lengths, as_dtype(dtype))
    if not isinstance(fill_value, int) and np.ndim(fill_value):
        raise DTypeError("full needs a single number to fill with. See ow.broadcast_to.")
    dtype = array_from_python(fill_value).dtype if dtype is None else as_dtype(dtype)
    value = dtypes.as_scalar(fill_value, dtype)
    if current.trace or device != "cpu":
        return made(device, requires_grad, _filled, value, lengths, dtype)
    check_size(math.prod(lengths) * dtype.itemsize)
    return made(device, requires_grad, Tensor, np.full(lengths, value, dtype))


def with_one_shape(args: tuple[Any, ...]) -> tuple[Any, ...]:
    count = len(list(takewhile(lambda x: isinstance(x, int | np.integer), args)))
    return (args[:count], *args[count:]) if count > 1 else args


def _lengths_one_by_one(function: _Function) -> _Function:
    """Lets `zeros(2, 4)` mean `zeros((2, 4))`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*with_one_shape(args), **kwargs)

    return cast(_Function, call)


@recordable
@_lengths_one_by_one
def zeros(
    shape: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False
) -> Tensor:
    """A new tensor of zeros, which is float32 unless `dtype` says otherwise."""
    return full(as_shape("zeros", shape), 0.0, dtype, device, requires_grad)


@recordable
@_lengths_one_by_one
def ones(shape: Any, dtype: Any = None, device: str = "cpu", requires_grad: bool = False) -> Tensor:
    """A new tensor of ones, which is float32 unless `dtype` says otherwise."""
    return full(as_shape("ones", shape), 1.0, dtype, device, requires_grad)


@primitive
def zeros_like(x: Array, dtype: Any = None) -> Array:
    """Zeros with the shape, the library and by default the dtype of `x`."""
    return zeros(x.shape, dtype or x.dtype)


@primitive
def ones_like(x: Array, dtype: Any = None) -> Array:
    """Ones with the shape, the library and by default the dtype of `x`."""
    return ones(x.shape, dtype or x.dtype)


@primitive
def _steps(start: float, step: float, count: int, dtype: DType) -> Tensor:
    positions = wrap(build.iota(count))
    exact = isinstance(start, int) and isinstance(step, int)
    return (positions.astype(dtypes.int64 if exact else dtypes.float64) * step + start).astype(
        dtype
    )


@recordable
def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None, device: str = "cpu"
) -> Tensor:
    """Evenly spaced values from `start` up to `stop`, which is left out."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = (x.item() if hasattr(x, "item") else x for x in (start, stop, step))
    start, stop, step = (as_length(x) if isinstance(x, int) else x for x in (start, stop, step))
    assert stop is not None
    if step == 0:
        raise ArgumentError("arange needs a step other than 0.")
    if not all(isinstance(x, int) or math.isfinite(x) for x in (start, stop, step)):
        raise ArgumentError(f"arange needs finite numbers, not {start}, {stop} and {step}.")
    exact = all(isinstance(x, int) for x in (start, stop, step))
    dtype = as_dtype(dtype or (dtypes.int64 if exact else dtypes.float32))
    count = max(0, -((start - stop) // step) if exact else math.ceil((stop - start) / step))
    return made(device, False, _steps, start, step, count, dtype)


@recordable
def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    device: str = "cpu",
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`."""
    count = at_least("linspace", "num", num, 0)
    start, stop = (x if isinstance(x, Tensor) else float(x) for x in (start, stop))
    return made(
        device, False, _spaced, start, stop, count, endpoint, as_dtype(dtype or dtypes.float32)
    )


@primitive
def _spaced(start: Array, stop: Array, count: int, endpoint: bool, dtype: DType) -> Array:
    positions, last = arange(count, dtype=dtypes.float64), max(count - endpoint, 1)
    values = where(positions == last, stop, positions * ((stop - start) / last) + start)
    return (values if dtypes.is_inexact(dtype) else floor(values)).astype(dtype)


@recordable
def eye(N: int, M: int | None = None, k: int = 0, dtype: Any = None, device: str = "cpu") -> Tensor:  # noqa: N803
    """An `N` by `M` matrix of zeros, with ones on its `k`-th diagonal."""
    shape = as_shape("eye", (N, N if M is None else M))
    return made(device, False, _eye, shape, whole("eye", "k", k), as_dtype(dtype or dtypes.float32))


@primitive
def _eye(shape: Shape, k: int, dtype: DType) -> Array:
    return (arange(shape[0])[:, None] + k == arange(shape[1])).astype(dtype)


def _diagonals(op: str, x: Tensor) -> tuple[Tensor, Tensor]:
    if x.ndim < 2:
        raise ShapeError(f"{op} needs at least two axes, but got shape {x.shape}.")
    return arange(x.shape[-2])[:, None], arange(x.shape[-1])


@primitive
def tril(x: Array, k: int = 0) -> Array:
    """`x` with zeros above its `k`-th diagonal."""
    rows, columns = _diagonals("tril", x)
    return where(columns <= rows + whole("tril", "k", k), x, False)


@primitive
def triu(x: Array, k: int = 0) -> Array:
    """`x` with zeros below its `k`-th diagonal."""
    rows, columns = _diagonals("triu", x)
    return where(columns >= rows + whole("triu", "k", k), x, False)


@primitive
def one_hot(indices: Array, num_classes: int) -> Array:
    """A new last axis of int64, with a 1 at each index."""
    classes = whole("one_hot", "num_classes", num_classes)
    if classes < 0:
        raise ArgumentError(f"one_hot needs the number of classes, not {classes}.")
    index = checked_index(
        "The class", integers("one_hot", "indices", indices), classes, from_end=False
    )
    return (wrap(index)[..., None] == arange(classes)).astype(dtypes.int64)
