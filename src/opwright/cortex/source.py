"""The text of a program, places in it, and errors that point at them."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rich.cells import cell_len

from opwright.errors import ArgumentError, Error, TraceError, abridged
from opwright.files import check_text

LONGEST_PROGRAM = 4_000_000
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_CONTEXT = 100
_CALLS_SHOWN = 6


class Source(NamedTuple):
    name: str
    text: str
    first_line: int = 1


def source_of(program: str | Path, name: str | None = None, first_line: int = 1) -> Source:
    """A string is the program itself. A file is UTF-8, with or without a byte-order mark."""
    if isinstance(program, Path):
        with program.open(encoding="utf-8", errors="surrogateescape") as file:
            name, program = name or str(program), file.read(LONGEST_PROGRAM + 1)
    name = name or "<cortex>"
    if len(program) > LONGEST_PROGRAM:
        raise ArgumentError(f"{name} has over {LONGEST_PROGRAM:,} characters. Keep data in a file.")
    text = unicodedata.normalize("NFC", re.sub("\r\n?", "\n", program.removeprefix("\ufeff")))
    check_text(text, name, first_line, prefer_nul=True)
    return Source(name, text, first_line)


class Place(NamedTuple):
    source: Source
    offset: int

    @property
    def line(self) -> int:
        return self.source.first_line + self.source.text.count("\n", 0, self.offset)

    @property
    def column(self) -> int:
        return self.offset - self.source.text.rfind("\n", 0, self.offset)

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """Its line, and a caret beneath the place."""
        text = self.source.text
        before, after = text[: self.offset].rpartition("\n")[2], text[self.offset :].split("\n")[0]
        before = before if len(before) <= _CONTEXT else "..." + before[-_CONTEXT:]
        after = after if len(after) <= _CONTEXT else after[:_CONTEXT] + "..."
        before, after = (_UNPRINTABLE.sub("?", x.replace("\t", "    ")) for x in (before, after))
        return f"  {before}{after}\n  {' ' * cell_len(before)}^"


class CortexError(Error):
    """A mistake in a Cortex program. `reason` says what it is, and the message adds where."""

    def __init__(self, reason: str, place: Place) -> None:
        reason = abridged(reason)
        super().__init__(f"{place}: {reason}\n{place.excerpt()}")
        self.reason, self.file = reason, place.source.name
        self.line, self.column = place.line, place.column
        self._places = [place]

    def __str__(self) -> str:
        return self.message

    def _called_from(self, place: Place) -> None:
        if place not in self._places and len(self._places) <= _CALLS_SHOWN:
            self._places.append(place)
            self.message += f"\n  called from {place}"


def located(error: Exception, place: Place) -> CortexError:
    """Whatever went wrong while the code at `place` ran, as an error that points there."""
    if isinstance(error, BrokenPipeError):
        raise error  # The output's reader has left, which is no fault of the program.
    if isinstance(error, CortexError):
        error._called_from(place)
        return error.with_traceback(None)  # It would hold every frame of a deep recursion.
    return CortexError(_reason(error), place)


def _reason(error: Exception) -> str:
    if isinstance(error, TraceError) and error.message.startswith("A tensor has no value"):
        return (
            "A tensor has no value while its function is being compiled, so it cannot be read or "
            "decide a branch. Choose between results with where[condition, a, b]."
        )
    if isinstance(error, Error):
        return error.message
    if isinstance(error, UnicodeEncodeError):
        character = ascii(error.object[error.start])
        return f"The encoding {error.encoding} cannot write {character}. Set PYTHONUTF8=1."
    if isinstance(error, ZeroDivisionError):
        return "Division by zero."
    if isinstance(error, RecursionError):
        return "This is nested too deeply."
    if isinstance(error, MemoryError):
        return f"There is not enough memory for this. {error}".strip()
    return f"{type(error).__name__}: {error}"


def suggestion(name: str, known: Iterable[str]) -> str:
    if len(name) > _CONTEXT:  # The comparison takes quadratic time.
        return ""
    close = difflib.get_close_matches(name, sorted(known), 1, 0.75)
    return f" Did you mean {close[0]}?" if close else ""
