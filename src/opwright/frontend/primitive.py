"""`primitive`: a Python function over tensors, traced once for each shape and run as kernels."""

import copy
import functools
import itertools
import sys
import types
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar, overload

import numpy as np

from opwright.errors import ArgumentError, DTypeError, TraceError
from opwright.frontend import dynamo
from opwright.frontend.arguments import Arguments, Signature
from opwright.frontend.context import current
from opwright.frontend.custom import CustomGradient
from opwright.frontend.devices import made_on
from opwright.frontend.generator import Key, scrambled
from opwright.frontend.hosts import Host, common_host, host_of, readable_or_blank
from opwright.frontend.operation import Operation
from opwright.frontend.shapes import Shapes
from opwright.frontend.tape import TENSORS
from opwright.frontend.tensor import Tensor, traced
from opwright.frontend.trace import Guards, Result, Stream, Trace, active, hold, node_of
from opwright.frontend.trees import leaves, map_leaves
from opwright.ir import build, dtypes
from opwright.ir.node import cast

_MOST_TRACES = 512
_BACKENDS = {"torch": "PyTorch", "jax": "JAX", "mlx": "MLX", "numpy": "NumPy"}
_KEY_SALT = 0x9E3779B97F4A7C15
_Function = TypeVar("_Function", bound=Callable[..., Any])

BY_NUMBER: "weakref.WeakValueDictionary[str, Primitive]" = weakref.WeakValueDictionary()
"""Another compiler's graph can hold a number where it cannot hold a primitive.

It is text, since `torch.compile` may make an integer symbolic.
"""
_numbers = itertools.count()


class Traced(NamedTuple):
    operation: Operation
    result: Result
    draws: int
    guards: Guards
    device: str | None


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
        twin = type(self)(copy.deepcopy(self.function, memo))
        vars(twin).update(copy.deepcopy(self._settings(), memo))
        return twin

    def __reduce__(self) -> Any:
        """By name, as a function is, if that name means this and no longer the plain function."""
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self.function,), self._settings())

    def _settings(self) -> dict[str, Any]:
        """What a copy needs, beside the function."""
        return {}

    def _remember(self, key: Hashable, traced: Any, call: Arguments) -> None:
        """The oldest trace makes way, so that ever new shapes do not use ever more memory."""
        if len(self._traces) >= _MOST_TRACES:
            self._traces.pop(next(iter(self._traces)), None)
        self._traces[key] = traced
        self.signature.note_trace(call)


class Primitive(Compiled):
    def __init__(self, function: Callable[..., Any], shapes: str | None = None) -> None:
        super().__init__(function)
        name, parameters = self.signature.name, self.signature.positional
        self.shapes = None if shapes is None else Shapes(shapes, name, parameters)
        self._gradient: Callable[..., Any] | None = None
        self._by_backend: dict[str, Callable[..., Any]] = {}
        self.number = str(next(_numbers))
        BY_NUMBER[self.number] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if trace := current.trace:
            if trace.recorder:
                return trace.recorder(self, args, kwargs)
            return self._inline(trace, args, kwargs)
        if dynamo.is_compiling():
            if current.autocast is not None:  # The graph would outlive the setting.
                return dynamo.call_outside_graph(self.run, args, kwargs)
            return dynamo.call_primitive(self.number, args, kwargs)
        return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._by_backend and (replacement := self._replacement(args, kwargs)):
            return replacement(*args, **kwargs)
        call = self.sorted(args, kwargs)
        if not any(call.hosts) and any(isinstance(x, np.floating) for x in args):
            # With no array to take a dtype from, a NumPy scalar keeps its own.
            args = tuple(Tensor(np.array(x)) if isinstance(x, np.floating) else x for x in args)
            call = self.sorted(args, kwargs)
        found = self.traced(call)
        host, arrays = on_one_host(call)
        if found.draws:
            arrays.append(host.take_keys(found.draws, arrays))
        if found.device:
            return found.result.fill(
                made_on(found.device, lambda: host.call(found.operation, arrays))
            )
        return found.result.fill(host.call(found.operation, arrays))

    def sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if (
            kwargs
            and isinstance(kwargs.get("key"), int | np.integer)
            and not self.signature.owns_key
        ):
            kwargs = kwargs | {"key": Key(int(kwargs["key"]))}
        return Arguments(self.signature, args, kwargs)

    def traced(self, call: Arguments) -> Traced:
        found = self._traces.get((call.key, current.autocast))
        return (
            self.trace(call)
            if found is None or (found.guards and not hold(found.guards))
            else found
        )

    @property
    def has_backends(self) -> bool:
        return bool(self._by_backend)

    def register(self, backend: str) -> Callable[[_Function], _Function]:
        """Decorates the function to call in this one's place on one library's arrays.

        Inside other primitives and `jit`, this one's own definition is still what fuses.
        """
        if backend not in _BACKENDS:
            raise ArgumentError(
                f"There is no backend {backend!r}. They are {', '.join(_BACKENDS)}."
            )

        def decorate(function: _Function) -> _Function:
            self._by_backend[_BACKENDS[backend]] = function
            return function

        return decorate

    def _replacement(self, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        hosts = [host for leaf in leaves((args, kwargs)) if (host := host_of(leaf))]
        return self._by_backend.get(common_host(self.signature.name, hosts, TENSORS).name)

    def defvjp(self, rule: _Function) -> _Function:
        """Replaces the derived gradient by `rule(grad, output, *args, **kwargs)`.

        It returns a gradient, or None, for each array among the positional arguments.
        """
        self._gradient = rule
        self._traces.clear()
        return rule

    def _settings(self) -> dict[str, Any]:
        backends = dict(self._by_backend)
        return {"shapes": self.shapes, "_gradient": self._gradient, "_by_backend": backends}

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def own_copy(value: Any) -> Any:
            """The body may update it in place, and the caller must not see that."""
            if not host_of(value):
                return value
            tensor = trace.adopt(value)
            return traced(trace, trace.read(tensor), weak=tensor._weak)

        if not self.signature.is_ours:
            trace.guard((id(self), "gradient"), lambda: self._gradient)
        return self._body(*map_leaves(own_copy, args), **map_leaves(own_copy, kwargs))

    def _body(self, /, *args: Any, **kwargs: Any) -> Any:
        if "key" in kwargs and not self.signature.owns_key:
            with keyed(kwargs.pop("key")):
                return self._body(*args, **kwargs)
        trace = active()
        trace.open_ops += self.signature.is_op
        try:
            return self._checked(args, kwargs)
        finally:
            trace.open_ops -= self.signature.is_op

    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.shapes or self._gradient):
            return self.function(*args, **kwargs)
        call = self.signature.python.bind(*args, **kwargs)
        sizes = self.shapes and self.shapes.check_arguments(call.arguments)
        custom = self._gradient and CustomGradient(self.signature.name, self._gradient, call)
        result = self.function(*args, **kwargs)
        if self.shapes and sizes:
            self.shapes.check_results(sizes, [x for x in leaves(result) if host_of(x)])
        return custom.attach(result) if custom else result

    def trace(self, call: Arguments) -> Traced:
        trace = Trace(self.signature.name)
        args, kwargs = call.replaced(iter(stand_ins(trace, call)))
        result = trace.run(self._body, args, kwargs, gradients=True)
        if not result.nodes:
            raise TraceError(f"The primitive {self.signature.name} must return an array.")
        operation = Operation(trace.graph(result.nodes))
        found = Traced(operation, result, trace.draws, tuple(trace.guards.values()), trace.device)
        self._remember((call.key, current.autocast), found, call)
        return found


@overload
def primitive(function: Callable[..., Any], *, shapes: str | None = None) -> Primitive: ...
@overload
def primitive(*, shapes: str | None = None) -> Callable[[Callable[..., Any]], Primitive]: ...
def primitive(function: Callable[..., Any] | None = None, *, shapes: str | None = None) -> Any:
    """Makes a function over tensors into an op with fused kernels and derivatives of any order.

    The op takes Opwright, NumPy, PyTorch, JAX or MLX arrays and returns the same kind. Floats
    passed to ordinary parameters are run-time values. Other Python values are fixed when traced.
    `shapes` is a signature to check, such as "... d, d -> ... d".
    """
    return Primitive(function, shapes) if function else functools.partial(Primitive, shapes=shapes)


@contextmanager
def keyed(key: Any) -> Iterator[None]:
    """Inside a trace, makes the draws depend on `key` alone. None leaves them as they are."""
    if key is None:
        yield
        return
    trace = active()
    words = node_of(Key(int(key)).array if isinstance(key, int | np.integer) else key)
    if words.dtype.kind not in "iu" or not 1 <= words.size <= 2:
        raise DTypeError(f"A key must be one or two integers, not {words.dtype} {words.shape}.")
    words = build.reshape(cast(words, dtypes.uint64), (words.size,))
    high, low = (build.reshape(build.slice_axis(words, 0, n, 1), ()) for n in (0, words.size - 1))
    # Scrambled, so that the streams of neighbouring keys do not overlap.
    first = scrambled(((high << 32) + low if words.size == 2 else low) + _KEY_SALT)
    with trace.drawing_from(Stream(first)):
        yield


def stand_ins(trace: Trace, call: Arguments) -> list[Tensor]:
    def stand_in(value: Any, host: Host | None) -> Tensor:
        if host:
            return trace.input(*host.describe(value))
        return trace.input(np.shape(value), np.asarray(value).dtype, weak=isinstance(value, float))

    return list(map(stand_in, call.values, call.hosts))


def on_one_host(call: Arguments) -> tuple[Host, list[Any]]:
    """The library whose arrays the call returns, and all its run-time values as such arrays."""
    hosts = call.hosts
    if hosts and hosts[0] and hosts.count(hosts[0]) == len(hosts):
        return hosts[0], call.values
    if deferring := next((host for host in hosts if host and host.defers), None):
        return deferring, [
            x if host else np.array(x) for x, host in zip(call.values, hosts, strict=True)
        ]
    chosen = common_host(call.signature.name, [host for host in hosts if host], TENSORS)
    pairs = zip(call.values, hosts, strict=True)
    tracked = any(host is chosen and chosen.requires_grad(value) for value, host in pairs)
    return chosen, converted(call, chosen, private=tracked)


def converted(call: Arguments, target: Host, *, private: bool = False) -> list[Any]:
    """A backward pass needs `private` copies, as it cannot see writes to another's arrays."""

    def convert(value: Any, host: Host | None) -> Any:
        array = readable_or_blank(host, value) if host else np.array(value)
        return target.from_numpy(array.copy("K") if private else array)

    pairs = zip(call.values, call.hosts, strict=True)
    return [value if host is target else convert(value, host) for value, host in pairs]
