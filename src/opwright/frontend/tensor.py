"""`Tensor`: an array in memory or, while tracing, a node of the graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from opwright.errors import DTypeError, GradientError, ShapeError, TraceError
from opwright.frontend.context import current
from opwright.frontend.hosts import strides_of
from opwright.ir import ops
from opwright.ir.dtypes import SUPPORTED, DType
from opwright.ir.node import Node, Shape
from opwright.ir.strides import Strides

if TYPE_CHECKING:
    from opwright.frontend.tape import Edge
    from opwright.frontend.trace import Trace

Array: TypeAlias = Any
"""A `Tensor`, or an array of a library that has a bridge."""

_DTYPES = frozenset(SUPPORTED)

METHODS: dict[str, Callable[..., Any]] = {}
"""What a tensor's methods do. The layers that define those functions fill this in."""


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = METHODS[name](self, *args, **kwargs)
        return result

    method.__name__, method.__doc__ = name, f"See `opwright.{name}`."
    return method


def _operators(name: str) -> tuple[Callable[[Tensor, Any], Tensor], ...]:
    """The plain, the reflected and the in-place form."""

    plain = _method(name)

    def reflected(self: Tensor, other: Any) -> Tensor:
        result: Tensor = METHODS[name](other, self)
        return result

    def in_place(self: Tensor, other: Any) -> Tensor:
        if self._weak:
            return plain(self, other)  # It stands for a Python float, which never changes.
        METHODS["update"](self, METHODS[name], other)
        return self

    return plain, reflected, in_place


class Version:
    """Counts the writes to one block of memory. All its views share the one counter."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class Tensor:
    """An n-dimensional array that can record its gradient. Make one with `opwright.tensor`."""

    shape: Shape
    dtype: DType
    device = "cpu"

    # A tensor in memory.
    _array: NDArray[Any] | None = None
    _address: int
    _strides: Strides
    _version: Version
    _edge: Edge | None = None

    # A tensor in a trace.
    _trace: Trace | None = None
    _node: Node
    _node_of_base: Node | None = None
    _weak = False
    """It stands for a Python float, and takes the dtype of the tensor it meets."""

    # A view is its base, seen through these ops. Its value and gradient always come from there.
    _base: Tensor | None = None
    _steps: tuple[Node, ...] = ()

    _is_leaf_with_grad = False
    _grad: Tensor | None = None

    __array_priority__ = 1000

    def __init__(self, array: NDArray[Any]) -> None:
        if type(array) is not np.ndarray or array.dtype not in _DTYPES or not array.flags.aligned:
            raise DTypeError("Make a tensor with ow.tensor(data), which converts the data.")
        self.shape, self.dtype = array.shape, array.dtype
        self._array, self._address, self._strides = array, array.ctypes.data, strides_of(array)
        self._version = Version()

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy has memory of its own, so it must not inherit the address."""
        return self.numpy().copy(), self.requires_grad, self._grad

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        array, self._is_leaf_with_grad, self._grad = state
        Tensor.__init__(self, array)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def _span(self) -> tuple[int, int]:
        """The range of addresses in which its elements lie."""
        return byte_bounds(memory_of(self)) if self.size else (0, 0)

    @property
    def T(self) -> Tensor:  # noqa: N802
        return self.transpose()

    # Gradients

    @property
    def requires_grad(self) -> bool:
        if self._base is not None:
            return self._base.requires_grad and not self._is_detached
        if current.trace:
            return current.trace.requires_grad(self)
        return self._is_leaf_with_grad or self._edge is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.requires_grad:
            return
        if wanted and self.dtype.kind != "f":
            raise DTypeError(
                f"Only a float tensor can require a gradient, not one of {self.dtype}."
            )
        if current.trace:
            current.trace.set_requires_grad(self, wanted)
        elif not wanted and not self._is_leaf_with_grad:
            raise GradientError("This tensor was computed from others. Use .detach() instead.")
        else:
            self._base, self._steps, self._is_leaf_with_grad = None, (), wanted

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    @property
    def _is_detached(self) -> bool:
        return any(step.op is ops.STOP_GRADIENT for step in self._steps)

    @property
    def grad(self) -> Tensor | None:
        return current.trace.read_grad(self) if current.trace else self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and not isinstance(value, Tensor):
            raise DTypeError(f"A gradient must be a Tensor or None, not {type(value).__name__}.")
        if value is not None and (value.shape, value.dtype) != (self.shape, self.dtype):
            raise ShapeError(
                f"A gradient of {value.dtype} {value.shape} does not fit a tensor of "
                f"{self.dtype} {self.shape}."
            )
        if current.trace:
            current.trace.write_grad(self, value)
        else:
            self._grad = value

    def backward(
        self, gradient: Array = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> None:
        """Adds this tensor's gradient to the `.grad` of every leaf that it was computed from."""
        METHODS["backward"](self, gradient, retain_graph, create_graph)

    detach = _method("detach")

    # Reading

    def numpy(self) -> NDArray[Any]:
        """The same memory, as a NumPy array."""
        if self._array is None and self._trace is not current.trace:
            raise escaped_error()
        if self._array is None or (current.trace and current.trace.has_state):
            raise TraceError(
                "A tensor has no value while it is being traced, so Python cannot read it or "
                "branch on it. Use ow.where(condition, a, b) to choose between results."
            )
        return self._array.view()

    def item(self) -> Any:
        array = self.numpy()
        if array.size != 1:
            raise ShapeError(f"A tensor of shape {self.shape} is not a single number.")
        return array.item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        array = self.numpy()
        # PyTorch aborts the process on a negative stride.
        return (array.copy() if min(array.strides, default=0) < 0 else array).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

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

    def __iter__(self) -> Iterator[Tensor]:
        return (self[n] for n in range(len(self)))

    def __str__(self) -> str:
        return repr(self) if self._array is None else str(self._array)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        if self._array is None:
            return f"tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(self._array, separator=", ", prefix="tensor(")
        return f"tensor({values}, dtype={self.dtype}{', requires_grad=True' * self.requires_grad})"

    # Writing

    def copy_(self, source: Array) -> Tensor:
        """Overwrites this tensor with `source`, broadcast and cast to fit."""
        METHODS["assign"](self, source)
        return self

    def _refuse_data(self, value: Array) -> None:
        raise DTypeError("A tensor has no .data to replace. Use .copy_() under ow.no_grad().")

    data = property(fset=_refuse_data)

    def __setitem__(self, index: Any, value: Array) -> None:
        METHODS["setitem"](self, index, value)

    # Computing

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("power")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lt__, __gt__, _ = _operators("less")
    __le__, __ge__, _ = _operators("less_equal")
    del _
    __eq__ = _method("equal")  # type: ignore[assignment]
    __ne__ = _method("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__ = _method("negative")
    __abs__ = _method("abs")
    __invert__ = _method("invert")
    __getitem__ = _method("getitem")

    def __pos__(self) -> Tensor:
        return self

    astype = _method("astype")
    to = _method("to")
    clone = _method("clone")
    sum = _method("sum")
    mean = _method("mean")
    max = _method("max")
    min = _method("min")
    var = _method("var")
    std = _method("std")
    any = _method("any")
    all = _method("all")
    argmax = _method("argmax")
    argmin = _method("argmin")
    logsumexp = _method("logsumexp")
    swapaxes = _method("swapaxes")
    squeeze = _method("squeeze")
    expand_dims = _method("expand_dims")
    broadcast_to = _method("broadcast_to")
    flip = _method("flip")

    def reshape(self, *shape: Any) -> Tensor:
        return _method("reshape")(self, _unpacked(shape))

    def permute(self, *axes: Any) -> Tensor:
        return _method("permute")(self, _unpacked(axes))

    def transpose(self, *axes: Any) -> Tensor:
        return _method("transpose")(self, _unpacked(axes) if axes else None)


def _unpacked(values: tuple[Any, ...]) -> Any:
    """Both `reshape(2, 3)` and `reshape((2, 3))`."""
    return values[0] if len(values) == 1 else values


def traced(trace: Trace, node: Node, *, weak: bool = False) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    tensor.shape, tensor.dtype = node.shape, node.dtype
    tensor._trace, tensor._node, tensor._weak = trace, node, weak
    return tensor


def memory_of(tensor: Tensor) -> NDArray[Any]:
    if tensor._array is None:
        raise escaped_error()
    return tensor._array


def escaped_error() -> TraceError:
    return TraceError(
        "This tensor was made while a function was being traced, and has no value outside it. "
        "Return it from that function, or write it into an existing tensor with .copy_()."
    )
