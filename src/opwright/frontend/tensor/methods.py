"""The operators and methods that tensors and lazy tensors share."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from opwright.errors import DTypeError, ShapeError
from opwright.frontend.tensor.probabilities import kind_of
from opwright.frontend.tensor.trees import Composite
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape

_Own = TypeVar("_Own")

METHODS: dict[str, Callable[..., Any]] = {}
"""What a tensor's methods do. The layers that define those functions fill this in."""


class Method(Protocol):
    """To a type checker, it gives a tensor of the kind that it is called on."""

    def __get__(self, instance: _Own, owner: Any = None, /) -> Callable[..., _Own]: ...
    def __call__(self, instance: _Own, /, *args: Any, **kwargs: Any) -> _Own: ...


def method(name: str) -> Method:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return METHODS[name](self, *args, **kwargs)

    call.__name__ = name
    return cast(Method, call)


def _operators(name: str) -> tuple[Method, Method]:
    """The plain and the reflected form. A sparse tensor on the right answers for itself."""

    def plain(self: Any, other: Any) -> Any:
        return NotImplemented if isinstance(other, Composite) else METHODS[name](self, other)

    def reflected(self: Any, other: Any) -> Any:
        return METHODS[name](other, self)

    return cast(Method, plain), cast(Method, reflected)


def _unpacked(values: tuple[Any, ...]) -> Any:
    """Both `reshape(2, 3)` and `reshape((2, 3))`."""
    return values[0] if len(values) == 1 else values


class Methods:
    shape: Shape
    dtype: DType
    device = "cpu"
    _mark: Any = None
    """Set on the probabilities that a layer gives. See `probabilities.py`."""

    __array_priority__ = 1000

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    # Reading

    def numpy(self) -> NDArray[Any]:
        raise NotImplementedError

    def item(self) -> Any:
        """Its only element, as a Python number."""
        array = self.numpy()
        if array.size != 1:
            raise ShapeError(f"A tensor of shape {self.shape} is not a single number.")
        return array.item()

    def tolist(self) -> Any:
        """Its elements, as nested lists."""
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A tensor with no axes has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[n] for n in range(len(self)))

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    # Computing

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __mod__, __rmod__ = _operators("remainder")
    __pow__, __rpow__ = _operators("power")
    __matmul__, __rmatmul__ = _operators("matmul")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__ = _operators("left_shift")
    __rshift__, __rrshift__ = _operators("right_shift")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")
    __eq__ = method("equal")  # type: ignore[assignment]
    __ne__ = method("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__ = method("negative")
    __abs__ = method("abs")
    __invert__ = method("invert")
    __getitem__ = method("getitem")

    def __pos__(self) -> Self:
        return self

    real = property(method("real"))
    imag = property(method("imag"))
    astype = method("astype")
    to = method("to")
    clone = method("clone")
    conj = method("conj")
    sum = method("sum")
    mean = method("mean")
    max = method("max")
    min = method("min")
    prod = method("prod")
    var = method("var")
    std = method("std")
    norm = method("norm")
    any = method("any")
    all = method("all")
    argmax = method("argmax")
    argmin = method("argmin")
    logsumexp = method("logsumexp")
    cumsum = method("cumsum")
    cumprod = method("cumprod")
    swapaxes = method("swapaxes")
    squeeze = method("squeeze")
    expand_dims = method("expand_dims")
    broadcast_to = method("broadcast_to")
    flip = method("flip")
    flatten = method("flatten")
    _probabilities = method("probabilities")
    _kind_of_mark = kind_of

    @property
    def T(self) -> Self:  # noqa: N802
        """A view with the axes reversed."""
        return self.transpose()

    def reshape(self, *shape: Any) -> Self:
        """`opwright.reshape`, with the lengths in a tuple or one by one."""
        return method("reshape")(self, _unpacked(shape))

    def permute(self, *axes: Any) -> Self:
        """`opwright.permute`, with the axes in a tuple or one by one."""
        return method("permute")(self, _unpacked(axes))

    def transpose(self, *axes: Any) -> Self:
        """As NumPy's: it takes all the axes in their new order, or else reverses them."""
        return method("transpose")(self, _unpacked(axes) if axes else None)
