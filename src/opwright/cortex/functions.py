"""Frames, the functions that programs define, and calls."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from opwright.cortex.conversion import from_python
from opwright.cortex.operators import live
from opwright.cortex.source import suggestion
from opwright.cortex.values import followed, mapped
from opwright.errors import ArgumentError
from opwright.runtime.context import current, guard

Frame: TypeAlias = dict[str, Any]
"""One call's variables by name. Its other keys hold a space, so no name can meet them."""
Code: TypeAlias = Callable[[Frame], Any]

OUTER, WATCH = " outer", " watch"
MISSING: Any = object()
DEEPEST_CALL = 10_000
_DEEPEST_CALLBACK = 200
_CALLS_PER_EXTENSION = 16


def function_key(name: str) -> str:
    return f"func {name}"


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
        self.depth = self.callbacks = 0
        self.watch: Watch | None = None

    def lookup(self, frame: Frame, key: str) -> Any:
        value = frame.get(key, MISSING)
        while value is MISSING and (frame := frame[OUTER]) is not None:
            if (watch := self.watch) is None or frame[WATCH] is watch:
                value = frame.get(key, MISSING)
            else:
                value = watch.read(frame, key)
        return value

    @contextmanager
    def watching(self, watch: Watch | None) -> Iterator[None]:
        before, self.watch = self.watch, watch
        try:
            yield
        finally:
            self.watch = before


class Function:
    def __init__(
        self, name: str, parameters: list[str], body: Code, outer: Frame, runtime: Runtime
    ) -> None:
        self.__name__, self.parameters, self.body = name, parameters, body
        self.outer, self.runtime = outer, runtime

    def __repr__(self) -> str:
        return f"<func {self.__name__}>"

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(lambda *args, **kwargs: None)

    def invoke(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        if keywords or len(args) != len(self.parameters):
            args = in_order(self.__name__, self.parameters, args, keywords)
        runtime = self.runtime
        frame = dict(zip(self.parameters, args))  # noqa: B905 (it would double the cost)
        frame[OUTER], frame[WATCH] = self.outer, runtime.watch
        runtime.depth = depth = runtime.depth + 1
        try:
            signal = self.body(frame) if depth % _CALLS_PER_EXTENSION else self._deeper(frame)
        finally:
            runtime.depth = depth - 1
        return signal[0] if signal else None

    def _deeper(self, frame: Frame) -> Any:
        if self.runtime.depth > DEEPEST_CALL:
            raise self._runaway(DEEPEST_CALL)
        with headroom(1000):
            return self.body(frame)

    def _runaway(self, limit: int) -> ArgumentError:
        return ArgumentError(
            f"Calls are nested more than {limit:,} deep. Does the recursion of {self.__name__} end?"
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """For Python and the library. These calls use the C stack, so fewer may nest."""
        runtime = self.runtime
        if runtime.callbacks == _DEEPEST_CALLBACK:
            raise self._runaway(_DEEPEST_CALLBACK)
        watch = runtime.watch or (Watch() if current.trace else None)
        runtime.callbacks += 1
        try:
            with headroom(1000), runtime.watching(watch):
                result = self.invoke(from_python(args), from_python(kwargs))
                return mapped(live, result)
        finally:
            runtime.callbacks -= 1


def in_order(
    name: str, parameters: list[str], args: list[Any], keywords: dict[str, Any]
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
