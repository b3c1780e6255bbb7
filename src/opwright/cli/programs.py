"""`opwright run`, `repl` and `check` for Cortex programs."""

import io
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from opwright import cortex
from opwright.cortex.repl import Repl


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """A line of the interpreter's Python would mean nothing to the program's author."""
    with warnings.catch_warnings():
        # Cortex's `jit` has its own warning, which names the causes that apply here.
        warnings.filterwarnings("ignore", r"\S+ keeps being traced again")
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        yield


def run(path: Path) -> None:
    try:
        with _plain_warnings():
            cortex.Interpreter().run(path)
    except cortex.CortexError as error:
        sys.stdout.flush()
        sys.exit(error.message)


def repl() -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Stray bytes then spoil only their line.
    with _plain_warnings():
        Repl().run()


def check(path: Path, as_json: bool) -> None:
    problems = cortex.check(path)
    if as_json:
        found = [{"line": x.line, "column": x.column, "message": x.reason} for x in problems]
        print(json.dumps({"errors": found}))
    if problems:
        sys.exit("\n".join(problem.message for problem in problems))
    if not as_json:
        print(f"{path}: no mistakes found")
