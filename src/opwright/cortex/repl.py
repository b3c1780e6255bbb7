"""The prompt: reads statements from standard input, and prints the values of expressions."""

import contextlib
import importlib
import re
import sys

from opwright.cortex.functions import headroom
from opwright.cortex.interpreter import FRAMES, Interpreter
from opwright.cortex.source import CortexError, Place, Source, located, source_of
from opwright.cortex.syntax import awaits_more, parse
from opwright.cortex.values import text_of
from opwright.errors import Error

_NAME = "<repl>"
_ELSE = re.compile(r"\s*else\b")
_NOTHING = re.compile(r"\s*(//.*)?")


class Repl:
    def __init__(self) -> None:
        self._interpreter, self._is_terminal = Interpreter(), sys.stdin.isatty()
        self._pending: list[str] = []
        self._lines_read = 0
        self._is_held = False
        """What is pending is a whole `if`, and the next line may bring its `else`."""

    def run(self) -> None:
        if self._is_terminal:
            with contextlib.suppress(ImportError):
                importlib.import_module("readline")  # It gives `input` editing and history.
            print("Cortex. Ctrl-C stops a statement, and Ctrl-D leaves.", file=sys.stderr)
        has_ended = False
        while not has_ended:
            try:
                try:
                    line = input(("... " if self._pending else ">>> ") * self._is_terminal)
                except EOFError:
                    has_ended = True
                    self._run_pending()
                else:
                    self._take(line)
            except KeyboardInterrupt:
                self._pending, self._is_held = [], False
                print("\nInterrupted.", file=sys.stderr)

    def _take(self, line: str) -> None:
        is_gap = not self._is_terminal and _NOTHING.fullmatch(line)
        if self._is_held and not _ELSE.match(line) and not is_gap:
            self._run_pending()
        self._lines_read += 1
        self._pending.append(line)
        text = "\n".join(self._pending).removeprefix("\ufeff")
        is_open = awaits_more(text)
        self._is_held = not is_open and _may_take_else(text)
        if not is_open and not self._is_held:
            self._run_pending()

    def _run_pending(self) -> None:
        lines, self._pending, self._is_held = self._pending, [], False
        try:
            source = source_of("\n".join(lines), _NAME, self._lines_read - len(lines) + 1)
            with headroom(FRAMES):
                _echo(self._interpreter._execute(source), Place(source, 0))
        except Error as error:
            sys.stdout.flush()
            print(error.message, file=sys.stderr)
        sys.stdout.flush()


def _echo(value: object, place: Place) -> None:
    try:
        if value is not None:
            print(text_of(value))
    except Exception as error:
        raise located(error, place) from None


def _may_take_else(text: str) -> bool:
    try:
        statements = parse(Source(_NAME, text)).parts
    except CortexError:
        return False
    return bool(statements) and statements[-1].kind == "if" and len(statements[-1].parts) % 2 == 0
