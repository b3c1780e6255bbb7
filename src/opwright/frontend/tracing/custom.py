"""A gradient that the user wrote, in the place of the derived one."""

import copy
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import chain
from typing import Any

from opwright.errors import GradientError, ShapeError, TraceError
from opwright.frontend.tensor.tensor import Tensor, traced
from opwright.frontend.tensor.trees import leaves, map_leaves, static_key
from opwright.frontend.tracing.outside import writes
from opwright.frontend.tracing.outside.code import owner_of_module
from opwright.frontend.tracing.outside.guard import Found
from opwright.frontend.tracing.outside.varying import as_length
from opwright.frontend.tracing.results import Result
from opwright.frontend.tracing.trace import Trace, active, node_of, wrap
from opwright.ir import build, ops
from opwright.ir.copies import Stencil
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.node import Node, apply, cast, placeholder
from opwright.runtime.context import current, follow, unwatched


class _Slot:
    """Where a tensor stood among the arguments."""

    def __init__(self, position: int, weak: bool) -> None:
        self.position, self.weak = position, weak


class _RuleTrace(Trace):
    """What a rule takes from outside becomes further arguments of the call that it serves."""

    def __init__(self, name: str, outer: Trace | None) -> None:
        super().__init__(f"the gradient of {name}")
        self._outer, self.watch = outer, outer.watch if outer else None
        self.taken: dict[Node, Node] = {}
        """For each of its further inputs, the outer trace's value."""

    def captured(self, array: Any) -> Tensor:
        if self._outer is None:
            return super().captured(array)
        with self._outer.entered(gradients=True):
            tensor = self._outer.captured(array)
            node = self._outer.read(tensor)
        if node.op in (ops.ARRAY, ops.CONST):
            return traced(self, node, weak=tensor._weak)
        self.taken[own := placeholder(node.shape, node.dtype)] = node
        return traced(self, own, weak=tensor._weak)


class CustomGradient:
    """One call of a primitive, whose rule reads what is outside it as that is at this call."""

    _rules_in_progress = ContextVar[tuple[Any, ...]]("rules", default=())

    def __init__(self, name: str, rule: Callable[..., Any], call: inspect.BoundArguments) -> None:
        self.name, self.rule = name, rule
        self.arguments: list[Node] = []
        call.apply_defaults()
        self._args, self._kwargs = map_leaves(self._take, (call.args, call.kwargs))
        self._graph: Graph | None = None
        self._reached: list[int] = []
        """The arguments whose gradients are the outputs of `_graph`."""
        self._error: Exception | None = None

    def _take(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return as_length(leaf) if isinstance(leaf, int) else leaf
        self.arguments.append(active().read(leaf))
        return _Slot(len(self.arguments) - 1, leaf._weak)

    def with_sizes(self, change: Callable[[Any], Any]) -> "CustomGradient":
        twin = copy.copy(self)
        twin._graph, twin._args, twin._kwargs = Stencil(
            (self._graph, self._args, self._kwargs)
        ).changed(change)
        return twin

    def __repr__(self) -> str:
        """Equal for calls with the same gradient, as a graph's hash needs."""
        if self._graph:
            return f"{self._graph.digest()}{self._reached}"
        fixed = map_leaves(
            lambda x: x.position if type(x) is _Slot else static_key(x, self.name),
            (self._args, self._kwargs),
        )
        return f"{id(self.rule)}{fixed!r}{self._error!r}"

    def attach(self, returned: Any, *, is_given: bool = False) -> Any:
        """`is_given` says that the values were computed elsewhere, and have no gradient."""
        trace = active()
        self._result = Result(trace, returned)
        own = set(self.arguments)
        sources = () if is_given else ordered(self._result.nodes, stop=own)
        if any(x.op is ops.INPUT and x not in own and trace.may_need_gradient(x) for x in sources):
            raise TraceError(
                f"{self.name} has a gradient of its own, which cannot reach the tensor that it "
                "uses from outside. Pass that tensor as an argument."
            )
        # A rule may call its primitive. That call's own rule waits until a derivative needs it.
        is_watched = owner_of_module(getattr(self.rule, "__module__", None)).is_followed
        is_now = trace.watch and is_watched and self._rules_in_progress.get().count(self.rule) < 2
        taken = self._trace_now(trace) if is_now else []
        results = build.custom(self._result.nodes, [*self.arguments, *taken], self)
        return self._result.fill([trace.wrap(node) for node in results], trace.found)

    def _trace_now(self, outer: Trace, may_retry: bool = True) -> list[Node]:
        """While the watch is on, so that the guard covers what the rule reads."""
        assert outer.watch
        watch, trace = outer.watch, _RuleTrace(self.name, outer)
        given = [
            [placeholder(x.shape, x.dtype) for x in xs]
            for xs in (self._result.nodes, self._result.nodes, self.arguments)
        ]
        with unwatched():
            before, cause, deferred = (
                writes.contents(watch.snapshot),
                watch.cause,
                len(outer.deferred),
            )
        token = self._rules_in_progress.set((*self._rules_in_progress.get(), self.rule))
        try:
            follow(self.rule)
            found = self._gradients(trace, given[0], given[1], given[2], outer.found)
        except Exception as error:  # It matters only if a gradient is ever taken.
            if watch.snapshot.has_lent:
                raise
            self._error, found = error, []
        finally:
            self._rules_in_progress.reset(token)
        if may_retry and not self._error and len(outer.deferred) == deferred:
            with unwatched():
                has_written = writes.differ(before, watch.snapshot)
            if has_written:  # A write that it does not repeat, as to a table, may come early.
                taken = self._trace_now(outer, may_retry=False)
                if self._error:
                    with unwatched():
                        writes.take_back(watch.snapshot, before)
                return taken
        with unwatched():
            has_effects = writes.take_back(watch.snapshot, before) or len(outer.deferred) > deferred
        del outer.deferred[deferred:]
        if has_effects or watch.cause is not cause:
            self._error = TraceError(
                f"The gradient of {self.name} prints, writes to a Python object or has another "
                "effect in Python, which a compiled backward pass cannot repeat."
            )
        if self._error:
            return []
        self._reached = [n for n, node in enumerate(found) if node]
        inputs = (*chain(*given), *trace.taken)
        self._graph = Graph(inputs, tuple(node for node in found if node))
        return list(trace.taken.values())

    def __call__(
        self, cotangents: Sequence[Node], results: Sequence[Node], arguments: Sequence[Node]
    ) -> list[Node | None]:
        if self._error:
            raise self._error
        if not self._graph:
            return self._gradients(_RuleTrace(self.name, None), cotangents, results, arguments, ())
        given = zip(self._graph.inputs, (*cotangents, *results, *arguments), strict=True)
        found = dict(zip(self._reached, substitute(self._graph.outputs, dict(given)), strict=True))
        return [found.get(n) for n in range(len(arguments))]

    def _gradients(
        self,
        trace: Trace,
        cotangents: Sequence[Node],
        results: Sequence[Node],
        arguments: Sequence[Node],
        outside: Found,
    ) -> list[Node | None]:
        given = [
            self._result.fill([traced(trace, x) for x in xs], outside)
            for xs in (cotangents, results)
        ]
        args, kwargs = map_leaves(
            lambda x: traced(trace, arguments[x.position], weak=x.weak) if type(x) is _Slot else x,
            (self._args, self._kwargs),
        )
        returned = trace.run(self.rule, (*given, *args), kwargs, gradients=True)
        if trace.draws:
            raise TraceError(
                f"The gradient of {self.name} cannot draw random numbers without a key."
            )
        found: list[Node | None] = [None] * len(arguments)
        for slot, gradient in self._paired(returned.fill(returned.nodes, outside)):
            argument = arguments[slot.position]
            if slot.weak and isinstance(gradient, Node):
                gradient = build.reshape(build.reduce(gradient, ops.ADD, range(gradient.ndim)), ())
            if not isinstance(gradient, Node) or gradient.shape != argument.shape:
                got = gradient.shape if isinstance(gradient, Node) else repr(gradient)
                raise ShapeError(
                    f"The gradient of {self.name} gave {got} for an argument of shape "
                    f"{argument.shape}. Sum over the axes that were broadcast, or give None."
                )
            found[slot.position] = cast(gradient, argument.dtype)
        return found

    def _paired(self, gradients: Any) -> list[tuple[_Slot, Any]]:
        """There is a gradient for each positional argument, or for each that holds arrays."""
        arrays = [x for x in self._args if any(type(y) is _Slot and not y.weak for y in leaves(x))]
        gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
        owners = arrays if len(gradients) == len(arrays) else self._args
        given = zip(owners, gradients, strict=False)
        pairs = [(leaves(x), leaves(g)) for x, g in given if g is not None]
        if len(gradients) != len(owners) or any(len(xs) != len(gs) for xs, gs in pairs):
            raise GradientError(
                f"The gradient of {self.name} must give one result for each of its {len(arrays)} "
                f"array arguments, but gave {len(gradients)}."
            )
        flat = (pair for xs, gs in pairs for pair in zip(xs, gs, strict=True))
        return [(x, g) for x, g in flat if type(x) is _Slot and g is not None]


def graded(value: Tensor, proxy: Tensor) -> Any:
    """`value`, with the derivatives of `proxy`. Only a backward pass computes the proxy."""
    node = node_of(value)
    if not (node.is_inexact and current.records_gradients):
        return value
    other = build.broadcast(cast(node_of(proxy), node.dtype), node.shape)
    return wrap(apply(ops.OVERWRITE, node, other))
