"""Running a Python function on stand-in tensors, to record its graph."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opwright.autodiff.reverse import varying
from opwright.errors import DTypeError, GradientError, Origin, TraceError, caller
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.tensor import Array, Live, Tensor, escaped_error, traced
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.tracing.outside.guard import Found
from opwright.frontend.tracing.outside.varying import (
    as_length,
    fixed,
    is_live,
    is_varying,
    is_varying_number,
    present,
)
from opwright.frontend.tracing.outside.watch import Watch
from opwright.frontend.tracing.results import Deferred, Result
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType, default_dtype
from opwright.ir.graph import Graph, ordered, set_origin
from opwright.ir.node import Node, Shape, apply, const, placeholder, rounded
from opwright.ir.sizes import is_symbolic
from opwright.runtime.array_libraries import ArrayLibrary, library_for, library_of, settled
from opwright.runtime.context import current, recording_gradients, setting
from opwright.runtime.stages import Handover

_NOT_ARRAYS = (list, tuple, int, float, str, type(None))
_ARRAY_ATTRIBUTES = ("shape", "ndim", "dtype", "size", "reshape")


class Captured(NamedTuple):
    """An input that a primitive takes from outside, by its position among what the guard finds."""

    stand_in: Tensor
    node: Node
    position: int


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
    """The trace of a primitive, which reads what is outside it. `jit` adds state."""

    has_state = False
    runs_on_torch: ArrayLibrary | None = None
    """Set for PyTorch code whose arguments and results are that library's own tensors."""
    shows_gradients = False
    """Its caller's library can give the gradient at any tensor, and is recording them."""
    hands_over = False
    """Ops may be left to that library."""
    is_closed = False
    """Its program can have no inputs but its arguments, so all else is a constant."""
    mixes_libraries = False
    """It has taken in arrays of PyTorch, JAX or MLX, which eager ops would refuse beside ours."""
    watch: Watch | None = None
    """None for an op of the library, which reads nothing from outside."""
    gradient_flags: Callable[[], tuple[tuple[bool, ...], bool]] | None = None
    untracked: set[Node] | None = None
    """The inputs of which no derivative can be taken, if PyTorch's autograd is the only one."""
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
        self.arguments: list[Tensor] = []
        self.given_values: Sequence[Any] = ()
        """What the arguments stand for, in the call that is being traced."""
        self.captures: list[Captured] = []
        self.handovers: list[Handover] = []
        self.tracked_writes: set[int] = set()
        """The ids of the inputs that PyTorch code has written to with gradients on."""
        self.deferred: list[Deferred] = []
        self.fakes: dict[int, tuple[Any, Tensor]] = {}
        """By id, each fake tensor of another library, with the tensor of ours that it mirrors."""
        self.originals: dict[int, Any] = {}
        """By the id of a fake tensor, the one from outside that it stands for."""
        self.views_of_numpy: dict[int, tuple[Tensor, Node]] = {}
        """By id, tensors that PyTorch would have left in an outside array's memory."""
        self.values_written: dict[int, list[Node]] = {}
        """For the ids of some tensors, every value that they have been given."""
        self._exchanged: dict[int, tuple[Any, Tensor]] = {}
        self._captured: dict[Hashable, tuple[Any, Tensor]] = {}

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, gradients: bool) -> Result:
        with self.entered(gradients):
            return Result(self, self.call(function, args, kwargs))

    @contextmanager
    def entered(self, gradients: bool) -> Iterator[None]:
        with setting("trace", self), setting("capture", None), recording_gradients(gradients):
            yield

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """This frame marks the edge of a trace on the stack."""
        try:
            return function(*args, **kwargs)
        except AttributeError as error:
            if isinstance(error.obj, _NOT_ARRAYS) and error.name in _ARRAY_ATTRIBUTES:
                raise DTypeError(
                    f"{self.name} needs an array where it got {type(error.obj).__name__}. "
                    "Make one with ow.tensor."
                ) from error
            raise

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
        if is_varying_number(value):
            if is_live(value) and value._steps:
                function, *operands = value._steps
                return self.wrap(self.read(function(*map(self._as_float, operands))), weak=True)
            is_float = isinstance(value, float | np.floating)
            return self.captured(value) if is_float else self.adopt(as_length(value))
        if is_symbolic(value):
            return self.wrap(const(value, dtypes.int64))
        if isinstance(value, float | np.floating):
            return self.wrap(const(float(value), dtypes.float64), weak=True)
        if isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in leaves(value)):
            stacked: Tensor = METHODS["stack"](value)
            return stacked
        if isinstance(value, int | complex | np.generic | list | tuple):
            value = map_leaves(fixed, value)
            array = array_from_python(value, wide=True)
            return self.wrap(
                build.array(array), weak=array.dtype.kind in "fc" and _is_python(value)
            )
        if (library := library_of(value)) is None:
            raise DTypeError(f"Expected an array or a number, but got {type(value).__name__}.")
        return self.adopt(settled(value)) if library.defers else self.captured(value)

    def _as_float(self, number: Any) -> Tensor:
        if isinstance(number, float):
            return self.adopt(number)
        return self.wrap(const(as_length(number), dtypes.float64), weak=True)

    def stand_in(self, base: Tensor) -> Tensor:
        """The traced tensor that holds the present value of one that is not a view."""
        if isinstance(base, Live):
            return self.wrap(Node(ops.LIVE, (), base.shape, base.dtype, base._cell))
        if base._array is not None:
            return self.captured(base)
        if base._trace is not self or (base._scope and base._scope.is_closed):
            raise escaped_error()
        return base

    def read(self, tensor: Tensor) -> Node:
        if tensor._base is None:
            node = self.stand_in(tensor)._node
        elif self._is_constant_view(tensor):
            node = self.captured(tensor)._node
        else:
            node = self._read_view(tensor, self.stand_in(tensor._base)._node)
            if tensor._detachment and (history := tensor._detachment.history) is not None:
                written = _through(tensor._steps_since_detached, self.stand_in(history)._node)
                node = apply(ops.OVERWRITE, node, written)
        if node.is_inexact and not current.records_gradients:
            return apply(ops.STOP_GRADIENT, node)
        return node

    def _is_constant_view(self, view: Tensor) -> bool:
        """Only its own elements are then copied, and not all of its base."""
        is_followed = self.has_state or (self.watch and not self.is_closed)
        is_exchanged = id(view._base) in self._exchanged or isinstance(view._base, Live)
        return view._array is not None and not (is_followed or is_exchanged)

    def _read_view(self, view: Tensor, base: Node) -> Node:
        if view._node_of_base is base:
            return view._node
        node = _through(view._steps, base)
        if view._trace is self:
            view._node_of_base, view._node = base, node
        return node

    def write(self, base: Tensor, node: Node, recorded: bool = True) -> None:
        if base._array is not None and not (self.has_state or id(base) in self._exchanged):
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
        if id(target) in self.values_written:
            self.values_written[id(target)].append(node)
        target._node = node

    def random_key(self, count: int = 1) -> Node:
        """The first of so many in a row."""
        self._stream.draws += count
        return self._stream.first + (self._stream.draws - count)

    @contextmanager
    def drawing_from(self, stream: Stream) -> Iterator[None]:
        outer, self._stream = self._stream, stream
        try:
            yield
        finally:
            self._stream = outer

    # Arrays from outside

    def exchange(self, outside: Array, stand_in: Tensor) -> None:
        """From now on, code that uses the array `outside` gets `stand_in`, and may write to it."""
        self._exchanged[id(outside)] = (outside, stand_in)

    def has_made(self, value: Any) -> bool:
        """Whether it is a tensor of this trace, or a fake one that stands for such a tensor."""
        if issubclass(type(value), Tensor):
            return value._trace is self and not (value._scope and value._scope.is_closed)
        return id(value) in self.fakes

    def captured(self, array: Array) -> Tensor:
        """The stand-in for an array that is no argument: an input if it can be, else a constant."""
        if known := self.fakes.get(id(array)) or self._exchanged.get(id(array)):
            return known[1]
        if known := self._captured.get(id(array)):
            return known[1]
        if not self._takes_input(array):
            found = self.constant(array)
            # Another library's array is read at each use, since the traced code may write to it.
            if not isinstance(array, Tensor):
                return found
        else:
            found = self._input_for(array)
        self._captured[id(array)] = (array, found)
        return found

    def _takes_input(self, array: Array) -> bool:
        if not self.watch or self.is_closed:
            return False
        if is_varying(array):
            return is_live(array)
        snapshot, library = self.watch.snapshot, library_for(array)
        if isinstance(array, Tensor) or not library.reports_reads:
            return isinstance(array, Tensor)
        if current.capture or (snapshot.lends and id(array) in snapshot.visits):
            return True
        if library.requires_grad(array) and id(array) not in snapshot.visits:
            self.watch.serves_once(
                f"computes with {library.name} on a tensor that requires a gradient"
            )
        return library.requires_grad(array)

    def _input_for(self, value: Any) -> Tensor:
        assert self.watch
        if library := library_of(array := present(value)):
            stand_in = self.input(*library.describe(array))
            self.watch.snapshot.expect_facts(value)
        else:
            stand_in = self.input((), dtypes.float64, weak=True)
        self.captures.append(Captured(stand_in, stand_in._node, self.watch.snapshot.export(value)))
        return stand_in

    def constant(self, array: Array) -> Tensor:
        if is_varying_number(array):
            return self.adopt(fixed(array))
        library = library_for(array := fixed(array))
        self.mixes_libraries |= not (library.yields or isinstance(array, Tensor))
        if library.requires_grad(array) or not library.is_readable(array):
            raise TraceError(
                f"{self.name} uses an array from outside that requires a gradient, or has no "
                "value here. Here such an array is a constant, so pass it as an argument."
            )
        values = library.to_numpy(array)
        return self._from_outside(build.array(np.asarray(values, dtypes.as_dtype(values.dtype))))

    def source_of(self, base: Tensor, *, after_writes: bool = False) -> int | None:
        """Where the guard will put the caller's own tensor, if `base` stands for one."""
        assert self.watch
        snapshot = self.watch.snapshot
        if base._array is not None:
            return snapshot.export(base)
        for n, (x, value) in enumerate(zip(self.arguments, self.given_values, strict=False)):
            if x is base and (after_writes or self.has_state or x._node is self.inputs[n]):
                return snapshot.guard.export(snapshot.guard.assign(f"call.values[{n}]"), value)
        return next((x.position for x in self.captures if x.stand_in is base), None)

    def table_behind(self, node: Node, suits: Callable[[Any], bool]) -> Any:
        """The values of a captured input, if they suit and hold still. They are then guarded."""
        capture = next((x for x in self.captures if x.node is node), None)
        if not (capture and self.watch) or self._capture_requires_grad(capture):
            return None
        snapshot, array = self.watch.snapshot, self.found[capture.position]
        if not (library := library_for(array)).is_readable(array):
            return None
        values = np.frombuffer(content := library.content(array), node.dtype).reshape(node.shape)
        if not suits(values) or snapshot.history.varies((capture.position, node.shape), content):
            return None
        snapshot.expect_value(snapshot.guard.exported(capture.position), array)
        return values

    # Gradients

    def requires_grad(self, base: Tensor) -> bool:
        if self.has_state or not self.watch:
            return self.leads_to_leaves(base)
        node = self.stand_in(base)._node
        tracked, is_recording = self.tracked_inputs()
        sources = [*self.leaves, *(tracked if is_recording else ())]
        return node in tracked or node in varying(ordered([node]), sources)

    def may_need_gradient(self, node: Node) -> bool:
        """Of an input. One that was captured, and requires none, must stay so."""
        capture = next((x for x in self.captures if x.node is node), None)
        if capture and self.watch:
            return node.is_inexact and self._capture_requires_grad(capture)
        return node.is_inexact

    def _capture_requires_grad(self, capture: Captured) -> bool:
        assert self.watch
        guard = self.watch.snapshot.guard
        if not (library := library_of(array := guard.found[capture.position])):
            return False
        with setting("trace", None):
            flag = library.requires_grad(array)
        guard.expect(guard.call(library.requires_grad, guard.exported(capture.position)), flag)
        return flag

    def tracked_inputs(self) -> tuple[list[Node], bool]:
        """Those of a primitive that require a gradient, and whether its caller records any."""
        if not (self.watch and self.gradient_flags):
            return [], True
        flags, is_recording = self.gradient_flags()
        guard = self.watch.snapshot.guard
        guard.expect_equal("call.gradient_flags()", (flags, is_recording))
        tracked = [x for x, flag in zip(self.inputs, flags, strict=False) if flag]
        tracked += [x.node for x in self.captures if self._capture_requires_grad(x)]
        return tracked, is_recording

    def leads_to_leaves(self, tensor: Tensor) -> bool:
        """Whether a backward pass inside this trace would have anywhere to go from it."""
        if tensor._base is not None:
            source, _ = tensor._gradient_source
            return source is not None and self.leads_to_leaves(source)
        if tensor._array is not None and not self.has_state:
            return tensor._is_leaf_with_grad or tensor._edge is not None
        node = self.stand_in(tensor)._node
        return node in varying(ordered([node]), self.leaves)

    def set_requires_grad(self, tensor: Tensor, wanted: bool) -> None:
        if tensor._array is not None:
            raise TraceError(f"Set requires_grad of a tensor from outside before {self.name} runs.")
        node = apply(ops.STOP_GRADIENT, self.read(tensor))
        tensor._viewed, tensor._steps, tensor._is_leaf_with_grad = None, (), wanted
        self.write(tensor, node)

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if tensor._array is not None:
            grad = tensor._grad
            self.guard((id(tensor), "grad"), lambda: tensor._grad is grad)
            if self.watch:
                self.watch.snapshot.pin(tensor)
        return tensor._grad

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if tensor._array is not None:
            raise GradientError(f"The primitive {self.name} cannot set a gradient. Use ow.jit.")
        tensor._grad = grad

    # Python state

    @property
    def found(self) -> Found:
        """What the guard would fetch for the call that is being traced."""
        return self.watch.snapshot.guard.found if self.watch else ()

    def guard(self, key: Hashable, read: Callable[[], Any]) -> None:
        if key not in self.guards:
            self.guards[key] = (read, read())

    def live_setting(self, key: Hashable, read: Callable[[], Any]) -> Any:
        return float(read())

    def after_each_run(self, action: Callable[..., Any], *args: Any) -> None:
        with self.entered(gradients=False):
            self.deferred.append(Deferred(action, Result(self, args)))

    def defer(self, action: Callable[..., Any], *args: Any, changes: Iterable[Hashable]) -> None:
        """Has Python call `action(*args)` after each run. It `changes` these live settings."""
        raise TraceError(
            f"A schedule cannot step inside {self.name}. Step it in ow.jit, or outside."
        )


def _through(steps: Sequence[Node], node: Node) -> Node:
    for step in steps:
        node = step.with_inputs([node])
    return node


def source_line() -> Origin:
    return caller(Trace.call.__code__)


def _is_python(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not hasattr(data, "dtype")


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
    trace: Trace = current.trace
    return trace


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
    if node.dtype not in dtypes.HALF_FLOATS or is_rounded or active().open_ops > 1:
        return node
    return rounded(node, node.dtype)


def without_gradient(x: Array) -> Array:
    return wrap(apply(ops.STOP_GRADIENT, node_of(x)), weak=getattr(x, "_weak", False))
