"""Running and checking whole programs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opwright.cortex.builtins import Builtins
from opwright.cortex.checker import Checker, misplaced
from opwright.cortex.conversion import from_python, with_floats
from opwright.cortex.functions import (
    MISSING,
    OUTER,
    WATCH,
    Frame,
    Runtime,
    function_key,
    headroom,
    variable_key,
)
from opwright.cortex.layout import DEEPEST
from opwright.cortex.source import CortexError, Source, source_of
from opwright.cortex.statements import compile_program
from opwright.cortex.support import NAMES, Support
from opwright.cortex.syntax import parse
from opwright.cortex.values import DEEPEST_DATA

FRAMES = 12 * DEEPEST + 2 * DEEPEST_DATA
"""Of Python's, for walking the deepest tree and the deepest value."""


class Interpreter:
    """Runs Cortex programs, which share their variables and functions.

    `variables` are bound first. `interpreter[name]` reads a variable, or else a function.
    """

    def __init__(self, variables: Mapping[str, Any] | None = None) -> None:
        self._runtime = runtime = Runtime()
        self._support = Support(runtime, Builtins(runtime))
        given = {variable_key(name): x for name, x in from_python(variables or {}).items()}
        self._frame: Frame = {**given, OUTER: None, WATCH: None, "__builtins__": runtime.names}
        self._frame.update(NAMES)

    def run(self, program: str | Path, name: str | None = None) -> Any:
        """Runs a text, or the file at a `Path`. If it ends in an expression, gives its value."""
        with headroom(FRAMES):
            return with_floats(self._execute(source_of(program, name)))

    def __getitem__(self, name: str) -> Any:
        for key in (variable_key(name), function_key(name)):
            if (value := self._frame.get(key, MISSING)) is not MISSING:
                return with_floats(value)
        raise KeyError(name)

    def _execute(self, source: Source) -> Any:
        tree = parse(source)
        for problem in misplaced(tree):
            raise problem
        program = compile_program(tree, self._frame, self._support)
        return self._runtime.enter(program, self._runtime.room, [])


def check(
    program: str | Path, name: str | None = None, variables: Iterable[str] = ()
) -> list[CortexError]:
    """The first 100 mistakes that show without running it. `variables` count as bound."""
    try:
        tree = parse(source_of(program, name))
    except CortexError as error:
        return [error]
    with headroom(FRAMES):
        return Checker(Builtins(Runtime())).problems(tree, variables)
