"""Running and checking whole programs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from opwright.cortex.builtins import Builtins
from opwright.cortex.checker import Checker
from opwright.cortex.conversion import from_python, with_floats
from opwright.cortex.expressions import Expressions
from opwright.cortex.functions import OUTER, WATCH, Frame, Runtime, function_key, headroom
from opwright.cortex.layout import DEEPEST
from opwright.cortex.source import CortexError, Source, source_of
from opwright.cortex.statements import Statements, misplaced
from opwright.cortex.syntax import Node, parse
from opwright.cortex.values import DEEPEST_DATA

FRAMES = 6 * DEEPEST + 2 * DEEPEST_DATA
"""Of Python's, for walking the deepest tree and the deepest value."""


class Interpreter:
    """Runs Cortex programs, which share their variables and functions.

    `variables` are bound first. `interpreter[name]` reads a variable, or else a function.
    """

    def __init__(self, variables: Mapping[str, Any] | None = None) -> None:
        runtime = Runtime()
        self._expressions = Expressions(runtime, Builtins(runtime))
        self._frame: Frame = {**from_python(variables or {}), OUTER: None, WATCH: None}

    def run(self, program: str | Path, name: str | None = None) -> Any:
        """Runs a text, or the file at a `Path`. If it ends in an expression, gives its value."""
        with headroom(FRAMES):
            return with_floats(self._execute(source_of(program, name)))

    def __getitem__(self, name: str) -> Any:
        is_function = name not in self._frame and function_key(name) in self._frame
        return with_floats(self._frame[function_key(name) if is_function else name])

    def _execute(self, source: Source) -> Any:
        tree = parse(source)
        for problem in misplaced(tree):
            raise problem
        last = tree.parts[-1] if tree.parts and tree.parts[-1].kind == "evaluate" else None
        rest = Node(tree.kind, None, tree.parts[: -1 if last else None], tree.place)
        Statements(self._expressions).body(rest)(self._frame)
        return self._expressions.compile(last.parts[0])(self._frame) if last else None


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
