"""What `primitive` and `jit` share: finding a trace that holds, making one, or going without."""

import copy
import functools
import sys
import threading
import types
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

from opwright.cache import Cache
from opwright.errors import NewParameterError, UnfusableError, caller
from opwright.frontend.tracing.arguments import Arguments, Signature
from opwright.frontend.tracing.families import Family
from opwright.frontend.tracing.outside.loans import History
from opwright.frontend.tracing.outside.snapshot import has_identity
from opwright.frontend.tracing.outside.watch import Cause
from opwright.frontend.tracing.variants import Variants
from opwright.frontend.tracing.watched import Watched, attempted
from opwright.ir.graph import Graph
from opwright.runtime.context import collector_paused, follow
from opwright.runtime.operation import Operation, operation_for
from opwright.runtime.sized import SymbolicGraph

_MOST_KEYS = 512

Attempt = Callable[[Watched, Callable[[Graph], Any]], tuple[Any, Any]]
"""Makes a trace, and gives it with what it needs to run for this call."""


class Compiled(ABC):
    """Stands in for a Python function, also as a method."""

    is_pytorch_code = False
    """Whether other PyTorch code that is being traced can simply call its function."""

    declared_lengths: Sequence[int] = ()
    """Of a call that might have come first. Those that are known to vary are negative."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.signature = Signature(function)
        self._traces = Cache[Hashable, Variants[Any]](_MOST_KEYS)
        self._families = Cache[Hashable, Family](_MOST_KEYS)
        self._history, self._tracing, self._has_warned = History(), threading.RLock(), False
        functools.update_wrapper(self, function, updated=())

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    @property
    def _followed(self) -> tuple[str, ...]:
        """The attributes on which a trace that calls this one depends."""
        return ("function",)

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

    def _inlined(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        follow(self)
        return self.function(*args, **kwargs)

    def _variants(self, key: Hashable, call: Arguments) -> Variants[Any]:
        if (variants := self._traces.get(key)) is None:
            variants = self._traces.add(key, Variants())
            self.signature.note_trace(call)
            # The key knows these only by their ids.
            evict = functools.partial(_evict, weakref.ref(self), key)
            variants.owners = _owners(call, evict)
        return variants

    def _new_family(self, outline: Hashable, call: Arguments) -> Family:
        lengths, declared = call.lengths(), self.declared_lengths
        lengths = [*declared] if len(declared) == len(lengths) else lengths
        family = self._families.add(outline, Family(lengths))
        family.owners = _owners(call, functools.partial(_evict, weakref.ref(self), outline))
        return family

    def _found(self, key: Hashable, call: Arguments, *given: Any) -> tuple[Any, Any] | None:
        """A trace that holds for this call, with what it needs to run."""
        if variants := self._traces.get(key):
            for trace in variants.traces:
                if (bound := trace.bind(call, *given)) is not None:
                    if variants.debt:
                        variants.debt -= 1
                    return trace, bound
        return None

    def _made(
        self,
        key: Hashable,
        call: Arguments,
        attempt: Attempt,
        *given: Any,
        runs_eagerly: bool,
        lends: bool = True,
        outline: Hashable = None,
    ) -> tuple[Any, Any] | None:
        """A new trace, or None if the function is to run as it is, which it `runs_eagerly`.

        Calls with the same `outline` may share a trace whose sizes are symbolic.
        """
        with self._tracing:
            # Another thread may have made it meanwhile.
            if found := self._found(key, call, *given):
                return found
            variants = self._variants(key, call)
            family = self._families.get(outline) if outline else None
            if outline and self.declared_lengths and not family:
                family = self._new_family(outline, call)
            if family and (found := _from_family(family, variants, call, *given)):
                return found
            if is_paused := variants.skips_a_trace():
                if not variants.is_served_otherwise:
                    self._warn(variants, call, runs_eagerly)
                if runs_eagerly:
                    return None

            def once(watched: Watched) -> tuple[Any, Any]:
                shared = operation_for if is_paused else functools.partial(_reusing, variants)
                trace, bound = attempt(watched, SymbolicGraph if watched.symbols else shared)
                if runs_eagerly and (cause := watched.watch.wants_eager):
                    raise UnfusableError(self.signature.name, *cause)
                is_reused, lifelines = not watched.watch.cause, watched.snapshot.lifelines
                if is_reused and not is_paused:
                    trace.guard = watched.guard()
                if symbols := watched.symbols:
                    general, values = trace, tuple(symbols.assumptions.values)
                    trace = general.at(values, *given)
                    if family and is_reused:
                        family.add(general, symbols, lifelines)
                elif outline and is_reused and not (family or is_paused):
                    self._new_family(outline, call)
                if not is_paused:
                    variants.add(trace, watched.watch.cause, lifelines)
                return trace, bound

            symbols = family.symbols_for(call) if family and not is_paused else None
            try:
                with collector_paused():
                    return attempted(self._history, once, symbols, lends=lends and not is_paused)
            except UnfusableError as error:
                if not runs_eagerly or error.needs_caller:
                    raise
                cause = Cause(error.cause, error.origin)
                if isinstance(error, NewParameterError) and variants.tolerates(cause):
                    return None
                variants.pause(cause)
            self._warn(variants, call, runs_eagerly)
            return None

    def _warn(self, variants: Variants[Any], call: Arguments, runs_eagerly: bool) -> None:
        if not self._has_warned:
            how = "runs unfused" if runs_eagerly else "is traced on every call"
            self.warn_once(how, variants.cause or _change(variants, call))

    def warn_once(self, how: str, cause: Cause) -> None:
        if not self._has_warned:
            self._has_warned = True
            origin = caller() if cause.origin.in_library else cause.origin
            message = f"{self.signature.name} {how}, because it {cause.what}.\n  at {origin}"
            warnings.warn_explicit(message, RuntimeWarning, *origin)


def _from_family(
    family: Family, variants: Variants[Any], call: Arguments, *given: Any
) -> tuple[Any, Any] | None:
    for general, values, lifelines in family.found(call):
        if general.guard.check(call) is not None:
            trace = general.at(values, *given)
            if (bound := trace.bind(call, *given)) is not None:
                family.note_reuse()
                variants.add(trace, None, lifelines)
                return trace, bound
    return None


def _evict(owner: "weakref.ref[Compiled]", key: Hashable, _: object) -> None:
    if compiled := owner():
        compiled._traces.pop(key, None)
        compiled._families.pop(key, None)


def _owners(call: Arguments, evict: Callable[[object], None]) -> list[Any]:
    return [weakref.ref(x, evict) for x in call.objects if has_identity(type(x))]


def _reusing(variants: Variants[Any], graph: Graph) -> Operation:
    """A new trace often has the last one's graph, whose programs then serve again."""
    operation = Operation(graph)
    earlier: Operation | None = variants.last_operation
    return earlier if earlier and earlier.graph.digest() == operation.graph.digest() else operation


def _change(variants: Variants[Any], call: Arguments) -> Cause:
    subject = variants.traces and variants.traces[0].guard.culprit(call)
    name, origin = subject or (None, None)
    what = repr(name) if name else "a value from outside"
    return Cause(f"depends on {what}, which keeps changing", origin or caller())
