"""Builtins that read the clock, the environment and files, and that parse what they read."""

import math
import os
import re
import time
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import opwright as ow
from opwright.cortex.native import Builtin
from opwright.cortex.values import check_length, check_text, kind_of
from opwright.errors import ArgumentError, DTypeError, abridged

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


def _string(what: str, value: Any) -> str:
    if type(value) is not str:
        raise DTypeError(f"{what} must be a string, not {kind_of(value)}.")
    return value


def _read_text(path: Any, *, encoding: Any = "utf-8") -> str:
    file, encoding = Path(_string("A path", path)).expanduser(), _string("An encoding", encoding)
    try:
        check_text(file.stat().st_size // 4)  # No character takes more bytes.
        text = file.read_text(encoding)
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise ArgumentError(f"There is no text encoding {encoding!r}.") from None
    except UnicodeError as error:
        raise ArgumentError(
            f'Cannot decode {path}: {error}. Name its encoding, as in encoding: "cp1252" or '
            '"utf-16".'
        ) from None
    check_text(len(text))
    # Composed as a program's strings are, so that equal words compare equal.
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))


def _read_lines(path: Any, *, encoding: Any = "utf-8") -> list[str]:
    text = _read_text(path, encoding=encoding)
    check_length(text.count("\n"))
    return text.removesuffix("\n").split("\n") if text else []


def _parse_number(text: Any) -> float:
    """Stricter than Python's `float`, which would take "1_0" and "nan"."""
    plain = _string("What parse_number reads", text).strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(plain):
        raise ArgumentError(
            f"{abridged(repr(text))} is not a number. One is written like -1234.5 or 3e-4, with a "
            "decimal point and no separators."
        )
    if math.isinf(value := float(plain)):
        raise ArgumentError(f"{abridged(repr(text))} is too large for a number.")
    return value


def _mnist(folder: Any = None, *, train: Any = True, download: Any = False) -> list[ow.Tensor]:
    from opwright.data import MNIST

    if type(train) is not bool or type(download) is not bool:
        raise DTypeError("mnist takes true or false for train and download.")
    root = None if folder is None else _string("The folder of mnist", folder)
    images, labels = MNIST(root, train, download).tensors
    # Divided again in float64, so that a pixel is not off by float32's rounding.
    return [ow.round(ow.tensor(images, ow.float64) * 255) / 255, ow.tensor(labels)]


_ON_EVERY_CALL: dict[str, Callable[..., Any]] = {
    "time": lambda: time.time(),
    "env": lambda name: os.environ.get(_string("The name that env reads", name)),
    "read_text": _read_text,
    "read_lines": _read_lines,
    "mnist": _mnist,
}
INPUTS: dict[str, Builtin] = {
    **{name: Builtin(name, x, traceable=False) for name, x in _ON_EVERY_CALL.items()},
    "parse_number": Builtin("parse_number", _parse_number),
}
