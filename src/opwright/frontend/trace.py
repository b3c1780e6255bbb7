"""Running a Python function on stand-in tensors, to record its graph."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opwright.autodiff.reverse import varying
from opwright.errors import DTypeError, GradientError, Origin, TraceError, caller
from opwright.frontend.context import current, recording_gradients
from opwright.frontend.hosts import host_of, settled
from opwright.frontend.methods import METHODS
from opwright.frontend.tensor import Array, Live, Tensor, escaped_error, traced
from opwright.frontend.trees import leaves, map_leaves
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph, ordered, set_origin
from opwright.ir.node import Node, Shape, apply, cast, const, placeholder, rounded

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
            self.nodes.append(cast(node, default_dtype(node.dtype)) if tensor._weak else node)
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


@dataclass
class Stream:
    """Draw n gets the key `first + n`."""

    first: Node
    draws: int = 0


@dataclass
class Scope:
    """The body of a loop, while it is being traced."""

    is_closed: bool = False
    written: dict[int, tuple[Tensor, Node]] = field(default_factory=dict)
    """The tensors from outside that it changed, each with its value from before."""


class Trace:
    """The trace of a primitive, to which everything outside is constant. `jit` adds state."""

    has_state = False
    device: str | None = None
    """Where its program must run, if the traced code asked for a device."""
    reshapes_are_views = False
    """Set for code that has already decided, by its own strides, where a reshape must copy."""
    open_ops = 0
    """How many calls of the library's ops the traced code is inside."""
    recorder: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any] | None = None
    """If it is set, it is handed each call of an op, and makes the call itself."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.inputs: list[Node] = []
        self.leaves: dict[Node, Tensor] = {}
        """Where `.backward()` leaves gradients."""
        self.effects: list[Node] = []
        self.scope: Scope | None = None
        self._stream = self._own_stream = Stream(placeholder((), dtypes.uint64))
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
        return self._from_outside(self.inputs[-1], weak=weak)

    def _from_outside(self, node: Node, *, weak: bool = False) -> Tensor:
        """It belongs to the whole trace, even if the body of a loop met it first."""
        tensor = traced(self, node, weak=weak)
        tensor._scope = None
        return tensor

    @property
    def draws(self) -> int:
        return self._own_stream.draws

    def graph(self, outputs: Sequence[Node]) -> Graph:
        """Its inputs end with the random key, if anything was drawn."""
        inputs = (*self.inputs, self._own_stream.first) if self.draws else tuple(self.inputs)
        return Graph(inputs, tuple(outputs), self.updates(), tuple(self.effects))

    def updates(self) -> dict[int, Node]:
        return {}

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
        if isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in leaves(value)):
            stacked: Tensor = METHODS["stack"](value)
            return stacked
        if isinstance(value, int | complex | np.generic | list | tuple):
            array = array_from_python(value, wide=True)
            return self.wrap(
                build.array(array), weak=array.dtype.kind in "fc" and _is_python(value)
            )
        if (host := host_of(value)) is None:
            raise DTypeError(f"Expected an array or a number, but got {type(value).__name__}.")
        return self.adopt(settled(value)) if host.defers else self._constant(value)

    def stand_in(self, base: Tensor) -> Tensor:
        """The traced tensor that holds the present value of one that is not a view."""
        if isinstance(base, Live):
            return self.wrap(Node(ops.LIVE, (), base.shape, base.dtype, base._cell))
        if base._array is not None:
            return self._capture(base)
        if base._trace is not self or (base._scope and base._scope.is_closed):
            raise escaped_error()
        return base

    def read(self, tensor: Tensor) -> Node:
        if tensor._base is None:
            node = self.stand_in(tensor)._node
        elif tensor._array is not None and not (self.has_state or isinstance(tensor._base, Live)):
            node = self._constant(tensor)._node
        else:
            node = self._read_view(tensor, self.stand_in(tensor._base)._node)
            if tensor._detachment and (history := tensor._detachment.history) is not None:
                written = _through(tensor._steps_since_detached, self.stand_in(history)._node)
                node = apply(ops.OVERWRITE, node, written)
        if node.is_inexact and not current.records_gradients:
            return apply(ops.STOP_GRADIENT, node)
        return node

    def _read_view(self, view: Tensor, base: Node) -> Node:
        if view._node_of_base is base:
            return view._node
        node = _through(view._steps, base)
        if view._trace is self:
            view._node_of_base, view._node = base, node
        return node

    def write(self, base: Tensor, node: Node, recorded: bool = True) -> None:
        if base._array is not None and not self.has_state:
            raise TraceError(
                f"The primitive {self.name} cannot change a tensor from outside. Use ow.jit."
            )
        target = self.stand_in(base)
        node = rounded(node, node.dtype)
        set_origin(node, source_line())
        if target._is_leaf_with_grad:
            node = apply(ops.ALIAS, apply(ops.STOP_GRADIENT, node))
            self.leaves[node] = target
        elif not recorded and node.is_inexact:
            node = apply(ops.OVERWRITE, apply(ops.STOP_GRADIENT, node), target._node)
        self.rebind(target, node)

    def rebind(self, target: Tensor, node: Node) -> None:
        if self.scope and target._scope is not self.scope:
            self.scope.written.setdefault(id(target), (target, target._node))
        target._node = node

    def random_key(self) -> Node:
        self._stream.draws += 1
        return self._stream.first + (self._stream.draws - 1)

    @contextmanager
    def drawing_from(self, stream: Stream) -> Iterator[None]:
        outer, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = outer

    def exchange(self, outside: Tensor, stand_in: Tensor) -> None:
        """From now on, code that uses the tensor `outside` gets `stand_in`."""
        self._constants[id(outside)] = (outside, stand_in)

    def _capture(self, tensor: Tensor) -> Tensor:
        return self._constant(tensor)

    def _constant(self, array: Array) -> Tensor:
        if id(array) in self._constants:
            return self._constants[id(array)][1]
        host = host_of(array)
        assert host is not None
        if host.requires_grad(array) or not host.is_readable(array):
            raise TraceError(
                f"{self.name} uses an array from outside that requires a gradient, or has no "
                "value here. Captured arrays are constants, so pass it as an argument."
            )
        values = host.to_numpy(array)
        found = self._from_outside(build.array(np.asarray(values, dtypes.as_dtype(values.dtype))))
        # Another library's array is read at each use, since the traced code may write to it.
        if isinstance(array, Tensor):
            self._constants[id(array)] = (array, found)
        return found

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
        tensor._viewed, tensor._steps, tensor._is_leaf_with_grad = None, (), wanted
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

    def defer(self, action: Callable[..., Any], *args: Any, changes: Iterable[Hashable]) -> None:
        """Has Python call `action(*args)` after each run. It `changes` these live settings."""
        raise TraceError(
            f"A schedule cannot step inside {self.name}. Step it in ow.jit, or outside."
        )


def _through(steps: Sequence[Node], node: Node) -> Node:
    for step in steps:
        node = step.with_inputs([node])
    return node


def _enter(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """This frame marks the edge of a trace on the stack."""
    return function(*args, **kwargs)


def source_line() -> Origin:
    return caller(_enter.__code__)


def _is_python(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not hasattr(data, "dtype")


def default_dtype(dtype: DType) -> DType:
    """What Python's floats and complex numbers become when no array decides it."""
    return dtypes.complex64 if dtype.kind == "c" else dtypes.float32


def array_from_python(data: Any, *, wide: bool = False) -> Any:
    """Numbers or arrays, in nested lists, as one array. Floats are float32 unless `wide`."""
    try:
        array = np.array(data)
    except ValueError as error:
        raise DTypeError(f"This data does not form an array: {error}") from None
    narrows = array.dtype.kind in "fc" and _is_python(data) and not wide
    return array.astype(default_dtype(array.dtype) if narrows else dtypes.as_dtype(array.dtype))


def active() -> Trace:
    assert current.trace is not None, "only the body of a primitive builds nodes"
    return current.trace


def node_of(value: Array) -> Node:
    trace = active()
    return trace.read(trace.adopt(value))


def wrap(node: Node, *, weak: bool = False) -> Tensor:
    return active().wrap(node, weak=weak)


def as_stored(node: Node) -> Node:
    """A 16-bit value as memory would hold it, for an op that tests it or gives it another dtype.

    Inside an op of the library, values stay in float32.
    """
    source = node
    while source.op in ops.VIEWS or source.op in ops.GRADIENT_MARKERS:
        source = source.inputs[0]
    is_rounded = source.op in ops.GIVEN or (source.op is ops.CAST and source.attr)
    if node.dtype not in dtypes.HALVES or is_rounded or active().open_ops > 1:
        return node
    return rounded(node, node.dtype)
