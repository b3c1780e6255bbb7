"""Sorts a call's arguments into run-time values and the key of the program that they need."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from opwright.errors import Origin, caller
from opwright.frontend.tensor.probabilities import kind_of
from opwright.frontend.tensor.trees import Composite, containers, map_leaves, static_key
from opwright.frontend.tracing.outside.guard import ATOMS
from opwright.frontend.tracing.outside.snapshot import has_identity, is_record
from opwright.ir.node import Shape
from opwright.runtime.array_libraries import ArrayLibrary, library_of
from opwright.runtime.context import current, setting
from opwright.runtime.generator import Key

_TOLERATED_VALUES = 8
_FLOAT = "float"
_SELF_CONTAINED = tuple(
    f"opwright.{name}" for name in ("clifford.algebra", "frontend", "ops", "telemetry")
)
"""Their primitives read nothing but their arguments."""


def _anything(*args: Any, **kwargs: Any) -> None:
    """Lends its signature to functions that have none."""


class Arguments:
    """One call. `values` are its arrays, and its run-time floats and key, with no library."""

    __slots__ = (
        "_ids",
        "args",
        "flags",
        "key",
        "kwargs",
        "libraries",
        "objects",
        "signature",
        "values",
    )

    def __init__(self, signature: "Signature", args: tuple[Any, ...], kwargs: dict[str, Any]):
        self.signature, self.args, self.kwargs = signature, args, kwargs
        self.values: list[Any] = []
        self.libraries: list[ArrayLibrary | None] = []
        self.objects: list[Any] = []
        """The other arguments whose insides or values the guard must look at."""
        self._ids: set[int] = set()
        self.flags: Any = None
        """What `gradient_flags` gives, if the arrays themselves cannot tell."""
        keys = [self._sort(value, True) for value in args]
        for name, value in kwargs.items():
            keys.append((name, self._sort(value, signature.may_vary(name))))
        self.key = tuple(keys)

    @classmethod
    def of_arrays(
        cls, signature: "Signature", arrays: tuple[Any, ...], library: ArrayLibrary, key: Any
    ) -> "Arguments":
        """Without sorting them, for different arrays that are known to have this key."""
        call = cls(signature, (), {})
        call.args, call.key, call.values = arrays, key, list(arrays)
        call.libraries = [library] * len(arrays)
        return call

    def _sort(self, value: Any, may_vary: bool) -> Hashable:
        if library := library_of(value):
            if self.signature.is_watched:
                # The code gets one stand-in for one array, since it may ask `query is key`.
                for n, earlier in enumerate(self.values) if id(value) in self._ids else ():
                    if earlier is value:
                        return n
                self._ids.add(id(value))
            self.values.append(value)
            self.libraries.append(library)
            form = self._form(library, value)
            return (form, kind) if self.signature.is_watched and (kind := kind_of(value)) else form
        if may_vary and isinstance(value, float | np.floating):
            if not self.signature.floats_are_tensors:
                self.objects.append(float(value))
                return _FLOAT
            self.values.append(float(value))
            self.libraries.append(None)
            return _FLOAT
        if type(value) is int and self.signature.guards_ints:
            self.objects.append(value)
            return self._count(value)
        if type(value) is Key:
            self.values.append(value.array)
            self.libraries.append(None)
            return Key
        if isinstance(value, Composite):
            return type(value).__qualname__, self._sort(value._parts(), False)
        if isinstance(value, tuple | list):
            return type(value), *[self._sort(item, False) for item in value]
        if isinstance(value, dict):
            return dict, *[(key, self._sort(item, False)) for key, item in value.items()]
        if self.signature.is_watched and not isinstance(value, ATOMS):
            self.objects.append(value)
            if has_identity(type(value)):
                return type(value).__qualname__, id(value)
            if type(value).__hash__ is None and is_record(type(value)):
                return type(value).__qualname__
        return static_key(value, self.signature.name)

    def shapes(self) -> list[Shape]:
        """Those of the values, and then each int that may vary as a shape of its own."""
        pairs = zip(self.values, self.libraries, strict=True)
        found = [library.describe(x)[0] if library else np.shape(x) for x, library in pairs]
        return found + [(x,) for x in self.objects if type(x) is int]

    def lengths(self) -> list[int]:
        return [length for shape in self.shapes() for length in shape]

    def outline(self) -> Hashable:
        """What is left of the key without the lengths."""
        return _Outlined(self.signature, self.args, self.kwargs).key

    def _form(self, library: ArrayLibrary, array: Any) -> Hashable:
        return library.describe(array)

    def _count(self, value: int) -> Hashable:
        return int, value

    def add(self, value: Any) -> None:
        """Appends a float or an array that the function takes from outside."""
        library = library_of(value)
        self.values.append(value if library else float(value))
        self.libraries.append(library)

    def containers(self) -> list[Any]:
        return containers((self.args, self.kwargs))

    def gradient_flags(self) -> tuple[tuple[bool, ...], bool]:
        """Which values require a gradient, and whether gradients are being recorded."""
        if self.flags is not None:
            return self.flags  # type: ignore[no-any-return]
        with setting("trace", None):
            pairs = zip(self.values, self.libraries, strict=True)
            flags = tuple([bool(library and library.requires_grad(x)) for x, library in pairs])
        return flags, current.records_gradients and all(
            x.is_recording() for x in self.libraries if x
        )

    def replaced(
        self,
        stand_ins: Iterator[Any],
        floats: Iterator[Any] | None = None,
        ints: Iterator[Any] | None = None,
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with the next of `stand_ins` in the place of each run-time value."""
        floats = stand_ins if self.signature.floats_are_tensors else floats

        def swap(value: Any, may_vary: bool) -> Any:
            if type(value) is Key:
                return next(stand_ins)
            if may_vary and floats and isinstance(value, float | np.floating):
                return next(floats)
            return map_leaves(stand_in, value)

        def stand_in(array: Any) -> Any:
            if not library_of(array):
                return (
                    next(ints)
                    if ints and type(array) is int and self.signature.guards_ints
                    else array
                )
            if id(array) not in given or not self.signature.is_watched:
                given[id(array)] = next(stand_ins)
            return given[id(array)]

        given: dict[int, Any] = {}
        args = tuple([swap(value, True) for value in self.args])
        return args, {
            name: swap(x, self.signature.may_vary(name)) for name, x in self.kwargs.items()
        }


class _Outlined(Arguments):
    __slots__ = ()

    def _form(self, library: ArrayLibrary, array: Any) -> Hashable:
        shape, dtype = library.describe(array)
        return len(shape), dtype

    def _count(self, value: int) -> Hashable:
        return int


class Signature:
    """A function's parameters, and a watch on those that keep forcing a new trace."""

    guards_ints = False
    """Whether its ints are lengths, which a trace may take as symbols."""
    floats_are_tensors = True
    """Otherwise the code gets a real float, or a stand-in once that has been seen to change."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        self.python = inspect.signature(_anything if inspect.isbuiltin(function) else function)
        parameters = self.python.parameters.values()
        self.owns_key = any(p.name == "key" or p.kind is p.VAR_KEYWORD for p in parameters)
        self.keyword_only = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.is_ours = code is not None and Origin(code.co_filename, 0).in_library
        module = (getattr(function, "__module__", None) or "") if self.is_ours else ""
        self.is_op = module.startswith("opwright.ops.")
        self.is_watched = not module.startswith(_SELF_CONTAINED)
        self._seen: dict[str, set[Hashable]] = defaultdict(set)

    def may_vary(self, name: str) -> bool:
        return name not in self.keyword_only or not self.floats_are_tensors

    def note_trace(self, call: Arguments) -> None:
        if self.is_ours:
            return
        names = [*self.positional, *["*args"] * len(call.args)][: len(call.args)]
        given = zip([*names, *call.kwargs], [*call.args, *call.kwargs.values()], strict=True)
        for (name, value), key in zip(given, call.key, strict=False):
            seen = self._seen[name]
            if library_of(value) or key in seen or len(seen) > _TOLERATED_VALUES:
                continue
            seen.add(key)
            if len(seen) > _TOLERATED_VALUES:
                warnings.warn_explicit(
                    f"{self.name} has been compiled for {len(seen)} values of '{name}'. To vary "
                    "it freely, pass a float or an array to a parameter that is not keyword-only.",
                    RuntimeWarning,
                    *caller(),
                )
