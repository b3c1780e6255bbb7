"""`summary`: a table of a model's layers."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from opwright.errors import DTypeError, TraceError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import leaves
from opwright.frontend.tracing.state import StatefulTrace
from opwright.ir.node import Shape
from opwright.nn.module import Module
from opwright.runtime import generator
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import no_grad

Shapes = dict[str, list[Shape]]
"""For the name of each module that was called, the shapes of what it first returned."""


class Row(NamedTuple):
    name: str
    kind: str
    output_shapes: list[Shape]
    parameters: int
    """Its own, without those of its children or those that an earlier row has counted."""


@dataclass(frozen=True, repr=False)
class Summary:
    layers: list[Row]
    trainable: int
    frozen: int
    bytes: int
    """Of the parameters and the buffers."""

    @property
    def parameters(self) -> int:
        return self.trainable + self.frozen

    def __repr__(self) -> str:
        table = [("Layer", "Type", "Output shape", "Parameters")]
        for name, kind, shapes, count in self.layers:
            outputs = ", ".join(map(str, shapes)) or "-"
            table.append((name or "(model)", kind, outputs, f"{count:,}" if count else "-"))
        a, b, c, d = (max(map(len, column)) for column in zip(*table, strict=True))
        head, *body = (f"{w:{a}}  {x:{b}}  {y:{c}}  {z:>{d}}" for w, x, y, z in table)
        totals = (
            f"{self.parameters:,} parameters: {self.trainable:,} trainable, {self.frozen:,} frozen",
            f"{self.bytes:,} bytes of parameters and buffers",
        )
        return "\n".join([head, "-" * len(head), *body, "-" * len(head), *totals])


def summary(module: Module, *example_inputs: Any) -> Summary:
    """Each layer's output shapes for these inputs, and its parameters. The model is unchanged."""
    if not isinstance(module, Module):
        raise DTypeError(f"summary needs an opwright.nn.Module, not {type(module).__name__}.")
    shapes = _output_shapes(module, example_inputs) if example_inputs else {}
    rows: list[Row] = []
    counted: set[Tensor] = set()
    for name, layer in module.named_modules():
        fresh = set(layer.parameters(recurse=False)) - counted
        counted |= fresh
        rows.append(Row(name, type(layer).__name__, shapes.get(name, []), _elements(fresh)))
    trainable = _elements(x for x in counted if x.requires_grad)
    size = sum(x.size * x.dtype.itemsize for x in (*counted, *module.buffers()))
    return Summary(rows, trainable, _elements(counted) - trainable, size)


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(x.size for x in tensors)


@no_grad()
def _output_shapes(module: Module, inputs: tuple[Any, ...]) -> Shapes:
    """From a copy, since `forward` may change attributes. Tracing it computes nothing."""
    twin = copy.deepcopy(module, {id(x): x for x in (*module.parameters(), *module.buffers())})
    shapes = _watch(twin)
    try:
        StatefulTrace("summary").run(twin, copy.deepcopy(inputs), {}, gradients=False)
    except TraceError:
        # It reads its tensors' values, so it has to run, on tensors of its own.
        twin, position = copy.deepcopy(module), generator.get_rng_state()
        shapes = _watch(twin)
        try:
            twin(*copy.deepcopy(inputs))
        finally:
            generator.set_rng_state(position)
    return shapes


def _watch(module: Module) -> Shapes:
    """Fills in as the module is called."""
    shapes: Shapes = {}

    def recording(name: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = forward(*args, **kwargs)
            shapes.setdefault(name, [tuple(x.shape) for x in leaves(result) if library_of(x)])
            return result

        return call

    for name, layer in module.named_modules():
        vars(layer)["forward"] = recording(name, layer.forward)
    return shapes
