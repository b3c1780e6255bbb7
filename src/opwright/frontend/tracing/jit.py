"""`jit`: a whole function, with its state, backward pass and optimizer step, as one program."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from opwright.autodiff.reverse import varying
from opwright.errors import GradientError, TraceError
from opwright.frontend.tensor import tape
from opwright.frontend.tensor.probabilities import kind_of, marked_as
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import Copies, leaves, map_leaves
from opwright.frontend.tracing import dynamo
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.compiled import Compiled
from opwright.frontend.tracing.outside.guard import Found, Guard
from opwright.frontend.tracing.results import Result, perform
from opwright.frontend.tracing.state import StatefulTrace, tracks_gradient
from opwright.frontend.tracing.traced import converted, in_one_library
from opwright.frontend.tracing.watched import Watched
from opwright.ir import ops
from opwright.ir.assumptions import Values
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import apply
from opwright.ir.strides import strides_like
from opwright.runtime import generator
from opwright.runtime.array_libraries import (
    ArrayLibrary,
    common_library,
    library_for,
    library_of,
    settled,
)
from opwright.runtime.context import current
from opwright.runtime.devices import made_on
from opwright.runtime.operation import Operation
from opwright.targets.llvm import interrupts

Bound = tuple[list[Tensor], Found]
"""All the inputs of a program, and what its guard found."""

_FORM = attrgetter("shape", "dtype", "_strides", "device", "_is_leaf_with_grad")


def _facts(tensors: list[Tensor]) -> tuple[list[Any], list[bool]]:
    """What a trace assumes of its inputs."""
    return list(map(_FORM, tensors)), list(map(tracks_gradient, tensors))


def _cut_spent_gradients(graph: Graph, trace: StatefulTrace) -> tuple[Graph, bool]:
    """Detaches the outputs that a backward pass has used up, and says if any other is tracked."""
    nodes = ordered(graph.results)
    tracked, spent = varying(nodes, trace.leaves), varying(nodes, trace.freed)
    for position, new in graph.updates.items():
        while new.op is ops.OVERWRITE:
            new = new.inputs[1]
        was_tracked = graph.inputs[position] in tracked
        if new not in trace.leaves and (was_tracked or (new in tracked and new not in spent)):
            raise GradientError(
                f"{trace.name} writes to a tensor from outside, and gradients cannot follow that "
                "write. Do it under ow.no_grad(), or return the value."
            )
    outputs = [apply(ops.STOP_GRADIENT, x) if x in spent else x for x in graph.outputs]
    return replace(graph, outputs=tuple(outputs)), not tracked.isdisjoint(outputs)


class Variant:
    """One trace of a `jit` function, and the conditions under which it holds."""

    guard: Guard

    def __init__(
        self,
        trace: StatefulTrace,
        result: Result,
        pinned: dict[int, Tensor],
        operation_for: Callable[[Graph], Any],
    ) -> None:
        self.name, self.result, self.pinned, self.draws = trace.name, result, pinned, trace.draws
        owners = {n: trace.slots[n].stand_in for n in sorted(trace.grads_set)}
        grads = {
            n: trace.read(owner._grad) for n, owner in owners.items() if owner._grad is not None
        }
        self.grads_set, self.grads_cleared = list(grads), [n for n in owners if n not in grads]

        self.foreign, self.replaceable = trace.foreign, trace.replaceable
        self.without_grad, self._grads_read = trace.without_grad, trace.grads_read
        self.sources = [slot.source for slot in trace.slots if slot.source]
        self.facts = _facts([slot.first_value for slot in trace.slots])
        self.deferred, self.device = trace.deferred, trace.device
        self._arguments = sum(not slot.source for slot in trace.slots)
        self._launch = partial(tape.run, arguments=self._arguments)
        for_later = [node for _, arguments in self.deferred for node in arguments.nodes]
        graph = trace.graph([*result.nodes, *grads.values(), *for_later])
        graph, self.differentiable = _cut_spent_gradients(graph, trace)
        self.operation = operation_for(graph)
        self.operation.name = trace.name
        self.written = list(graph.updates)
        self._kinds = [(n, x) for n in self.written if (x := kind_of(trace.slots[n].stand_in))]
        """Of the inputs that have had probabilities written into them."""
        has_own = any(
            x.source and not x.stand_in._weak and n not in self.foreign
            for n, x in enumerate(trace.slots)
        )
        self.has_state = bool(has_own or self.written or self.device)
        self.exclusive = sorted({*self.written, *trace.grads_used})
        """Inputs that must not stand for the same tensor as another."""

    def at(self, values: Values, arguments: list[Tensor]) -> "Variant":
        """For these values of its symbols, which the shapes of the arguments have given."""
        sized, (forms, tracked) = copy.copy(self), self.facts
        sized.operation = self.operation.at(values)
        own = [
            (x.shape, dtype, strides_like(shape, strides, x.shape), *rest)
            for x, (shape, dtype, strides, *rest) in zip(arguments, forms, strict=False)
        ]
        sized.facts = [*own, *forms[len(own) :]], tracked
        return sized

    def bind(self, call: Arguments, arguments: list[Tensor]) -> Bound | None:
        """None if this trace no longer holds."""
        if (found := self.guard.check(call)) is None:
            return None
        for n, tensor in self.pinned.items():
            if arguments[n] is not tensor:
                return None
        tensors = list(arguments)
        for source in self.sources:
            if (tensor := source(tensors, found)) is None:
                return None
            tensors.append(tensor)
        for n in self.without_grad:
            if tensors[n]._grad is not None:
                return None
        if _facts(tensors) != self.facts or self.shares_memory(
            tensors, self.replaceable, self.exclusive
        ):
            return None
        return tensors, found

    def has_same_gradients(self, tensors: list[Tensor]) -> bool:
        """Whether no other thread has replaced a `.grad` since these inputs were fetched."""
        held = set(map(id, tensors))
        grads = [(n in self.without_grad, tensors[n]._grad) for n in self._grads_read]
        return all(x is None if was_none else id(x) in held for was_none, x in grads)

    def shares_memory(
        self, tensors: Sequence[Tensor], candidates: Iterable[int], exclusive: list[int]
    ) -> bool:
        """Whether one of the candidates overlaps another captured tensor, where that matters."""
        return bool(exclusive and self.overlapping(tensors, candidates, exclusive, self._arguments))

    def overlapping(
        self,
        tensors: Sequence[Tensor],
        candidates: Iterable[int],
        exclusive: list[int],
        first: int = 0,
    ) -> set[int]:
        """The candidates that overlap an input from `first` on, where either is exclusive."""
        found = set()
        for n in candidates:
            start, end = tensors[n]._span
            for other in range(first, len(tensors)) if n in exclusive else exclusive:
                low, high = tensors[other]._span
                if start < high and low < end and first <= other != n and other not in self.pinned:
                    found.add(n)
        return found - self.pinned.keys()

    def run(self, tensors: list[Tensor], found: Found) -> list[Tensor]:
        if not self.written:
            return self._run(tensors, found)
        with interrupts.postponed():
            return self._run(tensors, found)

    def finish(self, outputs: Sequence[Any], found: Found) -> Any:
        """After a run by another library."""
        perform(self.deferred, outputs[len(self.result.nodes) :], found)
        return self.result.fill(outputs, found)

    def _run(self, tensors: list[Tensor], found: Found) -> list[Tensor]:
        for n in self.written:
            if not tensors[n]._is_writeable:
                raise TraceError(f"{self.name} writes to a broadcast or read-only tensor.")
        if self.draws:
            tensors.append(Tensor(generator.take_keys(self.draws)))
        launch = partial(
            tape.call if self.differentiable else self._launch, self.operation, tensors
        )
        outputs = made_on(self.device, launch) if self.device else launch()
        count = len(self.result.nodes)
        extras = iter(outputs[count:])
        for n in self.grads_set:
            tensors[n]._grad = next(extras)
        for n in self.grads_cleared:
            tensors[n]._grad = None
        for n, kind in self._kinds:
            marked_as(kind, tensors[n])
        if self.deferred:
            perform(self.deferred, list(extras), found)
        return outputs[:count]


class Jitted(Compiled):
    _accumulates = False
    """Whether it leaves gradients behind, which other threads may be adding to as well."""

    _mixes_libraries = False

    def __init__(self, function: Callable[..., Any], dynamic: bool = True) -> None:
        super().__init__(function)
        self.signature.is_watched, self.dynamic = True, dynamic

    def _settings(self) -> dict[str, Any]:
        return {"dynamic": self.dynamic}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.trace:
            return self._inlined(args, kwargs)
        if dynamo.is_reading_python():
            return dynamo.call_outside_graph(self, *args, **kwargs)
        if current.capture:
            return current.capture.inlined(self, args, kwargs)
        call = Arguments(self.signature, args, kwargs)
        if any(library and library.defers for library in call.libraries):
            return self(*map_leaves(settled, args), **map_leaves(settled, kwargs))
        library = common_library(
            self.signature.name, [library for library in call.libraries if library], TENSORS
        )
        if self._accumulates:
            with tape.ACCUMULATING:
                return self._run(
                    call, library, self.prepare(call, library is TENSORS or library.yields)
                )
        prepared = self.prepare(call, library is TENSORS or library.yields)
        if not (prepared and prepared[0].grads_set):
            return self._run(call, library, prepared)
        self._accumulates = True
        variant, (tensors, _) = prepared
        with tape.ACCUMULATING:
            if variant.has_same_gradients(tensors):
                return self._run(call, library, prepared)
        return self(*args, **kwargs)

    def _run(
        self, call: Arguments, library: ArrayLibrary, prepared: tuple[Variant, Bound] | None
    ) -> Any:
        if prepared is None:
            return self._run_eagerly(call, library)
        variant, (tensors, found) = prepared
        if library is not TENSORS and not variant.has_state:
            return self._run_in_library(call, library, variant, tensors, found)
        if library is not TENSORS and not library.yields:
            self._check_foreign_call(call, variant, library)
        for n, position in variant.foreign.items():
            if (owner := library_for(found[position])).requires_grad(found[position]):
                raise self._mixed_gradients(owner)
            if variant.differentiable and n not in variant.written:
                tensors[n] = tape.private_copy(tensors[n])
        if variant.differentiable:
            for n, private in enumerate(converted(call, TENSORS, private=True)):
                tensors[n] = tensors[n] if n in variant.written else private
        outputs = variant.run(tensors, found)
        # NumPy arguments give NumPy results, unless that would cut a gradient.
        if library is not TENSORS and not (library.yields and variant.differentiable):
            outputs = [library.from_numpy(TENSORS.to_numpy(output)) for output in outputs]
        return variant.result.fill(outputs, found)

    def _run_in_library(
        self,
        call: Arguments,
        library: ArrayLibrary,
        variant: Variant,
        tensors: list[Tensor],
        found: Found,
    ) -> Any:
        """With no state in our tensors, the call is one op of its arguments' library."""
        for n in range(len(call.values), len(tensors)):
            value = found[variant.foreign[n]] if n in variant.foreign else tensors[n].item()
            call.add(value)
        library, arrays = in_one_library(call)
        keys = [library.take_keys(variant.draws, arrays)] if variant.draws else []
        return variant.finish(library.call(variant.operation, [*arrays, *keys]), found)

    def _run_eagerly(self, call: Arguments, library: ArrayLibrary) -> Any:
        """NumPy's arrays go in as tensors, as they do into a trace."""
        copies = Copies(
            (call.args, call.kwargs),
            lambda x: TENSORS.from_numpy(x) if library_of(x) not in (None, TENSORS) else x,
        )
        args, kwargs = copies.tree
        try:
            result = self.function(*args, **kwargs)
        finally:
            copies.write_back()
        if library is TENSORS or any(
            isinstance(y, Tensor) and y.requires_grad and not tape.is_spent(y)
            for y in leaves(result)
        ):
            return result
        return map_leaves(lambda y: y.numpy() if isinstance(y, Tensor) else y, result, True)

    def _mixed_gradients(self, library: ArrayLibrary) -> GradientError:
        return GradientError(
            f"{self.signature.name} has state in Opwright tensors, so it cannot take part in the "
            f"autodiff of {library.name}. Detach that library's arrays, or pass the state in too."
        )

    def _check_foreign_call(self, call: Arguments, variant: Variant, library: ArrayLibrary) -> None:
        own = [n for n, other in enumerate(call.libraries) if other is library]
        if not all(library.is_readable(call.values[n]) for n in own):
            raise TraceError(
                f"{self.signature.name} has state in Opwright tensors, so it needs {library.name} "
                "arrays whose values are in this CPU's memory. Pass the state in as arguments."
            )
        if any(library.requires_grad(call.values[n]) for n in own):
            raise self._mixed_gradients(library)
        if any(n in variant.written for n in own):
            raise TraceError(
                f"{self.signature.name} cannot update a {library.name} array in place."
            )

    def prepare(self, call: Arguments, runs_eagerly: bool) -> tuple[Variant, Bound] | None:
        """The trace for this call and its inputs, or None if it is to run as it is."""
        arguments = converted(call, TENSORS)
        pinned: dict[int, Tensor] = {}
        while True:
            key = (call.key, current.records_gradients, current.autocast, *sorted(pinned))
            prepared = self._found(key, call, arguments) or self._made(
                key,
                call,
                partial(self._trace, call, arguments, pinned),
                arguments,
                runs_eagerly=runs_eagerly and not self._mixes_libraries,
                outline=(call.outline(), *key[1:]) if self.dynamic and not pinned else None,
            )
            if prepared is None:
                return None
            variant, (tensors, _) = prepared
            overlapping = variant.overlapping(tensors, range(len(arguments)), variant.exclusive)
            if not overlapping:
                return prepared
            # Traced as themselves, such arguments are seen to be views of one base.
            pinned = pinned | {n: arguments[n] for n in overlapping}

    def _trace(
        self,
        call: Arguments,
        arguments: list[Tensor],
        pinned: dict[int, Tensor],
        watched: Watched,
        operation_for: Callable[[Graph], Operation],
    ) -> tuple[Variant, Bound]:
        trace = StatefulTrace(self.signature.name)
        shapes = watched.symbols.shapes if watched.symbols else [x.shape for x in arguments]
        trace.arguments = [
            trace.bind(tensor, None, shape, weak=library is None)
            for tensor, library, shape in zip(arguments, call.libraries, shapes, strict=True)
        ]
        copies = watched.arguments(call, [pinned.get(n, x) for n, x in enumerate(trace.arguments)])
        result = watched.run(
            trace,
            [self.function, *pinned.values()],
            self.function,
            copies,
            gradients=current.records_gradients,
            call=call,
        )
        self._mixes_libraries |= trace.mixes_libraries
        variant = Variant(trace, result, pinned, operation_for)
        tensors = [slot.first_value for slot in trace.slots]
        if variant.shares_memory(tensors, range(len(arguments), len(tensors)), variant.written):
            raise TraceError(
                f"{self.signature.name} updates a tensor whose memory it also reaches through "
                "another that is not its view. Use .clone() for one of them."
            )
        return variant, (tensors, watched.snapshot.guard.found)


def jit(function: Callable[..., Any], *, dynamic: bool = True) -> Jitted:
    """Compiles a whole function, including `.backward()`, optimizer steps and random draws.

    Each call does what the plain function would: it reads and updates tensors and Python objects
    from outside as they then are. Code that no program can stand for runs unfused, with a warning.
    Without `dynamic`, each shape has its own trace, so no digit depends on earlier calls' shapes.
    """
    return Jitted(function, dynamic)
