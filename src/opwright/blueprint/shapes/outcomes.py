"""What an op gives for inputs of some shapes and dtypes, found by tracing it. Nothing runs."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opwright.blueprint import limits
from opwright.blueprint.errors import BlueprintError, Code, refusal
from opwright.blueprint.format.entries import CatalogueEntry
from opwright.blueprint.shapes.lengths import EXAMPLE
from opwright.errors import BoundsError, DTypeError, Error, ShapeError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.trace import Trace
from opwright.ir import ops
from opwright.ir.assumptions import Assumptions, active, assuming, estimating
from opwright.ir.convolution import multiplications
from opwright.ir.dtypes import DType
from opwright.ir.graph import ordered
from opwright.ir.node import Node, Shape
from opwright.ir.polynomials import Polynomial
from opwright.runtime.context import setting


class Form(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Outcome(NamedTuple):
    results: tuple[Form, ...]
    flops: int = 0
    bytes: int = 0
    core_ops: int = 0
    has_effects: bool = False
    written: tuple[str, ...] = ()
    """The ports whose arrays a foreign function changed."""
    digest: str = ""
    """Of the graph of a user's op."""


class _BoundedTrace(Trace):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.values = 0

    def wrap(self, node: Node, *, weak: bool = False) -> Tensor:
        self.values += 1
        if self.values > limits.NODE_CORE_OPS:
            message = f"It takes more than {limits.NODE_CORE_OPS:,} core ops."
            raise BlueprintError("limit", None, message)
        return super().wrap(node, weak=weak)


def outcome(entry: CatalogueEntry, arguments: Mapping[str, Any]) -> Outcome:
    """`arguments` has a `Form` for each array."""
    # As text, 1 differs from 1.0 and from True.
    kinds = repr([x for x in arguments.values() if type(x) is not Form])
    try:
        found, solved = _traced(entry, tuple(arguments.items()), kinds)
    except BlueprintError:
        raise
    except Exception as error:  # Options come from anywhere, and so does a user's op.
        raise refusal(code_of(error), None, text_of(error)) from error
    if active.assumptions:
        active.assumptions.solved |= solved
    return found


def code_of(error: Exception) -> Code:
    if isinstance(error, ShapeError | BoundsError):
        return "shape"
    return "dtype" if isinstance(error, DTypeError) else "option"


def text_of(error: Exception) -> str:
    return error.message if isinstance(error, Error) else f"{type(error).__name__}: {error}"


@functools.lru_cache(maxsize=1 << 14)
def _traced(
    entry: CatalogueEntry, arguments: tuple[tuple[str, Any], ...], kinds: str
) -> tuple[Outcome, dict[int, Polynomial]]:
    """With the symbols that it has fixed."""
    trace, assumptions = _BoundedTrace(entry.name), Assumptions(EXAMPLE, is_exact=True)

    def stand_in(value: Any) -> Any:
        if type(value) is Form:
            return trace.input(*value)
        return tuple(map(stand_in, value)) if type(value) is tuple else value

    given = {name: stand_in(value) for name, value in arguments}
    with setting("autocast", None), assuming(assumptions):
        results = trace.run(entry.call, (given,), {}, gradients=True).nodes
        with estimating():
            return _summary(entry, trace, results), assumptions.solved


def _summary(entry: CatalogueEntry, trace: Trace, results: Sequence[Node]) -> Outcome:
    nodes = ordered([*results, *trace.effects])
    forms = tuple(Form(x.shape, x.dtype) for x in results)
    is_view = all(x.op is ops.INPUT or x.op in ops.VIEWS for x in nodes)
    read = [Form(x.shape, x.dtype) for x in nodes if x.op is ops.INPUT]
    moved = 0 if is_view else sum(x.bytes for x in (*read, *forms))
    digest = trace.graph(results).digest() if entry.is_users else ""
    return Outcome(forms, _flops(nodes), moved, len(nodes), bool(trace.effects), digest=digest)


def _flops(nodes: list[Node]) -> int:
    """A transcendental function counts as one operation, and an FFT as 5 n log n."""
    total = 0
    for node in nodes:
        if node.op is ops.LOOP:
            total += node.attr.iterations * _flops(ordered(node.attr.body.results))
        elif node.op in ops.PRODUCTS:
            total += 2 * multiplications(node)
        elif node.op is ops.FFT:
            length = max(x.shape[node.attr.axis] for x in (node, *node.inputs))
            total += 5 * node.size * (length - 1).bit_length()
        elif node.op in (ops.REDUCE, ops.CUMSUM) and node.is_inexact:
            total += node.inputs[0].size
        elif node.op.elementwise and node.op.cost and node.inputs[-1].is_inexact:
            total += node.size * (node.op not in (ops.CAST, ops.WHERE))
    return total
