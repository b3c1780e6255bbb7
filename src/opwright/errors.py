"""The exceptions that users see, and the source lines that they point to."""

import contextlib
import linecache
import os
import sys
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep
_not_the_users: tuple[str, ...] = (_PACKAGE, contextlib.__file__)  # `@no_grad()` goes through it.
_MACHINERY = (
    _PACKAGE + "frontend",
    _PACKAGE + os.path.join("ops", "precision"),
    contextlib.__file__,
)
_BUILDING_BLOCKS = (*_MACHINERY, _PACKAGE + "ops", _PACKAGE + "nn")


def look_past(library: ModuleType) -> None:
    """From now on, lines inside that library do not count as the user's either."""
    global _not_the_users
    _not_the_users += tuple(folder + os.sep for folder in library.__path__)


class Origin(NamedTuple):
    """The line of Python that asked for an operation."""

    file: str
    line: int

    @property
    def in_library(self) -> bool:
        return self.file.startswith(_not_the_users)

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {text}" if text else "")


def caller(boundary: CodeType | None = None) -> Origin:
    """The innermost line outside Opwright.

    The search ends at a frame running `boundary`, and then gives the most telling line that it
    passed. A trace is reused by later callers, so it must not remember the line of the first one.
    """
    frame: FrameType = sys._getframe(1)
    passed = []
    while frame.f_code.co_filename.startswith(_not_the_users):
        passed.append(frame)
        if frame.f_back is None or frame.f_back.f_code is boundary:
            frame = _most_telling(passed)
            break
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)


def _most_telling(frames: list[FrameType]) -> FrameType:
    """The innermost line of one of our models or optimizers, or else the outermost of an op."""
    models = (x for x in frames if not x.f_code.co_filename.startswith(_BUILDING_BLOCKS))
    ops = (x for x in reversed(frames) if not x.f_code.co_filename.startswith(_MACHINERY))
    return next(models, None) or next(ops, frames[-1])


def abridged(message: str) -> str:
    """A message that quotes a file can be as long as the file."""
    return message if len(message) <= 1000 else f"{message[:700]} ... {message[-250:]}"


class Error(Exception):
    """The base of every error that Opwright raises. Its text ends with the user's line."""

    def __init__(self, message: str, origin: Origin | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.origin = caller() if origin is None or origin.in_library else origin

    def __str__(self) -> str:
        return f"{self.message}\n  at {self.origin}"


class ShapeError(Error, ValueError):
    """Shapes or axes that do not fit an operation."""


class ArgumentError(Error, ValueError):
    """An argument, setting or file whose value cannot be used."""


class DTypeError(Error, TypeError):
    """A dtype, or a kind of object, that an operation does not take."""


class BoundsError(Error, IndexError):
    """An index outside its axis."""


class TraceError(Error, RuntimeError):
    """Python code that cannot be captured as a graph."""


class UnfusableError(TraceError):
    """Code that no program can stand for. Where it can run as it is, it does, with a warning."""

    needs_caller = False
    """Whether only the caller of the trace can tell what to do about it."""

    def __init__(self, name: str, cause: str, origin: Origin | None = None) -> None:
        super().__init__(f"{name} cannot be compiled, because it {cause}.", origin)
        self.cause = cause

    def __reduce__(self) -> tuple[object, ...]:
        return TraceError, (self.message, self.origin)


class NewParameterError(UnfusableError):
    """Only real tensors can be parameters. Most code makes them on its first call alone."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "makes a parameter")


class GradientError(Error, RuntimeError):
    """A derivative that cannot be computed, or that would be wrong."""


class NonFiniteError(Error, FloatingPointError):
    """A NaN or an infinity that `debug` found."""


class DeviceError(Error, RuntimeError):
    """A device that is not there, or tensors on several."""


class NoCompilerError(DeviceError):
    """A device's driver cannot build what it needs. No kernel of the call has run."""


class JobError(Error, RuntimeError):
    """Another process of a `torchrun` job failed, or cannot be reached."""


class MissingExtraError(Error, ImportError):
    """An optional library that is not installed."""
