"""Lazy tensors: ops on them are noted, and run as one fused program when a value is needed."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.errors import DTypeError, TraceError
from opwright.frontend.tensor.methods import Methods
from opwright.frontend.tensor.probabilities import carried
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.transforms.derivatives import stop_gradient
from opwright.ir import ops
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph, substitute
from opwright.ir.node import Node, Shape, apply, placeholder
from opwright.runtime import array_libraries
from opwright.runtime.context import current, recording_gradients, setting
from opwright.runtime.operation import Operation, shared

_serials = itertools.count()


class _Call:
    """An operation that has not run."""

    def __init__(self, operation: Operation, arguments: Sequence[Array]) -> None:
        self.operation, self.serial = operation, next(_serials)
        self.arguments = [x if isinstance(x, Lazy) else Lazy(x) for x in arguments]
        self.library = array_libraries.common_library(
            "A lazy op", [x._library for x in self.arguments], TENSORS
        )
        self.records_gradients = current.records_gradients and self.library.is_recording()
        self.has_run = False
        """As a part of a program that did not keep its results."""


class Lazy(Methods):
    """A tensor whose value is computed when it is read. Make one with `opwright.lazy`."""

    _library: array_libraries.ArrayLibrary

    def __init__(self, value: Array = None, call: _Call | None = None, position: int = 0) -> None:
        self._call, self._position = call, position
        if call:
            self._library, (self.shape, self.dtype) = call.library, call.operation.outputs[position]
            self.device = next((x.device for x in call.arguments if x.device != "cpu"), "cpu")
        elif library := array_libraries.library_of(value):
            self._library, (self.shape, self.dtype) = library, library.describe(value)
            self.device = value.device if library is TENSORS else "cpu"
            # A write to a NumPy array leaves no trace, so its present values are copied.
            self._settle(np.array(value) if library.yields else value)
        else:
            raise DTypeError(f"lazy needs an array, not {type(value).__name__}.")

    def _settle(self, value: Array) -> None:
        self._call, self._value, self._writes = None, value, self._library.writes_to(value)

    def eval(self) -> Array:
        """Runs what this tensor needs, once, and gives the kind of array that went in."""
        if self._call:
            with setting("trace", None), recording_gradients(True), self._library.recording():
                self._settle(carried(self, _evaluate(self)))
        return self._value

    def detach(self) -> Array:
        return stop_gradient(self)

    def __setitem__(self, index: Any, value: Array) -> None:
        raise DTypeError("A lazy tensor cannot be assigned to. Assign to its .eval().")

    def __dlpack__(self, **options: Any) -> Any:
        return self.eval().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.eval().__dlpack_device__()

    def numpy(self) -> NDArray[Any]:
        return self._library.to_numpy(self.eval())

    def backward(self, *args: Any, **kwargs: Any) -> None:
        self.eval().backward(*args, **kwargs)

    def __str__(self) -> str:
        return str(self.eval())

    def __repr__(self) -> str:
        if self._call:
            return f"lazy(<not evaluated>, shape={self.shape}, dtype={self.dtype})"
        return f"lazy({self._value!r})"


def lazy(t: Array) -> Array:
    """Ops on the result build a graph, which is fused and run by `.eval()` or by reading it."""
    if current.trace:
        return current.trace.adopt(t)  # Here everything is deferred already.
    return t if isinstance(t, Lazy) else carried(t, Lazy(t), Lazy)


class _Step(NamedTuple):
    operation: Operation
    arguments: tuple[int, ...]
    """By position among the program's inputs and then the results of the steps so far."""
    records_gradients: bool


def _evaluate(goal: Lazy) -> Array:
    calls: set[_Call] = set()
    sources: dict[int, Lazy] = {}
    pending = [(goal, True)]
    while pending:
        tensor, user_has_run = pending.pop()
        if tensor._call and tensor._call.has_run and not user_has_run:
            tensor.eval()  # Kept this time, or a chain that is read as it grows would never end.
        if tensor._call is None:
            if tensor._library.writes_to(tensor._value) != tensor._writes:
                raise TraceError(
                    f"A tensor of shape {tensor.shape} was changed in place before the lazy ops "
                    "that read it had run. Call .eval() first."
                )
            sources[id(tensor._value)] = tensor
        elif tensor._call not in calls:
            calls.add(tensor._call)
            pending += [(x, tensor._call.has_run) for x in tensor._call.arguments]

    places: dict[Any, int] = {key: n for n, key in enumerate(sources)}

    def place(tensor: Lazy) -> int:
        return places[(tensor._call, tensor._position) if tensor._call else id(tensor._value)]

    # An evaluation on the way may have settled a tensor that was met earlier.
    for tensor in (x for call in calls for x in call.arguments if x._call is None):
        places.setdefault(id(sources.setdefault(id(tensor._value), tensor)._value), len(places))

    steps = []
    for call in sorted(calls, key=lambda call: call.serial):
        steps.append(
            _Step(call.operation, tuple(map(place, call.arguments)), call.records_gradients)
        )
        for n in range(len(call.operation.outputs)):
            places[call, n] = len(places)
        call.has_run = True
    library, given = goal._library, sources.values()
    operation = _joined(tuple((x.shape, x.dtype) for x in given), tuple(steps), place(goal))
    arrays = [x._value if x._library is library else library.from_numpy(x._value) for x in given]
    return library.call(operation, arrays)[0]


@shared
def _joined(
    forms: tuple[tuple[Shape, DType], ...], steps: tuple[_Step, ...], goal: int
) -> Operation:
    values = [placeholder(*form) for form in forms]
    effects: list[Node] = []
    for operation, arguments, records_gradients in steps:
        graph = operation.graph
        given = {x: values[n] for x, n in zip(graph.inputs, arguments, strict=True)}
        graph = graph.with_results(substitute(graph.results, given))
        values += [y if records_gradients else apply(ops.STOP_GRADIENT, y) for y in graph.outputs]
        effects += graph.effects
    return Operation(Graph(tuple(values[: len(forms)]), (values[goal],), effects=tuple(effects)))


class _LazyLibrary(array_libraries.ArrayLibrary):
    name = "Opwright"
    defers = reports_reads = True

    def describe(self, array: Lazy) -> tuple[Shape, DType]:
        return array.shape, array.dtype

    def settled(self, array: Lazy) -> Array:
        return array.eval()

    def requires_grad(self, array: Lazy) -> bool:
        return False

    def to_numpy(self, array: Lazy) -> NDArray[Any]:
        return array.numpy()

    def from_numpy(self, array: NDArray[Any]) -> Lazy:
        return Lazy(array)

    def call(self, operation: Operation, arrays: Sequence[Array]) -> list[Lazy]:
        call = _Call(operation, arrays)
        results = [Lazy(None, call, n) for n in range(len(operation.outputs))]
        for result in results if current.debugging else ():
            result.eval()
        return results


array_libraries.register(Lazy, _LazyLibrary())
