"""`jit`: a whole function, with its state, backward pass and optimizer step, as one program."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

from opwright.autodiff.reverse import varying
from opwright.errors import GradientError, TraceError, caller
from opwright.frontend import dynamo, generator, tape
from opwright.frontend.arguments import Arguments
from opwright.frontend.context import current
from opwright.frontend.devices import made_on
from opwright.frontend.hosts import Host, common_host, settled
from opwright.frontend.operation import Operation
from opwright.frontend.primitive import Compiled, converted, on_one_host
from opwright.frontend.state import StatefulTrace, tracks_gradient
from opwright.frontend.tape import TENSORS
from opwright.frontend.tensor import Tensor
from opwright.frontend.trace import Result, hold
from opwright.frontend.trees import map_leaves
from opwright.ir import ops
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import apply
from opwright.targets.cpu import interrupts

_MOST_VARIANTS = 16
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

    def __init__(
        self,
        trace: StatefulTrace,
        result: Result,
        pinned: dict[int, Tensor],
        operation_for: Callable[[Graph], Operation] = Operation,
    ) -> None:
        self.name, self.result, self.pinned, self.draws = trace.name, result, pinned, trace.draws
        owners = {n: trace.slots[n].stand_in for n in sorted(trace.grads_set)}
        grads = {
            n: trace.read(owner._grad) for n, owner in owners.items() if owner._grad is not None
        }
        self.grads_set, self.grads_cleared = list(grads), [n for n in owners if n not in grads]

        self.guards = tuple(trace.guards.values())
        self.without_grad = trace.without_grad
        self.sources = [slot.source for slot in trace.slots if slot.source]
        self.facts = _facts([slot.first_value for slot in trace.slots])
        self.deferred, self.device = trace.deferred, trace.device
        self._launch = partial(tape.run, arguments=sum(not slot.source for slot in trace.slots))
        for_later = [node for _, arguments in self.deferred for node in arguments.nodes]
        graph = trace.graph([*result.nodes, *grads.values(), *for_later])
        graph, self.differentiable = _cut_spent_gradients(graph, trace)
        self.operation = operation_for(graph)
        self.written = list(graph.updates)
        self.exclusive = sorted({*self.written, *trace.grads_used})
        """Inputs that must not stand for the same tensor as another."""

    def bind(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """All the program's inputs, or None if this trace no longer holds."""
        if not hold(self.guards):
            return None
        for n, tensor in self.pinned.items():
            if arguments[n] is not tensor:
                return None
        tensors = list(arguments)
        for source in self.sources:
            if (tensor := source(tensors)) is None:
                return None
            tensors.append(tensor)
        for n in self.without_grad:
            if tensors[n]._grad is not None:
                return None
        return tensors if _facts(tensors) == self.facts else None

    def overlapping(
        self, tensors: Sequence[Tensor], candidates: range, exclusive: list[int]
    ) -> set[int]:
        """The candidates that overlap one another or a later input, where either is exclusive."""
        first, found = candidates.start, set()
        for n in candidates:
            start, end = tensors[n]._span
            for other in range(first, len(tensors)) if n in exclusive else exclusive:
                low, high = tensors[other]._span
                if start < high and low < end and first <= other != n and other not in self.pinned:
                    found.add(n)
        return found - self.pinned.keys()

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        if not self.written:
            return self._run(tensors)
        with interrupts.postponed():
            return self._run(tensors)

    def _run(self, tensors: list[Tensor]) -> list[Tensor]:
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
        for action, arguments in self.deferred:
            action(*arguments.fill([next(extras) for _ in arguments.nodes]))
        return outputs[:count]


class Jitted(Compiled):
    _accumulates = False
    """Whether it leaves gradients behind, which other threads may be adding to as well."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.trace:
            return self.function(*args, **kwargs)
        if dynamo.is_reading_python():
            return dynamo.call_outside_graph(self, *args, **kwargs)
        call = Arguments(self.signature, args, kwargs)
        if any(host and host.defers for host in call.hosts):
            return self(*map_leaves(settled, args), **map_leaves(settled, kwargs))
        if not self._accumulates:
            variant, tensors = self.prepare(call)
            if not variant.grads_set:
                return self._run(call, variant, tensors)
            self._accumulates = True
        with tape.ACCUMULATING:
            return self._run(call, *self.prepare(call))

    def _run(self, call: Arguments, variant: Variant, tensors: list[Tensor]) -> Any:
        host = common_host(self.signature.name, [host for host in call.hosts if host], TENSORS)
        if host is not TENSORS and not (
            variant.sources or variant.written or variant.deferred or variant.device
        ):
            _, arrays = on_one_host(call)
            keys = [host.take_keys(variant.draws, arrays)] if variant.draws else []
            return variant.result.fill(host.call(variant.operation, [*arrays, *keys]))
        if host is not TENSORS and not host.yields:
            self._check_foreign_call(call, variant, host)
        if variant.differentiable:
            for n, private in enumerate(converted(call, TENSORS, private=True)):
                tensors[n] = tensors[n] if n in variant.written else private
        outputs = variant.run(tensors)
        # NumPy arguments give NumPy results, unless that would cut a gradient.
        if host is not TENSORS and not (host.yields and variant.differentiable):
            outputs = [host.from_numpy(TENSORS.to_numpy(output)) for output in outputs]
        return variant.result.fill(outputs)

    def _check_foreign_call(self, call: Arguments, variant: Variant, host: Host) -> None:
        own = [n for n, other in enumerate(call.hosts) if other is host]
        if not all(host.is_readable(call.values[n]) for n in own):
            raise TraceError(
                f"{self.signature.name} has state in Opwright tensors, so it needs {host.name} "
                "arrays whose values are in this CPU's memory. Pass the state in as arguments."
            )
        if any(host.requires_grad(call.values[n]) for n in own):
            raise GradientError(
                f"{self.signature.name} has state in Opwright tensors, so it cannot take part in "
                f"the autodiff of {host.name}. Detach its arguments, or pass the state in too."
            )
        if any(n in variant.written for n in own):
            raise TraceError(f"{self.signature.name} cannot update a {host.name} array in place.")

    def prepare(self, call: Arguments) -> tuple[Variant, list[Tensor]]:
        """The trace for this call, and its inputs."""
        arguments = converted(call, TENSORS)
        pinned: dict[int, Tensor] = {}
        while True:
            variant, tensors = self._variant(call, arguments, pinned)
            overlapping = variant.overlapping(tensors, range(len(arguments)), variant.exclusive)
            if not overlapping:
                return variant, tensors
            # Traced as themselves, such arguments are seen to be views of one base.
            pinned = pinned | {n: arguments[n] for n in overlapping}

    def _variant(
        self, call: Arguments, arguments: list[Tensor], pinned: dict[int, Tensor]
    ) -> tuple[Variant, list[Tensor]]:
        key = (call.key, current.records_gradients, current.autocast, *sorted(pinned))
        variants: list[Variant] = self._traces.get(key, [])
        for variant in variants:
            if (tensors := variant.bind(arguments)) is not None:
                return variant, tensors

        trace = StatefulTrace(self.signature.name)
        pairs = zip(arguments, call.hosts, strict=True)
        stand_ins = [trace.bind(tensor, None, weak=host is None) for tensor, host in pairs]
        args, kwargs = call.replaced(pinned.get(n, x) for n, x in enumerate(stand_ins))
        result = trace.run(self.function, args, kwargs, current.records_gradients)
        variant = Variant(trace, result, pinned)
        tensors = [slot.first_value for slot in trace.slots]
        if variant.overlapping(tensors, range(len(arguments), len(tensors)), variant.written):
            raise TraceError(
                f"{self.signature.name} updates a tensor whose memory it also reaches through "
                "another that is not its view. Use .clone() for one of them."
            )
        if len(variants) == _MOST_VARIANTS:
            warnings.warn_explicit(
                f"{self.signature.name} keeps being traced again, because a tensor or module that "
                "it uses is replaced between calls. Update tensors in place with .copy_().",
                RuntimeWarning,
                *caller(),
            )
        self._remember(key, [variant, *variants[: _MOST_VARIANTS - 1]], call)
        return variant, tensors


def jit(function: Callable[..., Any]) -> Jitted:
    """Compiles a whole function, including `.backward()`, optimizer steps and random draws.

    Tensors that it reads or updates from outside are its state, and are read on every call. Other
    Python values that it captures are fixed when it is traced.
    """
    return Jitted(function)
