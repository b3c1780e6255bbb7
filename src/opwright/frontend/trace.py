"""Running a Python function on stand-in tensors, to record its graph."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opwright.autodiff.reverse import varying
from opwright.errors import DTypeError, GradientError, Origin, TraceError, caller
from opwright.frontend.context import current, recording_gradients
from opwright.frontend.hosts import host_of
from opwright.frontend.tensor import Array, Tensor, escaped_error, memory_of, traced
from opwright.frontend.trees import map_leaves
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.graph import ordered, set_origin
from opwright.ir.node import Node, Shape, apply, cast, const, placeholder

_NOT_ARRAYS = (list, tuple, int, float, str, type(None))
_ARRAY_ATTRIBUTES = ("shape", "ndim", "dtype", "size", "reshape")

Guards = tuple[tuple[Callable[[], Any], Any], ...]


def hold(guards: Guards) -> bool:
    return all(read() == expected for read, expected in guards)


class Result:
    """What a traced function returned, with its tensors taken out as the graph's outputs."""

    def __init__(self, trace: "Trace", returned: Any) -> None:
        self.nodes: list[Node] = []

        def take(leaf: Any) -> Any:
            if not host_of(leaf):
                return leaf
            tensor = trace.adopt(leaf)
            node = trace.read(tensor)
            self.nodes.append(cast(node, dtypes.float32) if tensor._weak else node)
            return _Placeholder(len(self.nodes) - 1)

        self._template = map_leaves(take, returned)

    def fill(self, outputs: Sequence[Any]) -> Any:
        if type(self._template) is _Placeholder:
            return outputs[0]
        return map_leaves(
            lambda leaf: outputs[leaf.position] if type(leaf) is _Placeholder else leaf,
            self._template,
        )


class _Placeholder:
    def __init__(self, position: int) -> None:
        self.position = position


class Trace:
    """The trace of a primitive, to which everything outside is constant. `jit` adds state."""

    has_state = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.inputs: list[Node] = []
        self.leaves: dict[Node, Tensor] = {}
        """Where `.backward()` leaves gradients."""
        self.draws = 0
        self.key = placeholder((), dtypes.uint64)
        self.freed: set[Node] = set()
        """What a backward pass has gone through, and may not go through again."""
        self.guards: dict[Hashable, tuple[Callable[[], Any], Any]] = {}
        self._constants: dict[int, tuple[Any, Tensor]] = {}

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, gradients: bool) -> Result:
        outer, current.trace = current.trace, self
        try:
            with recording_gradients(gradients):
                return Result(self, _enter(function, args, kwargs))
        except AttributeError as error:
            if isinstance(error.obj, _NOT_ARRAYS) and error.name in _ARRAY_ATTRIBUTES:
                raise DTypeError(
                    f"{self.name} needs an array where it got {type(error.obj).__name__}. "
                    "Make one with ow.tensor."
                ) from error
            raise
        finally:
            current.trace = outer

    def input(self, shape: Shape, dtype: DType, *, weak: bool = False) -> Tensor:
        self.inputs.append(placeholder(shape, dtype))
        return traced(self, self.inputs[-1], weak=weak)

    @property
    def graph_inputs(self) -> tuple[Node, ...]:
        """The inputs, and then the random key if anything was drawn."""
        return (*self.inputs, self.key) if self.draws else tuple(self.inputs)

    def wrap(self, node: Node, *, weak: bool = False) -> Tensor:
        if node.origin is None:
            set_origin(node, source_line())
        return traced(self, node, weak=weak)

    def adopt(self, value: Array) -> Tensor:
        """Any array or number, as a tensor that `read` accepts."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, float | np.floating):
            return self.wrap(const(float(value), dtypes.float64), weak=True)
        if isinstance(value, int | np.integer | np.bool_ | list | tuple):
            array = array_from_python(value, dtypes.float64)
            return self.wrap(build.array(array), weak=array.dtype.kind == "f" and _is_python(value))
        if host_of(value) is None:
            raise DTypeError(f"Expected an array or a number, but got {type(value).__name__}.")
        return self._constant(value)

    def stand_in(self, base: Tensor) -> Tensor:
        """The traced tensor that holds the present value of one that is not a view."""
        if base._array is not None:
            return self._capture(base)
        if base._trace is not self:
            raise escaped_error()
        return base

    def read(self, tensor: Tensor) -> Node:
        if tensor._base is None:
            node = self.stand_in(tensor)._node
        elif tensor._array is not None and not self.has_state:
            node = self._constant(tensor)._node
        else:
            node = self._read_view(tensor, self.stand_in(tensor._base)._node)
        if node.is_float and not current.records_gradients:
            return apply(ops.STOP_GRADIENT, node)
        return node

    def _read_view(self, view: Tensor, base: Node) -> Node:
        if view._node_of_base is base:
            return view._node
        node = base
        for step in view._steps:
            node = step.with_inputs([node])
        if view._trace is self:
            view._node_of_base, view._node = base, node
        return node

    def write(self, base: Tensor, node: Node, recorded: bool = True) -> None:
        if base._array is not None and not self.has_state:
            raise TraceError(
                f"The primitive {self.name} cannot change a tensor from outside. Use ow.jit."
            )
        target = self.stand_in(base)
        set_origin(node, source_line())
        if target._is_leaf_with_grad:
            node = apply(ops.ALIAS, apply(ops.STOP_GRADIENT, node))
            self.leaves[node] = target
        elif not recorded and node.is_float:
            node = apply(ops.OVERWRITE, apply(ops.STOP_GRADIENT, node), target._node)
        target._node = node

    def random_key(self) -> Node:
        self.draws += 1
        return self.key + (self.draws - 1)

    def _capture(self, tensor: Tensor) -> Tensor:
        return self._constant(tensor)

    def _constant(self, array: Array) -> Tensor:
        if id(array) not in self._constants:
            host = host_of(array)
            assert host is not None
            if host.requires_grad(array):
                raise TraceError(
                    f"{self.name} uses an array from outside that requires a gradient. Captured "
                    "arrays are constants, so pass it as an argument."
                )
            values = memory_of(array) if isinstance(array, Tensor) else host.to_numpy(array)
            node = build.array(np.asarray(values, dtypes.as_dtype(values.dtype)))
            self._constants[id(array)] = (array, self.wrap(node))
        return self._constants[id(array)][1]

    # Gradients

    def requires_grad(self, base: Tensor) -> bool:
        if base._array is not None and not self.has_state:
            return base._is_leaf_with_grad or base._edge is not None
        node = self.stand_in(base)._node
        return node in varying(ordered([node]), self.leaves)

    def set_requires_grad(self, tensor: Tensor, wanted: bool) -> None:
        if tensor._array is not None:
            raise TraceError(f"Set requires_grad of a tensor from outside before {self.name} runs.")
        node = apply(ops.STOP_GRADIENT, self.read(tensor))
        tensor._base, tensor._steps, tensor._is_leaf_with_grad = None, (), wanted
        self.write(tensor, node)

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        return tensor._grad

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if tensor._array is not None:
            raise GradientError(f"The primitive {self.name} cannot set a gradient. Use ow.jit.")
        tensor._grad = grad

    # Python state

    def guard(self, key: Hashable, read: Callable[[], Any]) -> None:
        if key not in self.guards:
            self.guards[key] = (read, read())

    def live_setting(self, key: Hashable, read: Callable[[], Any]) -> Any:
        return float(read())


def _enter(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """This frame marks the edge of a trace on the stack."""
    return function(*args, **kwargs)


def source_line() -> Origin:
    return caller(_enter.__code__)


def _is_python(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not hasattr(data, "dtype")


def array_from_python(data: Any, floats: DType = dtypes.float32) -> Any:
    """Numbers or arrays, in nested lists, as one array. Python's floats become `floats`."""
    try:
        array = np.array(data)
    except ValueError as error:
        raise DTypeError(f"This data does not form an array: {error}") from None
    python_floats = array.dtype.kind == "f" and _is_python(data)
    return array.astype(floats if python_floats else dtypes.as_dtype(array.dtype))


def active() -> Trace:
    assert current.trace is not None, "only the body of a primitive builds nodes"
    return current.trace


def node_of(value: Array) -> Node:
    trace = active()
    return trace.read(trace.adopt(value))


def wrap(node: Node, *, weak: bool = False) -> Tensor:
    return active().wrap(node, weak=weak)
