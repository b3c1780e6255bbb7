"""Text in and out of the command, whatever the locale."""

import codecs
import io
import os
import sys
from typing import Any

_ERRORS = "opwright.escape"


def prepare_streams() -> None:
    """An ASCII locale is taken for UTF-8. What another encoding lacks is printed as an escape."""
    codecs.register_error(_ERRORS, _escaped)
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            if codecs.lookup(stream.encoding).name == "ascii":
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
            if stream is not sys.stdin:
                stream.reconfigure(errors=_ERRORS)


def _escaped(error: Any) -> tuple[str | bytes, int]:
    """The bytes of a path that the locale could not decode are printed as they came."""
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


def as_text(value: Any) -> Any:
    """The callback of an argument that is no path. A path must keep the locale's spelling."""
    if isinstance(value, list):
        return list(map(as_text, value))
    if isinstance(value, str) and sys.getfilesystemencoding() == "ascii":
        return os.fsencode(value).decode(errors="surrogateescape")
    return value
