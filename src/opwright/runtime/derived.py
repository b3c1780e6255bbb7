"""The forms of an operation that other libraries' transforms need. Each is an operation too."""

from dataclasses import replace
from typing import NamedTuple

from opwright.autodiff.reverse import vjp
from opwright.ir import batching
from opwright.ir.graph import Graph, substitute
from opwright.ir.node import placeholder
from opwright.runtime.operation import Backward, Differentiable, Flags, Operation, shared


def floats_of(operation: Operation) -> Flags:
    return tuple(x.is_inexact for x in operation.graph.inputs)


@shared
def batched(operation: Operation, size: int, flags: Flags) -> Operation:
    return Operation(batching.batched(operation.graph, size, flags))


@shared
def without_effects(operation: Operation) -> Operation:
    return Operation(replace(operation.graph, effects=()))


@shared
def gradient(operation: Operation, wanted: Flags, present: Flags) -> Operation:
    """From the inputs and the cotangents that are present, to the wanted gradients."""
    graph = operation.graph
    outputs = [y for y, flag in zip(graph.outputs, present, strict=True) if flag]
    sources = [x for x, flag in zip(graph.inputs, wanted, strict=True) if flag]
    cotangents = [placeholder(y.shape, y.dtype) for y in outputs]
    found = zip(vjp(outputs, cotangents, sources), sources, strict=True)
    return Operation(Graph((*graph.inputs, *cotangents), tuple(g or x.like(0) for g, x in found)))


class Tangent(NamedTuple):
    """The linear map whose transpose is the backward half.

    It takes the saved values and the tangents of the inputs in `moving`, and gives those of the
    tracked outputs.
    """

    split: Differentiable
    batches: tuple[tuple[int, Flags], ...] = ()
    """For each `vmap` around it: the size, and which saved values have that axis."""

    @property
    def moving(self) -> tuple[int, ...]:
        return self.split.backward(self.split.tracked).reaches

    @property
    def operation(self) -> Operation:
        return self._over_batches(_pushed_forward(self.split))

    def transposed(self, present: Flags) -> Backward:
        """For when just the flagged ones among the tracked outputs have cotangents."""
        flags = iter(present)
        half = self.split.backward(tuple(x and next(flags) for x in self.split.tracked))
        return half._replace(operation=self._over_batches(half.operation))

    def _over_batches(self, operation: Operation) -> Operation:
        for size, saved in self.batches:
            linear = (True,) * (len(operation.graph.inputs) - len(saved))
            operation = batched(operation, size, saved + linear)
        return operation


@shared
def _pushed_forward(split: Differentiable) -> Operation:
    graph = split.backward(split.tracked).operation.graph
    saved, cotangents = graph.inputs[: len(split.saved)], graph.inputs[len(split.saved) :]
    tangents = [placeholder(y.shape, y.dtype) for y in graph.outputs]
    found = zip(vjp(graph.outputs, tangents, cotangents), cotangents, strict=True)
    # The backward half is linear in its cotangents, so any values of them serve.
    results = substitute([t or g.like(0) for t, g in found], {g: g.like(0) for g in cotangents})
    return Operation(Graph((*saved, *tangents), tuple(results)))
