"""`primitive`: a Python function over tensors, traced once for each shape and run as kernels."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import TraceError
from opwright.frontend.arguments import Arguments, Signature
from opwright.frontend.context import current
from opwright.frontend.hosts import Host, common_host, host_of
from opwright.frontend.operation import Operation
from opwright.frontend.tape import TENSORS
from opwright.frontend.tensor import Tensor, traced
from opwright.frontend.trace import Guards, Result, Trace, hold
from opwright.frontend.trees import map_leaves
from opwright.ir import dtypes
from opwright.ir.graph import Graph

MOST_TRACES = 512


class Traced(NamedTuple):
    operation: Operation
    result: Result
    draws: int
    guards: Guards


class Primitive:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = Signature(function)
        self._traces: dict[Hashable, Traced] = {}
        functools.update_wrapper(self, function, updated=())

    def __repr__(self) -> str:
        return f"<primitive {self.signature.name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current.trace:
            return self._inline(current.trace, args, kwargs)
        call = Arguments(self.signature, args, kwargs)
        found = self._traces.get(call.key)
        if found is None or (found.guards and not hold(found.guards)):
            found = self.trace(call)
        host, arrays = on_one_host(call)
        if found.draws:
            arrays.append(host.take_keys(found.draws))
        return found.result.fill(host.call(found.operation, arrays))

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def own_copy(value: Any) -> Any:
            """The body may update it in place, and the caller must not see that."""
            if not host_of(value):
                return value
            tensor = trace.adopt(value)
            return traced(trace, trace.read(tensor), weak=tensor._weak)

        return self.function(*map_leaves(own_copy, args), **map_leaves(own_copy, kwargs))

    def trace(self, call: Arguments) -> Traced:
        trace = Trace(self.signature.name)
        args, kwargs = call.replaced(iter(stand_ins(trace, call)))
        result = trace.run(self.function, args, kwargs, gradients=True)
        if not result.nodes:
            raise TraceError(f"The primitive {self.signature.name} must return an array.")
        inputs = (*trace.inputs, *[trace.key] * (trace.draws > 0))
        operation = Operation(Graph(inputs, tuple(result.nodes)))
        found = Traced(operation, result, trace.draws, tuple(trace.guards.values()))
        remember(self._traces, call.key, found)
        self.signature.note_trace(call)
        return found


def primitive(function: Callable[..., Any]) -> Primitive:
    """Makes a function over tensors into an op with fused kernels and derivatives of any order.

    The op takes Opwright, NumPy or PyTorch arrays and returns the same kind. Floats passed to
    ordinary parameters are run-time values. All other Python values are fixed when it is traced.
    """
    return Primitive(function)


def remember(traces: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    """The oldest trace makes way, so that ever new shapes do not use ever more memory."""
    if len(traces) >= MOST_TRACES:
        traces.pop(next(iter(traces)), None)
    traces[key] = value


def stand_ins(trace: Trace, call: Arguments) -> list[Tensor]:
    return [
        trace.input(*host.describe(value)) if host else trace.input((), dtypes.float64, weak=True)
        for value, host in zip(call.values, call.hosts, strict=True)
    ]


def on_one_host(call: Arguments) -> tuple[Host, list[Any]]:
    """The library whose arrays the call returns, and all its run-time values as such arrays."""
    hosts = call.hosts
    if hosts and hosts[0] and hosts.count(hosts[0]) == len(hosts):
        return hosts[0], call.values
    chosen = common_host(call.signature.name, [host for host in hosts if host], TENSORS)
    pairs = zip(call.values, hosts, strict=True)
    tracked = any(host is chosen and chosen.requires_grad(value) for value, host in pairs)
    return chosen, converted(call, chosen, private=tracked)


def converted(call: Arguments, target: Host, *, private: bool = False) -> list[Any]:
    """A backward pass needs `private` copies, as it cannot see writes to another's arrays."""

    def convert(value: Any, host: Host | None) -> Any:
        array = host.to_numpy(value) if host else np.array(value)
        return target.from_numpy(array.copy("K") if private else array)

    pairs = zip(call.values, call.hosts, strict=True)
    return [value if host is target else convert(value, host) for value, host in pairs]
