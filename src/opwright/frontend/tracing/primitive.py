"""`primitive`: a Python function over tensors, which is traced and then runs as kernels."""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import numpy as np

from opwright.cache import Cache
from opwright.errors import ArgumentError, DTypeError, TraceError, UnfusableError
from opwright.frontend.tensor.probabilities import carried, has_marks
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tensor.tensor import Tensor, traced
from opwright.frontend.tensor.trees import Copies, leaves, map_leaves
from opwright.frontend.tracing import dynamo
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.compiled import Compiled
from opwright.frontend.tracing.custom import CustomGradient
from opwright.frontend.tracing.families import Symbols
from opwright.frontend.tracing.outside.guard import Found
from opwright.frontend.tracing.outside.varying import as_length, computed
from opwright.frontend.tracing.results import Result
from opwright.frontend.tracing.shapes import Shapes
from opwright.frontend.tracing.shortcuts import Shortcut, shortcut_for
from opwright.frontend.tracing.trace import Stream, Trace, active, node_of, without_gradient
from opwright.frontend.tracing.traced import Traced
from opwright.frontend.tracing.watched import Watched
from opwright.ir import build, dtypes
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Shape, cast
from opwright.runtime.array_libraries import ArrayLibrary, common_library, library_of
from opwright.runtime.context import current, follow, recording_gradients, unwatched
from opwright.runtime.generator import Key, scrambled
from opwright.runtime.operation import Operation

_BACKENDS = {"torch": "PyTorch", "jax": "JAX", "mlx": "MLX", "numpy": "NumPy"}
_MOST_SHAPES, _MOST_SHORTCUTS = 64, 4
_CALLS_FOR_A_SHORTCUT = 64
"""A trace's second call makes one, and later calls that it has not served only now and then."""
_KEY_SALT = 0x9E3779B97F4A7C15
_Function = TypeVar("_Function", bound=Callable[..., Any])

BY_NUMBER: "weakref.WeakValueDictionary[str, Primitive]" = weakref.WeakValueDictionary()
"""Another compiler's graph can hold a number where it cannot hold a primitive.

It is text, since `torch.compile` may make an integer symbolic.
"""
_numbers = itertools.count()


class Primitive(Compiled):
    on_probabilities: Callable[..., Any] | None = None
    """It takes a call in which an argument holds a layer's marked probabilities."""

    def __init__(self, function: Callable[..., Any], shapes: str | None = None) -> None:
        super().__init__(function)
        name, parameters = self.signature.name, self.signature.positional
        self.shapes = None if shapes is None else Shapes(shapes, name, parameters)
        self._shortcuts = Cache[Hashable, tuple[Shortcut, ...]](_MOST_SHAPES)
        """By the shape of the first argument."""
        self._gradient: Callable[..., Any] | None = None
        self._attaching: Primitive | None = None
        self._by_backend: dict[str, Callable[..., Any]] = {}
        self.number = str(next(_numbers))
        BY_NUMBER[self.number] = self

    @property
    def _followed(self) -> tuple[str, ...]:
        return ("function", "_gradient") if self.signature.is_watched else ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.on_probabilities and (has_marks(args) or (kwargs and has_marks(kwargs.values()))):
            random = {"key": kwargs.pop("key")} if "key" in kwargs else {}
            call = self.signature.python.bind(*args, **kwargs)
            return self.on_probabilities(*call.args, **call.kwargs, **random)
        if trace := current.trace:
            return self._inline(trace, args, kwargs)
        if dynamo.is_compiling() and (dynamo.is_reading_python() or not current.capture):
            if current.autocast is not None:  # The graph would outlive the setting.
                return dynamo.call_outside_graph(self.run, args, kwargs)
            return dynamo.call_primitive(self.number, args, kwargs)
        try:
            shortcuts = self._shortcuts[args[0].shape]
        except (LookupError, AttributeError, TypeError):
            shortcuts = ()
        if not (current.autocast or current.capture or current.portable or current.debugging):
            for shortcut in shortcuts:
                if (result := shortcut(args, kwargs)) is not None:
                    return result
        return self.run(args, kwargs)

    def _plain_call(self, *args: Any, **kwargs: Any) -> Any:
        """A call that passes over `on_probabilities`."""
        return (
            self._inline(trace, args, kwargs)
            if (trace := current.trace)
            else self.run(args, kwargs)
        )

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, closed: bool = False) -> Any:
        if self._by_backend and (replacement := self._replacement(args, kwargs)):
            return self._replaced(replacement, args, kwargs)
        if self.signature.is_watched and current.capture:
            return current.capture.inlined(self, args, kwargs)
        try:
            call = self.sorted(args, kwargs)
        except DTypeError as error:
            return self._sorting_failed(error, args, kwargs)
        if not any(call.libraries) and any(isinstance(x, np.floating) for x in args):
            # With no array to take a dtype from, a NumPy scalar keeps its own.
            args = tuple(Tensor(np.array(x)) if isinstance(x, np.floating) else x for x in args)
            call = self.sorted(args, kwargs)
        return self._run_sorted(call, closed)

    def _sorting_failed(self, error: DTypeError, args: Any, kwargs: Any) -> Any:
        raise error

    def _run_sorted(self, call: Arguments, closed: bool) -> Any:
        bound = self.bound(call, closed=closed)
        assert bound
        return self._run_bound(*bound, call, closed)

    def _run_bound(self, traced: Traced, found: Found, call: Arguments, closed: bool) -> Any:
        result = traced.run(call, found)
        traced.calls += 1
        if traced.calls % _CALLS_FOR_A_SHORTCUT == 2 and not closed:
            self._add_shortcut(traced, call)
        return result

    def _add_shortcut(self, traced: Traced, call: Arguments) -> None:
        is_special = current.autocast or current.portable or current.debugging or self._by_backend
        has_key = call.args and library_of(call.args[0]) and not current.capture
        if has_key and not is_special and (shortcut := self._shortcut(traced, call)):
            key = call.shapes()[0]
            others = self._shortcuts.pop(key, ())[: _MOST_SHORTCUTS - 1]
            self._shortcuts.add(key, (shortcut, *others))

    def _shortcut(self, traced: Traced, call: Arguments) -> Shortcut | None:
        return shortcut_for(traced, call)

    def sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Any = None) -> Arguments:
        """`flags` are the call's `gradient_flags`, if its arrays only stand for others."""
        if (
            kwargs
            and isinstance(kwargs.get("key"), int | np.integer)
            and not self.signature.owns_key
        ):
            kwargs = kwargs | {"key": Key(int(kwargs["key"]))}
        call = Arguments(self.signature, args, kwargs)
        call.flags = flags
        return call

    def bound(
        self, call: Arguments, *, closed: bool = False, fused: bool = False
    ) -> tuple[Traced, Found] | None:
        """The trace for a call, and what its guard found. None if the code is to run as it is."""
        key = self._key(call, closed)
        if found := self._found(key, call):
            return found
        if not self.signature.is_watched:
            trace = self._new_trace(call, closed, None)
            traced = Traced(
                trace, trace.run(self._body, *call.replaced(iter(trace.arguments)), True)
            )
            self._variants(key, call).traces = [traced]
            return traced, ()
        attempt = functools.partial(self._trace, call, closed)
        runs_eagerly = not (closed or fused) and self._runs_eagerly(call)
        outline = None if closed else (self._outline(call), current.autocast)
        return self._made(
            key, call, attempt, runs_eagerly=runs_eagerly, lends=not closed, outline=outline
        )

    def _outline(self, call: Arguments) -> Hashable:
        return call.outline()

    def _key(self, call: Arguments, closed: bool) -> Hashable:
        return call.key, current.autocast, closed

    def traced(self, call: Arguments) -> Traced:
        """A trace whose only inputs are the arguments, for another compiler's graph."""
        bound = self.bound(call, closed=True)
        assert bound
        return bound[0]

    def _runs_eagerly(self, call: Arguments) -> bool:
        """Whether the function itself can take these arguments."""
        return False

    def _new_trace(self, call: Arguments, closed: bool, symbols: Symbols | None) -> Trace:
        trace = Trace(self.signature.name)
        trace.is_closed, trace.arguments = closed, stand_ins(trace, call, symbols)
        return trace

    def _trace(
        self,
        call: Arguments,
        closed: bool,
        watched: Watched,
        operation_for: Callable[[Graph], Operation],
        may_retry: bool = True,
    ) -> tuple[Traced, Found]:
        trace, is_recording = (
            self._new_trace(call, closed, watched.symbols),
            current.records_gradients,
        )

        def gradient_flags() -> Any:
            with recording_gradients(is_recording):
                return call.gradient_flags()

        trace.gradient_flags = gradient_flags
        involved = [trace.runs_on_torch, *call.libraries]
        trace.shows_gradients = not closed and any(x and x.name == "PyTorch" for x in involved)
        copies, roots = watched.arguments(call, trace.arguments), (self.function, self._gradient)
        result = watched.run(trace, roots, self._body, copies, gradients=True, call=call)
        if closed and (trace.deferred or watched.watch.cause):
            if may_retry:  # The effect may be a first call's alone, such as filling a table.
                watched.keep_plain_effects()
                again = Watched(self._history, lends=False)
                made = self._trace(call, closed, again, operation_for, may_retry=False)
                vars(watched).update(vars(again))
                return made
            what, origin = watched.watch.cause or ("prints, or writes to a Python object", None)
            raise UnfusableError(f"Inside torch.compile, {self.signature.name}", what, origin)
        return Traced(trace, result, operation_for), watched.snapshot.guard.found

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
            self._shortcuts.clear()
            return function

        return decorate

    def _replacement(self, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        libraries = [library for leaf in leaves((args, kwargs)) if (library := library_of(leaf))]
        return self._by_backend.get(common_library(self.signature.name, libraries, TENSORS).name)

    def defvjp(self, rule: _Function) -> _Function:
        """Replaces the derived gradient by `rule(grad, output, *args, **kwargs)`.

        It returns a gradient, or None, for each array among the positional arguments.
        """
        self._gradient = rule
        self._traces.clear()
        self._families.clear()
        self._shortcuts.clear()
        self._attaching = None
        return rule

    def _settings(self) -> dict[str, Any]:
        backends = dict(self._by_backend)
        return {"shapes": self.shapes, "_gradient": self._gradient, "_by_backend": backends}

    def _replaced(self, replacement: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._gradient:
            return replacement(*args, **kwargs)
        # Its values, with the gradient that `defvjp` gave.
        if self._attaching is None:
            self._attaching = Primitive(functools.partial(_with_gradient, self))
        constant = map_leaves(lambda x: _detached(x) if library_of(x) else x, (args, kwargs))
        return self._attaching(replacement(*constant[0], **constant[1]), *args, **kwargs)

    def _inline(self, trace: Trace, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def own_copy(value: Any) -> Any:
            """The body may update it in place, and the caller must not see that."""
            if not library_of(value):
                return as_length(value) if is_op and isinstance(value, int) else value
            tensor = trace.adopt(value)
            copy = traced(trace, trace.read(tensor), weak=tensor._weak)
            return copy if is_op else carried(value, copy, own_copy)

        if trace.recorder:
            return trace.recorder(self, args, kwargs)
        if is_op := not self.signature.is_watched:
            with unwatched():
                return self._body(*map_leaves(own_copy, args), **map_leaves(own_copy, kwargs))
        follow(self)
        made: dict[int, Any] = {}
        copies = Copies((args, kwargs), lambda x: made.setdefault(id(x), own_copy(x)))
        result = self._body(*copies.tree[0], **copies.tree[1])
        copies.write_back()
        return result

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
            return self._called(args, kwargs)
        call = self.signature.python.bind(*args, **kwargs)
        sizes = self.shapes and self.shapes.check_arguments(call.arguments)
        custom = self._gradient and CustomGradient(self.signature.name, self._gradient, call)
        result = self._called(args, kwargs)
        if self.shapes and sizes:
            self.shapes.check_results(sizes, [x for x in leaves(result) if library_of(x)])
        return custom.attach(result) if custom else result

    def _called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.signature.is_ours:
            return self.function(*args, **kwargs)
        trace, given = active(), [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        trace.values_written |= {id(x): [] for x in given}
        result = self.function(*args, **kwargs)
        if written := [values for x in given if (values := trace.values_written.pop(id(x), None))]:
            self._refuse_unseen_writes(trace, written, result)
        return result

    def _refuse_unseen_writes(self, trace: Trace, written: list[list[Any]], result: Any) -> None:
        """An argument may serve as a local. A write that nothing reads was meant for the caller."""
        used = set(
            ordered([*Result(trace, result).nodes, *trace.effects, *trace.updates().values()])
        )
        if any(map(used.isdisjoint, written)):
            raise TraceError(
                f"The primitive {self.signature.name} writes to an argument and never reads it "
                "again, but a primitive does not change its caller's arrays. Return the new value, "
                "or use ow.jit."
            )


@overload
def primitive(function: Callable[..., Any], *, shapes: str | None = None) -> Primitive: ...
@overload
def primitive(*, shapes: str | None = None) -> Callable[[Callable[..., Any]], Primitive]: ...
def primitive(function: Callable[..., Any] | None = None, *, shapes: str | None = None) -> Any:
    """Makes a function over tensors into an op with fused kernels and derivatives of any order.

    The op takes Opwright, NumPy, PyTorch, JAX or MLX arrays and returns the same kind. Floats
    passed to ordinary parameters are run-time values, and whatever it reads from outside is
    followed from call to call. `shapes` is a signature to check, such as "... d, d -> ... d".
    """
    return Primitive(function, shapes) if function else functools.partial(Primitive, shapes=shapes)


@contextmanager
def keyed(key: Any) -> Iterator[None]:
    """Inside a trace, makes the draws depend on `key` alone. None leaves them as they are."""
    if key is None:
        yield
        return
    trace = active()
    words = node_of(computed(_words_of, key) if isinstance(key, int | np.integer) else key)
    if words.dtype.kind not in "iu" or not 1 <= words.size <= 2:
        raise DTypeError(f"A key must be one or two integers, not {words.dtype} {words.shape}.")
    words = build.reshape(cast(words, dtypes.uint64), (words.size,))
    high, low = (build.reshape(build.slice_axis(words, 0, n, 1), ()) for n in (0, words.size - 1))
    # Scrambled, so that the streams of neighbouring keys do not overlap.
    first = scrambled(((high << 32) + low if words.size == 2 else low) + _KEY_SALT)
    with trace.drawing_from(Stream(first)):
        yield


def _words_of(key: int) -> Any:
    return Key(int(key)).array


def _with_gradient(op: Primitive, result: Any, /, *args: Any, **kwargs: Any) -> Any:
    assert op._gradient
    call = op.signature.python.bind(*args, **kwargs)
    return CustomGradient(op.signature.name, op._gradient, call).attach(result, is_given=True)


def stand_ins(trace: Trace, call: Arguments, symbols: Symbols | None = None) -> list[Tensor]:
    def stand_in(value: Any, library: ArrayLibrary | None, shape: Shape) -> Any:
        if library:
            given = trace.input(shape, library.describe(value)[1])
            return carried(value, given) if call.signature.is_watched else given
        return trace.input(shape, np.asarray(value).dtype, weak=isinstance(value, float))

    shapes = symbols.shapes if symbols else call.shapes()
    return list(map(stand_in, call.values, call.libraries, shapes))


_detached = Primitive(without_gradient)
