"""`primitive`: a Python function over tensors, traced once for each shape and run as kernels."""

import copy
import functools
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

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

_MOST_TRACES = 512


class Traced(NamedTuple):
    operation: Operation
    result: Result
    draws: int
    guards: Guards


class Compiled(ABC):
    """Stands in for a Python function, also as a method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = Signature(function)
        self._traces: dict[Hashable, Any] = {}
        functools.update_wrapper(self, function, updated=())

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.signature.name}>"

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copied module's compiled method must use the copy's weights."""
        return type(self)(copy.deepcopy(self.function, memo))

    def _remember(self, key: Hashable, traced: Any, call: Arguments) -> None:
        """The oldest trace makes way, so that ever new shapes do not use ever more memory."""
        if len(self._traces) >= _MOST_TRACES:
            self._traces.pop(next(iter(self._traces)), None)
        self._traces[key] = traced
        self.signature.note_trace(call)


class Primitive(Compiled):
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
        operation = Operation(Graph(trace.graph_inputs, tuple(result.nodes)))
        found = Traced(operation, result, trace.draws, tuple(trace.guards.values()))
        self._remember(call.key, found, call)
        return found


def primitive(function: Callable[..., Any]) -> Primitive:
    """Makes a function over tensors into an op with fused kernels and derivatives of any order.

    The op takes Opwright, NumPy or PyTorch arrays and returns the same kind. Floats passed to
    ordinary parameters are run-time values. All other Python values are fixed when it is traced.
    """
    return Primitive(function)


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
