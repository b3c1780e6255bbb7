"""One trace of a primitive, and how it runs on a call's arrays."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.autodiff.reverse import varying
from opwright.errors import TraceError, UnfusableError
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.outside.guard import Found, Guard
from opwright.frontend.tracing.results import Result, Viewed, perform
from opwright.frontend.tracing.trace import Trace
from opwright.ir import ops
from opwright.ir.assumptions import Values
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, apply
from opwright.runtime.array_libraries import (
    ArrayLibrary,
    common_library,
    library_for,
    library_of,
    readable_or_blank,
)
from opwright.runtime.devices import made_on
from opwright.runtime.operation import Operation
from opwright.runtime.stages import Handover, Stages


class OverlapError(UnfusableError):
    """This call's tensors share memory in a way that the trace did not see. Nothing has run."""


class Traced:
    guard: Guard | None = None
    operation: Any
    """An `Operation` or, if the sizes are symbolic, a `SymbolicGraph`."""
    calls = 0
    stages: Stages | None = None
    """It takes the place of `operation` if some ops are left to PyTorch."""

    def __init__(
        self, trace: Trace, result: Result, operation_for: Callable[[Graph], Any] = Operation
    ) -> None:
        if not (result.nodes or trace.runs_on_torch):
            raise TraceError(f"The primitive {trace.name} must return an array.")
        self._library = trace.runs_on_torch or TENSORS
        """For a call with no array among its arguments."""
        self.result, self.draws, self.device = result, trace.draws, trace.device
        self.captures, self.deferred = [x.position for x in trace.captures], trace.deferred
        stand_ins = [*trace.arguments, *(x.stand_in for x in trace.captures)]
        first = 0 if trace.runs_on_torch else len(trace.arguments)
        changed = {
            n: x for n, x in enumerate(stand_ins) if n >= first and x._node is not trace.inputs[n]
        }
        self.written = {n: id(x) in trace.tracked_writes for n, x in changed.items()}
        """The inputs that PyTorch code writes to, each with whether gradients follow that."""
        self.is_plain = not (self.captures or self.deferred or self.written)
        updates = [
            x._node if self.written[n] else apply(ops.STOP_GRADIENT, x._node)
            for n, x in changed.items()
        ]
        for_later = [node for _, arguments in self.deferred for node in arguments.nodes]
        graph = trace.graph([*result.nodes, *updates, *for_later])
        shown = [*for_later, *result.nodes] if trace.runs_on_torch else for_later
        cuts = _on_gradients_way(trace, graph, shown) if trace.shows_gradients else []
        stored = [x for _, arguments in self.deferred for x in arguments.paths]
        self._views = _views_among(result.paths, stored) if trace.runs_on_torch else {}
        if trace.handovers or cuts:
            self.stages = Stages(graph, trace.handovers, cuts)
        else:
            self.operation = operation_for(graph)
        for work in [x.work for x in self.stages.stages] if self.stages else [self.operation]:
            if not isinstance(work, Handover):
                work.name = trace.name

    def at(self, values: Values) -> "Traced":
        """For these values of its symbols."""
        sized = copy.copy(self)
        if self.stages:
            sized.stages = self.stages.at(values)
        else:
            sized.operation = self.operation.at(values)
        return sized

    def bind(self, call: Arguments) -> Found | None:
        return self.guard.check(call) if self.guard else ()

    def run(self, call: Arguments, found: Found) -> Any:
        if not self.is_plain:
            targets = self._add_captured(call, found)
        library, arrays = in_one_library(call, self._library)
        if self.draws:
            arrays.append(library.take_keys(self.draws, arrays))
        if self.stages:
            outputs: Any = self.stages.run(library, arrays)
        elif self.device:
            outputs = made_on(self.device, lambda: library.call(self.operation, arrays))
        else:
            outputs = library.call(self.operation, arrays)
        if not self.is_plain:
            extras = outputs[len(self.result.nodes) :]
            for target, is_tracked, value in zip(
                targets, self.written.values(), extras, strict=False
            ):
                library_for(target).overwrite(target, value, is_tracked)
            stored = list(extras[len(targets) :])
            for n, view in self._views.items():
                y = outputs[view.position]
                stored[n] = view.of(y) if view.steps else y
            perform(self.deferred, stored, found)
        return self.result.fill(outputs, found)

    def _add_captured(self, call: Arguments, found: Found) -> list[Any]:
        """Completes the call's values, and returns those that are to be overwritten."""
        count, values = len(call.values), [*call.values, *(found[n] for n in self.captures)]
        if targets := [values[n] for n in self.written]:
            others = [x for n, x in enumerate(values) if n not in self.written]
            if (copies := library_for(targets[0]).overwriting(targets, others)) is None:
                cause = "writes to a tensor whose memory it also reaches through another"
                raise OverlapError(call.signature.name, cause)
            for n, private in zip(self.written, copies, strict=True):
                values[n] = private
            call.values[:] = values[:count]
        given = [library for library in call.libraries if library]
        first = next(
            (library for library in given if not library.yields),
            given[0] if given else self._library,
        )
        is_on_cpu = first is not TENSORS or all(
            getattr(x, "device", "cpu") == "cpu" for x in call.values
        )
        for value in values[count:]:
            # Unless it needs a gradient, a captured array goes with any library and device.
            library = library_of(value)
            is_apart = library is not first or not (is_on_cpu or value.device != "cpu")
            if library and is_apart and not library.requires_grad(value):
                value = library.to_numpy(value)
                value = value if given else first.from_numpy(value)
            call.add(value)
        return targets


def _views_among(results: list[Sequence[Any]], stored: list[Sequence[Any]]) -> dict[int, Viewed]:
    """By position, the stored tensors that share a result's memory, such as a detached state."""
    return {
        n: Viewed(position, path[len(start) :])
        for n, path in enumerate(stored)
        for position, start in enumerate(results)
        if path[: len(start)] == start
    }


def _on_gradients_way(trace: Trace, graph: Graph, stored: list[Node]) -> list[Node]:
    """Those that other results are computed from. The caller may ask for their gradients."""
    if not stored or (trace.runs_on_torch and not trace.runs_on_torch.is_recording()):
        return []
    later = [*graph.outputs, *(x for handover in trace.handovers for x in handover.inputs)]
    nodes = ordered(later)
    tracked = varying(nodes, {x for x in nodes if x.op is ops.INPUT} - (trace.untracked or set()))
    used = {x for node in nodes if node in tracked for x in node.inputs}
    return [
        x for x in dict.fromkeys(stored) if x in used and x in tracked and x.op is not ops.INPUT
    ]


def in_one_library(
    call: Arguments, default: ArrayLibrary = TENSORS
) -> tuple[ArrayLibrary, list[Any]]:
    """The library whose arrays the call returns, and all its run-time values as such arrays."""
    libraries = call.libraries
    if libraries and libraries[0] and libraries.count(libraries[0]) == len(libraries):
        return libraries[0], call.values
    if deferring := next((library for library in libraries if library and library.defers), None):
        return deferring, [
            x if library else np.array(x) for x, library in zip(call.values, libraries, strict=True)
        ]
    chosen = common_library(
        call.signature.name, [library for library in libraries if library], default
    )
    pairs = zip(call.values, libraries, strict=True)
    tracked = any(library is chosen and chosen.requires_grad(value) for value, library in pairs)
    return chosen, converted(call, chosen, private=tracked)


def converted(call: Arguments, target: ArrayLibrary, *, private: bool = False) -> list[Any]:
    """A backward pass needs `private` copies, as it cannot see writes to another's arrays."""

    def convert(value: Any, library: ArrayLibrary | None) -> Any:
        array = readable_or_blank(library, value) if library else np.array(value)
        return target.from_numpy(array.copy("K") if private else array)

    pairs = zip(call.values, call.libraries, strict=True)
    return [value if library is target else convert(value, library) for value, library in pairs]
