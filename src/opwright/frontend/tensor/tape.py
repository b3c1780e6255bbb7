"""Running operations on `Tensor`s at once, and the tape that lets gradients flow back."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from numpy.typing import NDArray

from opwright.cache import Cache
from opwright.errors import GradientError, caller
from opwright.frontend.tensor.placement import device_for, run_on, runner
from opwright.frontend.tensor.probabilities import carried, kind_of
from opwright.frontend.tensor.tensor import Tensor, alias, held_by, on_cpu
from opwright.ir.dtypes import DType, as_dtype
from opwright.ir.graph import Graph
from opwright.ir.node import Node, Shape, placeholder
from opwright.ir.ops import VIEWS, Op
from opwright.runtime import array_libraries
from opwright.runtime.context import current, recording_gradients, setting
from opwright.runtime.devices import copied_to, downloaded
from opwright.runtime.operation import Differentiable, Operation, shared
from opwright.targets.llvm.allocator import empty


class Edge(NamedTuple):
    """Where a tensor's gradient goes: to an output of a recorded operation, or to a leaf."""

    entry: Entry | Leaf
    output: int


class Leaf:
    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return id(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Leaf) and other.tensor is self.tensor


_serials = itertools.count()
_STRIDES, _MOST_WAYS = attrgetter("_strides"), 16

ACCUMULATING = threading.RLock()
"""Held from reading a leaf's `.grad` to replacing it, so that no thread's term is lost."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ACCUMULATING._at_fork_reinit)  # type: ignore[attr-defined]


class Entry:
    home: str | None = None
    """For a move between devices, the one that the gradient goes back to."""

    def __init__(self, split: Differentiable, edges: list[Edge | None], values: Sequence[Tensor]):
        self.split, self.edges, self.serial = split, edges, next(_serials)
        self.line = caller() if current.debugging else None
        # Not the tensors themselves: a saved output would then keep its own entry alive.
        self.saved: list[tuple[Tensor, int]] | None = [
            (alias(values[n]), values[n]._version.count) for n in split.saved
        ]

    def restore(self, *, tracked: bool) -> list[Tensor]:
        if self.saved is None:
            raise GradientError(
                "This graph was freed by an earlier backward pass. Pass retain_graph=True to it."
            )
        for tensor, writes in self.saved:
            if tensor._version.count != writes:
                raise GradientError(
                    f"A tensor of shape {tensor.shape} was changed in place after an operation "
                    "saved it for the backward pass. Change a .clone() of it instead."
                )
        if not tracked:
            return [tensor for tensor, _ in self.saved]
        tensors = [alias(tensor) for tensor, _ in self.saved]
        for position, tensor in zip(self.split.saved, tensors, strict=True):
            output = position - len(self.edges)
            if output < 0:
                tensor._edge = self.edges[position]
            elif self.split.tracked[output]:
                tensor._edge = Edge(self, output)
        return tensors


def run(
    operation: Operation, tensors: Sequence[Tensor], arguments: int | None = None
) -> list[Tensor]:
    """Runs with no tape. A `jit` function says how many of the tensors are its `arguments`."""
    # Counted first, since an interrupt could come between the write and its count.
    for position in operation.symbolic_graph.updates:
        tensors[position]._version.count += 1
    if device := device_for(tensors, operation.symbolic_graph.updates):
        outputs = run_on(device, operation, tensors, arguments)
    else:
        outputs = [on_cpu(*empty(shape, dtype), steps) for shape, dtype, steps in operation.layouts]
        program = operation.program(tuple([tensor._strides for tensor in tensors]))
        program.run([tensor._address for tensor in (*tensors, *outputs)])
    if current.observer:
        current.observer(operation.graph, tensors, outputs)
    return outputs


def call(operation: Operation, tensors: Sequence[Tensor]) -> list[Tensor]:
    edges = [edge_of(tensor) for tensor in tensors] if current.records_gradients else []
    if not any(edges):
        return run(operation, tensors)
    if device := device_for(tensors, operation.symbolic_graph.updates):
        pairs = zip(tensors, edges, strict=True)
        # A number with no gradient stays, since the device has its own copies of those.
        tensors = [moved(x, device) if edge or x.shape else x for x, edge in pairs]
        edges = [edge_of(tensor) for tensor in tensors]
    split = operation.differentiable(tuple([edge is not None for edge in edges]))
    # State is about to be overwritten, but the backward pass needs it as it is now.
    overwritten = set(split.saved).intersection(operation.symbolic_graph.updates)
    before = [private_copy(x) if n in overwritten else x for n, x in enumerate(tensors)]
    outputs = run(split.forward, tensors)
    _record(split, edges, before, outputs)
    return outputs[: len(operation.outputs)]


def _record(
    split: Differentiable, edges: list[Edge | None], inputs: Sequence[Tensor], outputs: list[Tensor]
) -> None:
    entry = Entry(split, edges, [*inputs, *outputs])
    for position, output in enumerate(outputs):
        if split.tracked[position]:
            output._edge = Edge(entry, position)
            if current.kept_outputs is not None:
                current.kept_outputs[output._edge] = private_copy(output)


def private_copy(tensor: Tensor) -> Tensor:
    copy = Tensor(copied_to(tensor.device, held_by(tensor)))
    copy._follows_any_device = tensor._follows_any_device
    return copy


def moved(tensor: Tensor, device: str) -> Tensor:
    """The tensor itself, if it is there already."""
    if tensor.device == device:
        return tensor
    result = Tensor(copied_to(device, held_by(tensor)))
    if current.records_gradients and (edge := edge_of(tensor)):
        entry = Entry(
            _view_operation(tensor.shape, tensor.dtype, ()).differentiable((True,)), [edge], ()
        )
        entry.home, result._edge = tensor.device, Edge(entry, 0)
    if tensor._mark:
        carried(tensor, result, lambda logits: moved(logits, device))
    return result


def edge_of(tensor: Tensor) -> Edge | None:
    if tensor._base is None:
        return Edge(Leaf(tensor), 0) if tensor._is_leaf_with_grad else tensor._edge
    source, steps = tensor._gradient_source
    if source is None or (edge := edge_of(source)) is None:
        return None
    split = _view_operation(source.shape, tensor.dtype, recipe_of(steps)).differentiable((True,))
    return Edge(Entry(split, [edge], ()), 0)


def recipe_of(steps: Sequence[Node]) -> tuple[tuple[Op, Any, Shape], ...]:
    """The steps of a view, in a form that is equal for equal views."""
    return tuple((step.op, step.attr, step.shape) for step in steps if step.op in VIEWS)


@shared
def _view_operation(
    shape: Shape, dtype: DType, steps: tuple[tuple[Op, Any, Shape], ...]
) -> Operation:
    node = base = placeholder(shape, dtype)
    for op, attr, after in steps:
        node = Node(op, (node,), after, dtype, attr)
    operation = Operation(Graph((base,), (node,)))
    operation.name = "view"
    return operation


@shared
def _addition(shape: Shape, dtype: DType) -> Operation:
    a, b = placeholder(shape, dtype), placeholder(shape, dtype)
    return Operation(Graph((a, b), (a + b,)))


def accumulate(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else call(_addition(term.shape, term.dtype), [total, term])[0]


def reachable(starts: Iterable[Edge], stop: Sequence[Edge] = ()) -> set[Entry | Leaf]:
    """Everything behind `starts` on the tape, as far back as `stop`."""
    seen = {start.entry for start in starts}
    pending, ends = list(seen), {edge.entry for edge in stop}
    while pending:
        entry = pending.pop()
        if isinstance(entry, Entry) and entry not in ends:
            fresh = {edge.entry for edge in entry.edges if edge} - seen
            seen |= fresh
            pending += fresh
    return seen


def is_spent(tensor: Tensor) -> bool:
    """Whether a backward pass has freed a part of the graph behind it."""
    behind = reachable(filter(None, [edge_of(tensor)]))
    return any(isinstance(entry, Entry) and entry.saved is None for entry in behind)


def propagate(
    seeds: dict[Edge, Tensor],
    targets: Sequence[Edge] | None,
    *,
    keep: bool,
    record: bool,
    everywhere: bool = False,
) -> dict[Edge, Tensor]:
    """The gradient at each of `targets`, or at every leaf if there are none, or `everywhere`."""
    found = reachable(seeds, targets or ())
    entries = sorted((x for x in found if isinstance(x, Entry)), key=lambda entry: entry.serial)
    if targets is not None:
        ends = {edge.entry for edge in targets}
        useful = set(ends)
        for entry in entries:
            if any(edge and edge.entry in useful for edge in entry.edges):
                useful.add(entry)
        entries = [entry for entry in entries if entry in useful and entry not in ends]

    gradients, nonzero = dict(seeds), set(seeds)
    take = gradients.get if everywhere else gradients.pop
    with recording_gradients(record), setting("forward_line", None):
        for entry in reversed(entries):
            given = [take(Edge(entry, n), None) for n in range(len(entry.split.tracked))]
            cotangents = [tensor for tensor in given if tensor is not None]
            matters = any(Edge(entry, n) in nonzero for n in range(len(given)))
            # A tensor that was overwritten may stem from a graph that has since been freed.
            if not cotangents or (entry.saved is None and not matters):
                continue
            operation, reaches = entry.split.backward(tuple([x is not None for x in given]))
            current.forward_line = entry.line
            results = call(operation, [*entry.restore(tracked=record), *cotangents])
            if not keep and entry.saved:
                entry.saved = None
            for position, result, node in zip(
                reaches, results, operation.symbolic_graph.outputs, strict=True
            ):
                edge = entry.edges[position]
                assert edge is not None
                if matters and not node.is_const(0):
                    nonzero.add(edge)
                result = moved(result, entry.home) if entry.home else result
                gradients[edge] = accumulate(gradients.get(edge), result)
    return gradients


def _device_call(name: str, operation: Operation) -> Callable[[Operation, Any], list[Tensor]]:
    """`call`, for tensors on that device and numbers. It keeps what each kind of call comes to."""
    ways = Cache[Hashable, Any](_MOST_WAYS)

    def quick(_: Operation, tensors: Sequence[Tensor]) -> list[Tensor]:
        if current.observer or current.device:
            return call(operation, tensors)
        edges = list(map(edge_of, tensors)) if current.records_gradients else []
        if not (way := ways.get(key := (*map(_STRIDES, tensors), *map(bool, edges)))):
            if any(edge and x.device != name for x, edge in zip(tensors, edges, strict=False)):
                return call(operation, tensors)
            split = operation.differentiable(tuple(map(bool, edges))) if any(edges) else None
            way = ways.add(
                key, (split, runner(name, split.forward if split else operation, tensors))
            )
        split, start = way
        outputs: list[Tensor] = start(tensors)
        if not split:
            return outputs
        _record(split, edges, tensors, outputs)
        return outputs[: len(operation.outputs)]

    return quick


class _TensorLibrary(array_libraries.ArrayLibrary):
    name = "Opwright"
    reports_reads = True

    def describe(self, array: Tensor) -> tuple[Shape, DType]:
        if array._array is None:
            held_by(array)
        return array.shape, array.dtype

    def requires_grad(self, array: Tensor) -> bool:
        return array.requires_grad

    def facts(self, array: Tensor) -> Any:
        return super().facts(array), kind_of(array)

    def writes_to(self, array: Tensor) -> int:
        return array._version.count

    def to_numpy(self, array: Tensor) -> NDArray[Any]:
        if current.watch:
            current.watch.note_read(array)
        return downloaded(held_by(array))

    def content(self, array: Tensor) -> bytes:
        return downloaded(held_by(array)).tobytes()

    def from_numpy(self, array: NDArray[Any]) -> Tensor:
        tensor = Tensor(array_libraries.addressable(array).view(as_dtype(array.dtype)))
        tensor._follows_any_device = True
        return tensor

    def stub(self, operation: Operation, arrays: Sequence[Tensor]) -> array_libraries.Stub:
        name = device_for(arrays, ())
        is_there = all(x.device == name or not x.shape for x in arrays)
        is_plain = is_there and not (current.device or operation.symbolic_graph.updates)
        how = _device_call(name, operation) if name and is_plain else call
        forms, kinds = [(x.shape, x.dtype, x.device) for x in arrays], set(map(type, arrays))

        def run(*given: Any) -> list[Tensor] | None:
            for x, form in zip(given, forms):  # noqa: B905
                if type(x) not in kinds or x._array is None or (x.shape, x.dtype, x.device) != form:
                    return None
            return how(operation, given)

        return run

    def call(self, operation: Operation, arrays: Sequence[Tensor]) -> list[Tensor]:
        return call(operation, arrays)


TENSORS = _TensorLibrary()
array_libraries.register(Tensor, TENSORS)
