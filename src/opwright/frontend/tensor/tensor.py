"""`Tensor`: an array in memory or, while tracing, a node of the graph."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Annotated, Any, TypeAlias, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from opwright.errors import DeviceError, DTypeError, GradientError, Origin, ShapeError, TraceError
from opwright.frontend.tensor.methods import METHODS, Methods, method
from opwright.frontend.tensor.probabilities import kind_of, marked_as
from opwright.frontend.tensor.trees import Composite, map_leaves
from opwright.ir.assumptions import active
from opwright.ir.dtypes import SUPPORTED, DType, is_inexact
from opwright.ir.node import Node, Shape
from opwright.ir.sizes import is_symbolic
from opwright.ir.strides import Strides
from opwright.runtime.array_libraries import register, strides_of
from opwright.runtime.context import current, setting
from opwright.runtime.devices import TRACED, Memory, copied_to, downloaded
from opwright.targets.device import DeviceArray

Array: TypeAlias = Annotated[Any, "array"]
"""A `Tensor`, or an array of a library that has a bridge. The catalogue of ops looks for it."""


def _in_place(name: str) -> Callable[[Tensor, Any], Tensor]:
    def in_place(self: Tensor, other: Any) -> Tensor:
        if self._weak:  # It stands for a Python float, which never changes.
            result: Tensor = METHODS[name](self, other)
            return result
        dense = cast(Any, other).to_dense() if isinstance(other, Composite) else other
        METHODS["update"](self, METHODS[name], dense)
        return self

    return in_place


class Version:
    """Counts the writes to one block of memory. All its views share the one counter."""

    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


class Detachment:
    """Where a view left its base's gradient. What is written through it starts a new history."""

    __slots__ = ("history", "scope", "shape")

    def __init__(self, shape: Shape) -> None:
        self.shape, self.scope = shape, current.trace.scope if current.trace else None
        self.history: Tensor | None = None
        """It has the gradient of the detached tensor, but not its values."""


def _for_caller(size: Any) -> Any:
    """The library computes with formulas. Users' code gets stand-ins, which act more like ints."""
    is_library = Origin(sys._getframe(2).f_code.co_filename, 0).in_library
    return size if is_library else map_leaves(METHODS["for_user"], size)


class _SymbolicShape:
    """A tensor's own attribute hides it, so only those whose shape has symbols come here."""

    def __get__(self, tensor: Tensor | None, owner: type) -> Any:
        return self if tensor is None else _for_caller(tensor._symbolic_shape)


class Tensor(Methods):
    """An n-dimensional array that can record its gradient. Make one with `opwright.tensor`."""

    # A tensor in memory.
    _array: Memory | None = None
    _address: int
    _strides: Strides
    _version: Version
    _edge: Any = None
    """Where the tape sends its gradient."""
    _follows_any_device = False
    """It stands for another library's array."""

    # A tensor in a trace.
    _trace: Any = None
    _scope: Any = None
    """The body of the loop in which it was made."""
    _node: Node
    _symbolic_shape: Shape
    shape: Shape = _SymbolicShape()  # type: ignore[assignment]
    _node_of_base: Node | None = None
    _weak = False
    """It stands for a Python float, and takes the dtype of the tensor it meets."""

    # A view is its base, seen through these ops. Its value always comes from there.
    _viewed: Tensor | None = None
    _steps: tuple[Node, ...] = ()
    _detachment: Detachment | None = None
    _steps_since_detached: tuple[Node, ...] = ()

    _has_copied_view = False
    """NumPy's `.real` is a view. Ours is not, so a write to it must not pass in silence."""

    _is_leaf_with_grad = False
    _is_spent_variable = False
    """A leaf that `grad` or the like made for a function, which has returned."""
    _grad: Tensor | None = None

    def __init__(self, array: Memory) -> None:
        if type(array) is np.ndarray and array.dtype in SUPPORTED and array.flags.aligned:
            self.device, self._address, self._strides = "cpu", array.ctypes.data, strides_of(array)
        elif isinstance(array, DeviceArray):
            self.device, self._address, self._strides = (
                array.device.name,
                array.address,
                array.strides,
            )
        else:
            raise DTypeError("Make a tensor with ow.tensor(data), which converts the data.")
        self.shape, self.dtype, self._array = array.shape, array.dtype, array
        self._version = Version()

    @property
    def size(self) -> int:
        """The number of elements."""
        size = math.prod(self.shape)
        return _for_caller(size) if is_symbolic(size) else size

    @property
    def strides(self) -> tuple[int, ...]:
        """For each axis, the step in memory from one index to the next, in elements."""
        if current.trace:
            raise TraceError(
                "A tensor has no strides in compiled code, which picks its own layouts."
            )
        held_by(self)
        return tuple(self._strides)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy has memory of its own, so it must not inherit the address."""
        state = self.numpy().copy(), self.device, self.requires_grad, self._grad
        return (*state, kind) if (kind := kind_of(self)) else state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        array, device, self._is_leaf_with_grad, self._grad, *kinds = state
        Tensor.__init__(self, array if device == "cpu" else copied_to(device, array))
        for kind in kinds:
            marked_as(kind, self)

    @property
    def _base(self) -> Tensor | None:
        base = self._viewed
        if base is not None and self._array is not None and base._version is not self._version:
            self._viewed, self._steps = None, ()  # The base was converted, and left this memory.
        return self._viewed

    def _convert(self, device: str, dtype: DType) -> None:
        """Moves to new memory as the same object, which optimizers and traces may be holding."""
        Tensor.__init__(self, held_by(self.detach().to(device, dtype)))
        for name in ("_span", "_is_writeable"):
            vars(self).pop(name, None)
        self._edge = None
        self._grad = None if self._grad is None else self._grad.detach().to(device, dtype)

    def _join(self, other: Tensor) -> None:
        """Moves state to the device of the tensor that it serves, even while a step is traced."""
        if other.device not in (self.device, TRACED):
            with setting("trace", None):
                self._convert(other.device, self.dtype)

    @cached_property
    def _span(self) -> tuple[int, int]:
        """The range of addresses in which its elements lie."""
        if not self.size:
            return 0, 0
        if not isinstance(x := held_by(self), np.ndarray):
            return x.span
        return (self._address, self._address + x.nbytes) if x.flags.c_contiguous else byte_bounds(x)

    @cached_property
    def _is_writeable(self) -> bool:
        return x.flags.writeable if isinstance(x := held_by(self), np.ndarray) else x.is_writeable

    # Gradients

    @property
    def requires_grad(self) -> bool:
        if self._base is not None:
            source, _ = self._gradient_source
            return source is not None and source.requires_grad
        if current.trace:
            return bool(current.trace.requires_grad(self))
        return self._is_leaf_with_grad or self._edge is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == (current.trace.leads_to_leaves(self) if current.trace else self.requires_grad):
            return
        if wanted and not is_inexact(self.dtype):
            raise DTypeError(
                f"Only a float tensor can require a gradient, not one of {self.dtype}."
            )
        if current.trace:
            current.trace.set_requires_grad(self, wanted)
        elif not wanted and not self._is_leaf_with_grad:
            raise GradientError("This tensor was computed from others. Use .detach() instead.")
        else:
            self._viewed, self._steps, self._is_leaf_with_grad = None, (), wanted

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def _gradient_source(self) -> tuple[Tensor | None, tuple[Node, ...]]:
        """Of a view: the tensor that its gradient goes to, and the steps that lead from there."""
        if self._detachment:
            return self._detachment.history, self._steps_since_detached
        return self._base, self._steps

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
        elif value is not None and value.device != self.device:
            raise DeviceError(
                f"A gradient on {value.device} does not fit a tensor on {self.device}."
            )
        else:
            self._grad = value

    @property
    def grad_fn(self) -> Any:
        """The recorded operation that gave this tensor. None for a leaf, or with no gradient."""
        return METHODS["grad_fn"](self)

    def backward(
        self, gradient: Array = None, retain_graph: bool | None = None, create_graph: bool = False
    ) -> None:
        """Adds this tensor's gradient to the `.grad` of every leaf that it was computed from."""
        METHODS["backward"](self, gradient, retain_graph, create_graph)

    detach = method("detach")

    # Reading

    def numpy(self) -> NDArray[Any]:
        """The same memory, as a NumPy array. From another device than the CPU, a read-only copy."""
        if self._array is None and self._trace is not current.trace:
            raise escaped_error()
        if self._array is None or (current.trace and current.trace.has_state):
            raise TraceError(
                "A tensor has no value while it is being traced, so Python cannot read it or "
                "branch on it. Use ow.where(condition, a, b) to choose between results."
            )
        if current.watch:
            current.watch.note_read(self)
        array = downloaded(self._array).view()
        if self.device != "cpu":
            array.flags.writeable = False
        return array

    def eval(self) -> Tensor:
        """Itself, so that code written for `lazy` tensors takes any."""
        return self

    def __dlpack__(self, **options: Any) -> Any:
        # PyTorch aborts the process on a negative stride.
        is_reversed = min(self._strides, default=0) < 0 if self._array is not None else False
        if is_reversed and options.get("copy") is False:
            raise BufferError("A reversed view passes through DLPack only as a copy.")
        if self.device != "cpu" and not isinstance(x := held_by(self), np.ndarray):
            return x.device.to_dlpack(x, **options)
        array = self.numpy()
        if array.dtype.name == "bfloat16":
            raise DTypeError("NumPy cannot pass bfloat16 by DLPack. Use .astype(ow.float32) first.")
        return (array.copy() if is_reversed else array).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        x = held_by(self)
        return x.__dlpack_device__() if isinstance(x, np.ndarray) else x.device.dlpack_device(x)

    def __str__(self) -> str:
        if current.watch:
            current.watch.note_text()
        return repr(self) if self._array is None else str(downloaded(self._array))

    def __repr__(self) -> str:
        if current.watch:
            current.watch.note_text()
        if self._array is None:
            return f"tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(downloaded(self._array), separator=", ", prefix="tensor(")
        notes = f", device={self.device!r}" * (self.device != "cpu")
        notes += ", requires_grad=True" * self.requires_grad
        return f"tensor({values}, dtype={self.dtype}{notes})"

    # Writing

    def copy_(self, source: Array) -> Tensor:
        """Overwrites this tensor with `source`, broadcast and cast to fit."""
        METHODS["assign"](self, source)
        return self

    def fill_(self, value: Array) -> Tensor:
        """Sets every element to `value`."""
        return self.copy_(value)

    def zero_(self) -> Tensor:
        """Sets every element to zero."""
        return self.copy_(0)

    def add_(self, other: Array, *, alpha: Array = None) -> Tensor:
        """`self += alpha * other`."""
        return self.__iadd__(other) if alpha is None else self._add_scaled(other, alpha, False)

    def sub_(self, other: Array, *, alpha: Array = None) -> Tensor:
        """`self -= alpha * other`."""
        return self.__isub__(other) if alpha is None else self._add_scaled(other, alpha, True)

    def _add_scaled(self, other: Array, alpha: Array, subtracts: bool) -> Tensor:
        scaled = partial(METHODS["add_scaled"], alpha=alpha, subtracts=subtracts)
        METHODS["update"](self, scaled, other)
        return self

    def mul_(self, other: Array) -> Tensor:
        """`self *= other`."""
        return self.__imul__(other)

    def div_(self, other: Array) -> Tensor:
        """`self /= other`."""
        return self.__itruediv__(other)

    def _refuse_data(self, value: Array) -> None:
        raise DTypeError("A tensor has no .data to replace. Use .copy_() under ow.no_grad().")

    data = property(fset=_refuse_data)

    def __setitem__(self, index: Any, value: Array) -> None:
        METHODS["setitem"](self, index, value)

    __iadd__ = _in_place("add")
    __isub__ = _in_place("subtract")
    __imul__ = _in_place("multiply")
    __itruediv__ = _in_place("divide")
    __ifloordiv__ = _in_place("floor_divide")
    __imod__ = _in_place("remainder")
    __ipow__ = _in_place("power")
    __imatmul__ = _in_place("matmul")
    __iand__ = _in_place("bitwise_and")
    __ior__ = _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __ilshift__ = _in_place("left_shift")
    __irshift__ = _in_place("right_shift")


class Cell:
    """Memory that a program reads where it lies, afresh on each run."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array


class Live(Tensor):
    """A tensor that the library keeps up to date. Captured or passed, it is never a constant."""

    def __init__(self, array: NDArray[Any]) -> None:
        super().__init__(array)
        self._cell = Cell(array)


# With no library it is passed by identity, and so goes with the arrays of any library.
register(Live, None)


def on_cpu(array: NDArray[Any], address: int, strides: Strides) -> Tensor:
    """`Tensor(array)`, for a caller who knows what that would take most of its time to find."""
    tensor = Tensor.__new__(Tensor)
    tensor.shape, tensor.dtype, tensor._array = array.shape, array.dtype, array
    tensor._address, tensor._strides, tensor._version = address, strides, Version()
    return tensor


def alias(source: Tensor) -> Tensor:
    """The same memory and count of writes, with no gradient and no base."""
    tensor = Tensor.__new__(Tensor)
    tensor.shape, tensor.dtype, tensor._array = source.shape, source.dtype, held_by(source)
    tensor._address, tensor._strides = source._address, source._strides
    tensor._version, tensor.device = source._version, source.device
    return tensor


def traced(trace: Any, node: Node, *, weak: bool = False) -> Tensor:
    tensor = Tensor.__new__(Tensor)
    if active.assumptions and any(map(is_symbolic, node.shape)):
        tensor._symbolic_shape, tensor.dtype = node.shape, node.dtype
    else:
        tensor.shape, tensor.dtype = node.shape, node.dtype
    tensor._trace, tensor._node, tensor._weak = trace, node, weak
    tensor._scope, tensor.device = trace.scope, TRACED
    return tensor


def held_by(tensor: Tensor) -> Memory:
    if tensor._array is None:
        raise escaped_error()
    return tensor._array


def memory_of(tensor: Tensor) -> NDArray[Any]:
    """For a tensor that is known to be on the CPU."""
    array = held_by(tensor)
    assert isinstance(array, np.ndarray)
    return array


def escaped_error() -> TraceError:
    return TraceError(
        "This tensor was made while a function was being traced, and has no value outside it. "
        "Return it from that function, or write it into an existing tensor with .copy_()."
    )
