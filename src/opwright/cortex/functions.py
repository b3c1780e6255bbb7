"""Frames, the functions that programs define, and calls."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

from opwright.cortex.conversion import from_python
from opwright.cortex.operators import live
from opwright.cortex.source import suggestion
from opwright.cortex.values import followed, mapped
from opwright.errors import ArgumentError
from opwright.frontend.tracing import dynamo
from opwright.runtime.context import current, guard

Frame: TypeAlias = dict[str, Any]
"""The program's names, or those of one call that its inner functions use. See `scopes.py`."""

OUTER, WATCH, PRIVATE = " outer", " watch", " private"
MISSING: Any = type("Missing", (), {"arity": -1})()
"""What an unbound name holds. No call fits its `arity`, which saves calls a test for it."""
DEEPEST_CALL = 10_000
_DEEPEST_CALLBACK = 200
_CALLS_PER_EXTENSION = 32
"""Each call hands on its `room` less one. The call that gets none goes through `Runtime.deeper`."""


def variable_key(name: str) -> str:
    return f"var {name}"


def function_key(name: str) -> str:
    return f"func {name}"


def link_key(name: str, arity: int) -> str:
    """Holds the code of the program's function, or None unless `name[...]` surely calls it."""
    return f"link {name} {arity}"


def constant_key(name: str) -> str:
    return f"const {name}"


@contextmanager
def headroom(frames: int) -> Iterator[None]:
    """Raises Python's limit as calls deepen, so that libraries keep its guard on the C stack."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(before + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(before)


class Watch:
    """Sees what a function reads from outside while the library traces it."""

    def read(self, frame: Frame, key: str) -> Any:
        value = frame.get(key, MISSING)
        guard((id(frame), key), lambda: frame.get(key, MISSING) is value)
        return followed(value)


class Runtime:
    """What the running code of one interpreter shares."""

    def __init__(self) -> None:
        self.room, self._depth, self.callbacks = _CALLS_PER_EXTENSION, 0, 0
        self.watch: Watch | None = None
        self.names: dict[str, Any] = {"direct": True}
        """All that compiled code can name, in place of Python's builtins."""

    def lookup(self, frame: Frame | None, key: str) -> Any:
        """Searches the scopes around a function, from `frame` outwards."""
        value, watch = MISSING, self.watch
        while value is MISSING and frame is not None:
            if watch is None or frame[WATCH] is watch:
                value = frame.get(key, MISSING)
            else:
                value = watch.read(frame, key)
            frame = frame[OUTER]
        return value

    @contextmanager
    def watching(self, watch: Watch | None) -> Iterator[None]:
        before, self.watch = self.watch, watch
        try:
            yield
        finally:
            self.watch = before

    def enter(self, code: Callable[..., Any], room: int, args: list[Any]) -> Any:
        """Starts compiled code, and tells it whether it may be `direct`.

        Direct code reads outer names unwatched, and computes on numbers without the library.
        """
        names, before = self.names, self.names["direct"]
        try:
            names["direct"] = not (self.watch or current.debugging or current.portable)
            return _spreader(len(args))(code, room, args)
        finally:
            names["direct"] = before

    def deeper(self, name: str, code: Callable[..., Any], args: list[Any]) -> Any:
        """Makes a call that has no `room` left, with more."""
        depth = self._depth
        if depth + _CALLS_PER_EXTENSION > DEEPEST_CALL:
            raise _runaway(name, DEEPEST_CALL)
        try:
            self._depth += _CALLS_PER_EXTENSION
            with headroom(1000), nullcontext() if depth else dynamo.switched_off():
                return _spreader(len(args))(code, _CALLS_PER_EXTENSION, args)
        finally:
            self._depth = depth


@functools.cache
def _spreader(count: int) -> Callable[..., Any]:
    """`code(room, *args)` for so many arguments. In Python 3.11, a star takes up the C stack."""
    args = "".join(f", args[{n}]" for n in range(count))
    text = f"lambda code, room, args: code(room{args})"
    spreader: Callable[..., Any] = eval(compile(text, __file__, "eval"), {})
    return spreader


def _runaway(name: str, limit: int) -> ArgumentError:
    return ArgumentError(
        f"Calls are nested more than {limit:,} deep. Does the recursion of {name} end?"
    )


class Function:
    """`code` is the Python function that it was compiled to. That takes its `room` first."""

    def __init__(
        self, name: str, parameters: tuple[str, ...], code: Callable[..., Any], runtime: Runtime
    ) -> None:
        self.__name__, self.parameters, self.arity = name, parameters, len(parameters)
        self.code, self.runtime = code, runtime

    def __repr__(self) -> str:
        return f"<func {self.__name__}>"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(lambda *args, **kwargs: None)

    def invoke(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        if keywords or len(args) != self.arity:
            args = in_order(self.__name__, self.parameters, args, keywords)
        return self.runtime.enter(self.code, self.runtime.room - 1, args)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """For Python and the library. These calls use the C stack, so fewer may nest."""
        runtime = self.runtime
        if runtime.callbacks == _DEEPEST_CALLBACK:
            raise _runaway(self.__name__, _DEEPEST_CALLBACK)
        watch = runtime.watch or (Watch() if current.trace else None)
        runtime.callbacks += 1
        try:
            with headroom(1000), runtime.watching(watch):
                result = self.invoke(from_python(args), from_python(kwargs))
                return mapped(live, result)
        finally:
            runtime.callbacks -= 1


def unlink(frame: Frame, name: str) -> None:
    if (function := frame.get(function_key(name), MISSING)) is not MISSING:
        frame[link_key(name, function.arity)] = None


def in_order(
    name: str, parameters: Sequence[str], args: list[Any], keywords: dict[str, Any]
) -> list[Any]:
    """One argument for each parameter."""
    for keyword in keywords:
        if keyword not in parameters:
            close = suggestion(keyword, parameters)
            raise ArgumentError(f"{name} has no parameter named {keyword}.{close}")
        if keyword in parameters[: len(args)]:
            raise ArgumentError(f"{name} got {keyword} twice.")
    if (given := len(args) + len(keywords)) != (wanted := len(parameters)):
        raise ArgumentError(
            f"{name} takes {wanted} argument{'s' * (wanted != 1)}, but got {given}."
        )
    return [*args, *(keywords[x] for x in parameters[len(args) :])]
