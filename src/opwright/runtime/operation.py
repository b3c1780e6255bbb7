"""A traced graph, with the programs and the derivatives that have been made from it."""

import typing
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple, TypeVar

from opwright.autodiff.reverse import varying, vjp
from opwright.cache import Cache
from opwright.compiler.graph.components import is_unrolled
from opwright.compiler.graph.fma import place_fmas
from opwright.compiler.graph.wide.chains import recomputed
from opwright.compiler.schedule.plan import Plan
from opwright.compiler.schedule.planner import make_plan
from opwright.compiler.traits import Traits
from opwright.ir import build, dtypes, ops
from opwright.ir.build import without_reshapes
from opwright.ir.dtypes import DType
from opwright.ir.formulas import with_better_formulas
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.loops import all_nodes
from opwright.ir.node import Bundle, Node, Shape, cast, placeholder
from opwright.ir.sizes import is_symbolic
from opwright.ir.strides import Strides, contiguous
from opwright.runtime.context import collector_paused, current, unwatched
from opwright.runtime.debug import EvaluatedProgram
from opwright.runtime.on_device import DeviceProgram
from opwright.runtime.plan_cache import PlanEntry
from opwright.targets.device import Device
from opwright.targets.llvm.program import Program
from opwright.targets.llvm.target import Llvm
from opwright.targets.reference.portable import Portable

Flags = tuple[bool, ...]
Form = tuple[Shape, DType]

_MOST_LAYOUTS = 256
_TINY = 1 << 14
"""Elements in all of a graph, whose reductions are then quicker to repeat than to hand over."""
_MOST_SHARED = 1024
_Maker = TypeVar("_Maker", bound=Callable[..., Any])


class Operation:
    name = "operation"
    """What another library's profiler calls it."""
    stub: Any = None
    calls = 0
    """PyTorch's bridge keeps these two, for a way to run it again with fewer questions."""

    @collector_paused()
    def __init__(self, graph: Graph) -> None:
        self.graph = self.symbolic_graph = place_fmas(with_better_formulas(graph))
        """The second may have symbolic sizes, and is enough for whatever does not ask for those."""
        self._take_forms(
            *([(x.shape, x.dtype) for x in xs] for xs in (graph.inputs, graph.outputs))
        )

    def _take_forms(self, inputs: list[Form], outputs: list[Form]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.layouts = [(shape, dtype, contiguous(shape)) for shape, dtype in outputs]
        # By device and strides. A window on a growing array has new strides on every call.
        self._programs = Cache[Hashable, Any](_MOST_LAYOUTS)
        self._differentiable: dict[Flags, Differentiable] = {}

    def plan(self, strides: Sequence[Strides], traits: Traits) -> Plan:
        entry = PlanEntry(self.graph, strides, traits)
        if not (plan := entry.read()):
            entry.write(plan := make_plan(self.graph, strides, traits))
        return typing.cast(Plan, plan)

    def program(self, strides: tuple[Strides, ...]) -> Program | EvaluatedProgram:
        if current.debugging or current.portable:
            return EvaluatedProgram(self.graph, strides)
        if (program := self._programs.get(strides)) is None:
            with collector_paused(), unwatched():
                program = Program(self.plan(strides, Llvm().traits))
            self._programs.add(strides, program)
        return program

    def program_on(self, device: Device, strides: tuple[Strides, ...]) -> DeviceProgram:
        if (program := self._programs.get((device, strides))) is None:
            program = DeviceProgram(
                self.graph, self.plan(strides, device.target.traits), strides, device
            )
            self._programs.add((device, strides), program)
        return program

    @cached_property
    def portable(self) -> Portable:
        return Portable(self.graph)

    def differentiable(self, wanted: Flags) -> "Differentiable":
        """The form to run when the flagged inputs need gradients."""
        if wanted not in self._differentiable:
            self._differentiable[wanted] = split = self._split(wanted)
            split.forward.name = self.name
        return self._differentiable[wanted]

    def _split(self, wanted: Flags) -> "Differentiable":
        return Differentiable(self.graph, wanted)


class Backward(NamedTuple):
    operation: Operation
    """Takes the saved values, then the cotangents that are present."""
    reaches: tuple[int, ...]
    """For each of its outputs, the forward input whose gradient it is."""


class Cut(NamedTuple):
    """A forward half, and those of its values that the backward half is handed."""

    whole: Graph
    """Its effects are those values."""
    saved: tuple[int, ...]
    wanted: list[int]

    def backward(self, present: Flags) -> Backward:
        graph = self.whole
        outputs = [node for node, flag in zip(graph.outputs, present, strict=True) if flag]
        cotangents, gradients = _gradients(graph, outputs, self.wanted)
        given = [*graph.inputs, *graph.outputs]
        saved = [placeholder(given[n].shape, given[n].dtype) for n in self.saved]
        standing_in = zip(graph.effects, saved, strict=True)
        replacements = {x: cast(build.reshape(y, x.shape), x.dtype) for x, y in standing_in}
        results = substitute(list(gradients.values()), replacements)
        return Backward(Operation(Graph((*saved, *cotangents), tuple(results))), tuple(gradients))


def _gradients(
    graph: Graph, outputs: Sequence[Node], wanted: Sequence[int]
) -> tuple[list[Node], dict[int, Node]]:
    cotangents = [placeholder(node.shape, node.dtype) for node in outputs]
    found = vjp(outputs, cotangents, [graph.inputs[n] for n in wanted])
    return cotangents, {n: node for n, node in zip(wanted, found, strict=True) if node}


class Differentiable:
    """An operation split into a forward and a backward half.

    The backward half recomputes elementwise values, but is handed the results of reductions,
    matmuls and loops. The forward half returns those as extra outputs. They are differentiable like
    any other output, which is all that higher derivatives need.
    """

    @collector_paused()
    def __init__(self, graph: Graph, wanted: Flags) -> None:
        chosen = [n for n, flag in enumerate(wanted) if flag]
        nodes = ordered(graph.outputs)
        active = varying(nodes, (graph.inputs[n] for n in chosen))
        # A loop's history is among its results, though nothing but its gradient uses that.
        nodes = ordered([*nodes, *(y for x in nodes if isinstance(x, Bundle) for y in x.results)])
        costly = {node for node in nodes if _is_costly(node)}
        costly -= recomputed(graph.outputs, costly)
        if not any(is_symbolic(x.size) for x in nodes) and sum(x.size for x in nodes) < _TINY:
            costly = {node for node in costly if node.op is not ops.REDUCE}
        _, gradients = _gradients(graph, [x for x in graph.outputs if x in active], chosen)
        needed = set(ordered(gradients.values(), stop=costly))

        # A 16-bit value is saved as it was computed. A sum of squares would not even fit.
        outputs = enumerate(graph.outputs, len(graph.inputs))
        places = {without_reshapes(y): n for n, y in outputs if y.dtype not in dtypes.HALF_FLOATS}
        extra = [x for x in nodes if x in costly and x in needed and x not in places]
        results = (*graph.outputs, *(cast(x, dtypes.widened(x.dtype)) for x in extra))
        self.forward = Operation(replace(graph, outputs=results))
        self.tracked = tuple(node in active for node in (*graph.outputs, *extra))
        """Which outputs of `forward` carry a gradient."""

        places |= {x: n for n, x in enumerate(extra, len(graph.inputs) + len(graph.outputs))}
        saved = {x: n for n, x in enumerate(graph.inputs) if x in needed}
        saved |= {x: n for x, n in places.items() if x in costly and x in needed}
        self.saved = tuple(saved.values())
        """What `backward` needs, by position among the inputs and then the outputs of `forward`."""
        self.cut = Cut(Graph(graph.inputs, results, effects=tuple(saved)), self.saved, chosen)
        self._backward: dict[Flags, Backward] = {}

    def backward(self, present: Flags) -> Backward:
        """The backward half for when just the flagged outputs have cotangents."""
        if present not in self._backward:
            self._backward[present] = half = self._derived(present)
            half.operation.name = f"{self.forward.name}_backward"
        return self._backward[present]

    def _derived(self, present: Flags) -> Backward:
        return self.cut.backward(present)


def _is_costly(node: Node) -> bool:
    if node.op is ops.REDUCE:
        return not is_unrolled(node)
    if node.op is ops.RESULT:
        return node.inputs[0].op is ops.LOOP
    # A live value is cheap, but may have changed by the time of the backward pass.
    return node.op in (*ops.PRODUCTS, *ops.SCATTERS, ops.ARGSORT, ops.FFT, ops.LIVE)


@lru_cache(_MOST_SHARED)
def _made(make: Callable[..., Any], *recipe: Hashable) -> Any:
    return make(*recipe)


def shared(make: _Maker) -> _Maker:
    """For a function that builds operations. All of them share one cache, by their arguments."""
    return typing.cast(_Maker, partial(_made, make))


@dataclass(frozen=True)
class _Content:
    key: Hashable
    graph: Graph = field(compare=False)


@shared
def _operation(content: _Content) -> Operation:
    return Operation(content.graph)


def operation_for(graph: Graph) -> Operation:
    """The same object for equal graphs that come from the same lines."""
    lines = tuple(node.origin for node in all_nodes(graph))
    return _operation(_Content((graph.digest(), lines), graph))
