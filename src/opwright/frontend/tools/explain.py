"""`explain`: the kernels that a call would run, and why they are not fewer."""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from types import MethodType
from typing import Any, NamedTuple, cast

from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Action, Launch
from opwright.compiler.schedule.plan import Plan, Repeat, Routine, SharedLaunch, TileLaunch
from opwright.compiler.schedule.planner import make_plan
from opwright.errors import ArgumentError, Origin
from opwright.extras import extra
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.jit import Jitted
from opwright.frontend.tracing.primitive import Primitive
from opwright.frontend.tracing.traced import converted
from opwright.ir.dtypes import is_inexact
from opwright.ir.graph import Graph
from opwright.ir.loops import TileLoop
from opwright.ir.node import Node
from opwright.ir.strides import Strides, contiguous
from opwright.runtime.devices import target_named
from opwright.runtime.operation import Flags, Operation
from opwright.runtime.stages import Handover
from opwright.targets.llvm import steps
from opwright.targets.llvm.target import Llvm
from opwright.targets.steps import KernelStep, Planned, Steps, flattened
from opwright.targets.target import Source, Target

_LINES_SHOWN = 3


@dataclass
class KernelReport:
    phase: str
    """"forward" or "backward"."""
    kind: str
    bytes: int
    """Read from and written to memory, counting each element once."""
    flops: int
    lines: list[str]
    """The source lines that it computes, as "file:line: text"."""
    reasons: list[str]
    """Why it is not fused with the kernels whose results it reads."""
    repeats: int
    """How often the loops around it run it. `bytes` and `flops` count every run.

    It is 0 for a fallback, which runs only for rare values such as infinities.
    """
    _action: Action = field(repr=False)
    _source: Source | None = field(repr=False, default=None)
    _target: str = field(repr=False, default="cpu")
    programs: int = 0
    """Of each launch on a GPU. A library's has none."""

    @cached_property
    def source(self) -> str:
        """Its LLVM IR, Triton or OpenCL C. What a library does, such as a sort, has none."""
        if isinstance(self._action, Launch) and self._target == "cpu":
            return steps.source(self._action, Llvm())
        return self._source.text if self._source else ""

    def assembly(self, arch: str = "sm_90") -> str:
        """A Triton kernel as PTX, or as AMD's assembly for a name like "gfx942". Needs no GPU."""
        return str(self._toolchain().assembly(self._source, arch))

    def resources(self, arch: str = "sm_90") -> Any:
        """A Triton kernel's `.registers` for each thread, its `.spills` and its `.shared_bytes`."""
        return self._toolchain().resources(self._source, arch)

    def _toolchain(self) -> Any:
        if not self._source or self._target != "triton":
            raise ArgumentError(f"The kernel '{self.kind}' is not written in Triton.")
        return extra("opwright.targets.triton.toolchain", "gpu", "Compiling for a GPU")


class LeftOp(NamedTuple):
    """An op that PyTorch runs between our kernels."""

    name: str
    reason: str
    line: str


@dataclass
class Report:
    name: str
    kernels: list[KernelReport]
    arena_bytes: int
    """Memory for the values that pass between kernels."""
    left_to_pytorch: list[LeftOp] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why wide values are stored, and which loops skip tiles."""
    least_bytes: int = 0
    """For each pass to read the inputs and write its results, and to read their gradients."""

    @property
    def launches(self) -> int:
        """How many times a kernel is started."""
        return sum(kernel.repeats for kernel in self.kernels)

    @property
    def bytes(self) -> int:
        """Of all its kernels."""
        return sum(kernel.bytes for kernel in self.kernels)

    def __str__(self) -> str:
        on_grid = any(kernel._target != "cpu" for kernel in self.kernels)
        rows = [("#", "phase", "kernel", *["programs"] * on_grid, "bytes", "flops", "lines")]
        notes = []
        for n, kernel in enumerate(self.kernels):
            counts = [str(kernel.programs or "")] * on_grid
            counts += [rounded(kernel.bytes, "B"), rounded(kernel.flops, "")]
            often = {0: "fallback: ", 1: ""}.get(kernel.repeats, f"{kernel.repeats} times ")
            kind = often + kernel.kind
            rows.append((str(n), kernel.phase, kind, *counts, brief(kernel._action.origins)))
            notes += [f"Kernel {n} is {reason}." for reason in kernel.reasons]
        for (name, reason, line), times in Counter(self.left_to_pytorch).items():
            often = f" {times} times" * (times > 1)
            notes.append(f"{name} is left to PyTorch{often}, because {reason}: {line}")
        count = f"{len(self.kernels)} kernel" + "s" * (len(self.kernels) != 1)
        title = f"{self.name}: {count}, {rounded(self.arena_bytes, 'B')} of temporaries"
        if on_grid:
            moved, least = (rounded(x, "B") for x in (self.bytes, self.least_bytes))
            launches = f"{self.launches} launch" + "es" * (self.launches != 1)
            title += f"\n{launches}, {moved} moved, beside {least} for its inputs and results alone"
        return "\n".join([title, *table(rows), *notes, *dict.fromkeys(self.notes)])

    __repr__ = __str__


def explain(
    fn: Callable[..., Any], *args: Any, backward: bool = False, target: str = "cpu", **kwargs: Any
) -> Report:
    """Plans `fn(*args, **kwargs)` without running it.

    With `backward`, the gradient's kernels follow: for the arrays that require a gradient or, if
    none does, for every float array.
    """
    chosen = target_named(target)
    if isinstance(method := getattr(fn, "__func__", None), Primitive | Jitted):
        fn, args = method, (cast(MethodType, fn).__self__, *args)
    # A module from `from_torch` is explained by the primitive that is its forward.
    fn = getattr(getattr(fn, "__dict__", {}).get("forward"), "primitive", fn)
    compiled = fn if isinstance(fn, Primitive | Jitted) else Jitted(fn)
    call = Arguments(compiled.signature, args, kwargs)
    report, stages = Report(compiled.signature.name, [], 0), None
    if isinstance(compiled, Primitive):
        assumed = backward and not any(call.gradient_flags()[0])
        call = compiled.sorted(
            args, kwargs, ((True,) * len(call.values), True) if assumed else None
        )
        traced, found = compiled.bound(call, fused=True)  # type: ignore[misc]
        for n in traced.captures:
            call.add(found[n])
        tensors, stages = converted(call, TENSORS), traced.stages
        operation = None if stages else traced.operation
    else:
        variant, (tensors, _) = compiled.prepare(call, runs_eagerly=False)  # type: ignore[misc]
        operation = variant.operation
    given = [*zip(call.values, call.libraries, strict=True)]
    given += [(state, TENSORS) for state in tensors[len(given) :]]
    wanted = [
        backward and bool(library and library.requires_grad(value)) for value, library in given
    ]
    if backward and not any(wanted):
        wanted = [
            bool(library) and is_inexact(x.dtype)
            for (_, library), x in zip(given, tensors, strict=True)
        ]
    known = dict(enumerate(zip((x._strides for x in tensors), wanted, strict=True)))
    for work, reads, *_ in stages.stages if stages else [(operation, None)]:
        if isinstance(work, Handover):
            report.left_to_pytorch.append(LeftOp(work.name, work.reason, str(work.origin)))
        else:
            assert work
            _add_operation(report, work, reads, known, backward, chosen)
    return report


def _add_operation(
    report: Report,
    operation: Operation,
    reads: list[int] | None,
    known: dict[int, tuple[Strides, bool]],
    backward: bool,
    target: Target,
) -> None:
    """`known` has the strides of the call's own inputs, and whether they want gradients."""
    inputs = operation.graph.inputs
    pairs = zip(range(len(inputs)) if reads is None else reads, inputs, strict=True)
    facts = [known.get(n, (contiguous(x.shape), x.is_inexact)) for n, x in pairs]
    strides, wanted = [x for x, _ in facts], tuple(flag for _, flag in facts)
    graph = operation.graph
    given = [_stored_bytes(x, steps) for x, steps in zip(inputs, strides, strict=True)]
    results = sum(y.size * y.dtype.itemsize for y in (*graph.outputs, *graph.updates.values()))
    gradients = sum(x.size * x.dtype.itemsize for x in compress(inputs, wanted))
    report.least_bytes += (sum(given) + results) * (1 + backward) + gradients * backward
    graphs = {"forward": (graph, strides)}
    for phase, (graph, layouts) in (
        _both_ways(operation, wanted, strides) if backward else graphs
    ).items():
        _add_kernels(report, phase, graph, layouts, target)


def _stored_bytes(x: Node, strides: Strides) -> int:
    lengths = (n for n, stride in zip(x.shape, strides, strict=True) if stride)
    return math.prod(lengths) * x.dtype.itemsize


def _add_kernels(
    report: Report, phase: str, graph: Graph, strides: list[Strides], target: Target
) -> None:
    plan = make_plan(graph, strides, target.traits)
    planned, first = Planned(graph, plan, strides, target), len(report.kernels)
    report.arena_bytes = max(report.arena_bytes, planned.plan.arena_bytes)
    report.notes += planned.plan.notes
    _report(phase, planned.plan, 1, report.kernels)
    if isinstance(target, Llvm):
        return
    found = Steps(planned)
    report.arena_bytes = max(report.arena_bytes, found.arena_bytes)
    for kernel, (step, launches) in zip(
        report.kernels[first:], flattened(found.steps), strict=True
    ):
        kernel._target, kernel.repeats = target.name, launches
        if isinstance(step, KernelStep):
            kernel._source, kernel.programs = step.source, step.programs
        else:
            kernel.kind += f" {target.library}"


def _both_ways(
    operation: Operation, wanted: Flags, strides: list[Strides]
) -> dict[str, tuple[Graph, list[Strides]]]:
    split = operation.differentiable(wanted)
    present = tuple(flag and n < len(operation.outputs) for n, flag in enumerate(split.tracked))
    graph = split.backward(present).operation.graph
    known = [*strides, *(contiguous(shape) for shape, _ in split.forward.outputs)]
    cotangents = [contiguous(node.shape) for node in graph.inputs[len(split.saved) :]]
    return {
        "forward": (split.forward.graph, strides),
        "backward": (graph, [*(known[n] for n in split.saved), *cotangents]),
    }


def _report(phase: str, plan: Plan, repeats: int, kernels: list[KernelReport]) -> None:
    """Appends the plan's kernels, with those of a loop in the loop's place."""
    numbers: list[int] = []
    for action in plan.actions:
        if isinstance(action, Repeat):
            spec = action.call.node.attr
            is_fallback = isinstance(spec, TileLoop) and spec.is_fallback
            _report(phase, action.body, 0 if is_fallback else repeats * spec.iterations, kernels)
        else:
            obstacles = sorted(action.obstacles.items())
            reasons = [f"apart from {numbers[n]} because {why}" for n, why in obstacles]
            lines = [str(origin) for origin in action.origins]
            counts = (action.bytes * repeats, action.flops * repeats)
            kernels.append(
                KernelReport(phase, kind_of(action), *counts, lines, reasons, repeats, action)
            )
        numbers.append(len(kernels) - 1)


def kind_of(launch: Action) -> str:
    if isinstance(launch, Routine):
        return str(launch.call.node.op)
    if isinstance(launch, Repeat):
        return f"{launch.call.node.attr.iterations} times {len(launch.body.actions)} kernels"
    if isinstance(launch, TileLaunch):
        spec, products = launch.call.node.attr, launch.products
        return f"tiles {'x'.join(map(str, spec.counts))}, {products} matmul" + "s" * (products != 1)
    if isinstance(launch, SharedLaunch):
        kinds = Counter(map(kind_of, launch.members))
        return "; ".join(f"{n} of " * (n > 1) + kind for kind, n in kinds.items())
    assert isinstance(launch, Launch)
    if product := launch.product:
        sizes = "x".join(map(str, (*product.batch, product.rows, product.depth, product.columns)))
        name = "grouped " * bool(product.bounds) + "matmul"
        return (
            "prologue + " * any(launch.prologues)
            + f"{name} {sizes}"
            + " + epilogue" * (not launch.stores_product_only and not launch.stores_rounded_product)
        )
    found = [node.op for node in launch.kernel.nodes]
    parts = [f"{'scatter' if launch.rows_in_order else 'rows'} {launch.rows}x{launch.width}"]
    for op, name in ((k.REDUCE_ROW, "row"), (k.REDUCE_COLUMN, "column")):
        if count := found.count(op):
            parts.append(f"{count} {name} reduction" + "s" * (count > 1))
    return ", ".join(parts)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def brief(origins: Sequence[Origin]) -> str:
    places = [f"{os.path.basename(origin.file)}:{origin.line}" for origin in origins]
    more = len(places) - _LINES_SHOWN
    return " ".join(places[:_LINES_SHOWN]) + f" (+{more})" * (more > 0)


def rounded(count: float, unit: str) -> str:
    for prefix in ("", "k", "M", "G"):
        if count < 999.5:
            return f"{count:.3g} {prefix}{unit}".rstrip()
        count /= 1000
    return f"{count:.3g} T{unit}"
