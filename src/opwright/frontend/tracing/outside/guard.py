"""Writes the function that tells whether a trace still holds, and fetches its inputs.

    def guard(call):
        v0 = c0[c1]                            # the global `config`
        if v0 is not c2: return
        v1 = c2.__dict__[c3]                   # its `beta`, which has changed before
        if type(v1) is not c4: return
        return [v1]

Every value and name is passed in as a constant, so no text of the user's becomes code.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.runtime.array_libraries import library_for

Found = Sequence[Any]
"""What a guard fetched for one call."""

ATOMS = (bool, int, float, complex, str, bytes, range, type(None), np.generic)
"""Values that never change, and that count as the same if they are equal."""


def same(a: Any, b: Any) -> bool:
    """Tells apart 1, 1.0 and True, or 0.0 and -0.0, and takes NaN for itself."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, float | complex | np.inexact):
        return repr(a) == repr(b)
    if type(a) in (tuple, list):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, (*ATOMS, np.dtype)) and bool(a == b)


def all_same(values: Any, expected: Sequence[Any]) -> bool:
    return len(values) == len(expected) and (
        all(map(operator.is_, values, expected)) or all(map(same, values, expected))
    )


def content(array: Any) -> bytes:
    return library_for(array).content(array)


class GuardWriter:
    def __init__(self) -> None:
        self._constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._lines: dict[str, str] = {}
        """Each line once, with the variable that it assigns."""
        self.subject: Any = None
        """What the next lines are about."""
        self._subjects: list[Any] = []
        self._exports: dict[str, int] = {}
        self.found: list[Any] = []
        """What the guard would have fetched for the call that is being traced."""

    def constant(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._constants[name] = value
        return name

    def assign(self, expression: str) -> str:
        return self._add(expression, f"v{len(self._lines)}")

    def _add(self, line: str, variable: str) -> str:
        if line not in self._lines:
            self._subjects.append(self.subject)
        return self._lines.setdefault(line, variable)

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({', '.join(arguments)})"

    def refuse(self, condition: str) -> None:
        self._add(f"if {condition}: return", "")

    def expect(self, expression: str, value: Any) -> None:
        expected = self.constant(value)
        if isinstance(value, (*ATOMS, tuple, list, np.dtype)) and type(value) not in _SINGLETONS:
            equal = self.call(same, "x", expected)
            self.refuse(f"(x := {expression}) is not {expected} and not {equal}")
        elif expression != expected:
            self.refuse(f"{expression} is not {expected}")

    def expect_equal(self, expression: str, value: Any) -> None:
        self.refuse(f"{expression} != {self.constant(value)}")

    def expect_type(self, variable: str, value: Any) -> None:
        self.refuse(f"type({variable}) is not {self.constant(type(value))}")

    def expect_form(self, variable: str, array: Any) -> None:
        self.expect_type(variable, array)
        self.expect_equal(f"{variable}.shape", array.shape)
        self.expect_equal(f"{variable}.dtype", array.dtype)

    def export(self, variable: str, value: Any) -> int:
        """Its position in what the guard returns."""
        if variable not in self._exports:
            self._exports[variable] = len(self.found)
            self.found.append(value)
        return self._exports[variable]

    def exported(self, position: int) -> str:
        return list(self._exports)[position]

    def compile(self) -> Guard:
        exports = f"return [{', '.join(self._exports)}]"
        lines = [
            *(f"{name} = {text}" if name else text for text, name in self._lines.items()),
            exports,
        ]
        return Guard(lines, self._constants, self._subjects)


class Guard:
    def __init__(self, lines: list[str], constants: dict[str, Any], subjects: list[Any]) -> None:
        self._lines, self._constants, self._subjects = lines, constants, subjects
        self.check: Callable[[Any], Found | None] = self._function(lines, "None")
        """Takes the call's `Arguments`, and gives None if the trace does not hold."""
        self.reads_call = any("call" in line for line in lines)

    def _function(self, lines: list[str], on_error: str) -> Any:
        # Whatever fails here, such as a name that is gone, fails again when the code is traced.
        body = "".join(f"        {line}\n" for line in lines)
        source = f"def guard(call):\n    try:\n{body}    except Exception: return {on_error}"
        namespace = dict(self._constants)
        exec(compile(source, __file__, "exec"), namespace)
        return namespace.pop("guard")

    def culprit(self, call: Any) -> Any:
        """The subject of the line that refuses this call, or None if none does."""
        lines = [
            f"line = {n}\n        {x.replace(': return', ': return line')}"
            for n, x in enumerate(self._lines)
        ]
        found = self._function(lines, "line")(call)
        return self._subjects[found] if isinstance(found, int) else None


_SINGLETONS = (bool, type(None))
