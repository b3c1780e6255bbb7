"""Sees which Python runs during a trace, and which of its effects no program could repeat."""

from __future__ import annotations

import builtins
import functools
import gc
import io
import logging
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import Origin, caller
from opwright.frontend.tracing.outside.code import (
    OWN_BOOKKEEPING,
    Owner,
    names_of,
    owner_of_file,
    owner_of_module,
)
from opwright.frontend.tracing.outside.guard import content
from opwright.frontend.tracing.outside.loans import History
from opwright.frontend.tracing.outside.snapshot import MOST_OBJECTS, Holding, Snapshot
from opwright.frontend.tracing.outside.stores import Elements
from opwright.runtime import array_libraries
from opwright.runtime.context import current

_EFFECTS = {
    "time": "reads the clock",
    "posix": "calls the operating system",
    "nt": "calls the operating system",
    "io": "uses a file",
    "_io": "uses a file",
    "_socket": "uses the network",
    "_queue": "uses a queue",
    "_random": "draws a random number",
}
_BUILTIN_EFFECTS = {
    "print": "prints",
    "input": "reads its input",
    "urandom": "draws a random number",
    "now": "reads the clock",
    "start_new_thread": "starts a thread",
    "start_joinable_thread": "starts a thread",
}
_SILENT = frozenset({"inspect", "linecache", "logging", "traceback", "warnings"})
"""Their use of files and of the clock is no effect of the code's."""
_SEEDING = frozenset({"manual_seed", "seed", "set_state"})
"""Methods of PyTorch's generators. Each of its ways to seed one ends in these."""


class Cause(NamedTuple):
    """Why a function's Python must run, as the end of a sentence that begins with "it"."""

    what: str
    origin: Origin


class Watch:
    def __init__(
        self, history: History, defer: Callable[..., None], *, lends: bool, is_reused: bool = True
    ) -> None:
        self.snapshot = Snapshot(history, lends=lends, is_reused=is_reused)
        self.defer = defer
        """Has an action taken after each run."""
        self.cause: Cause | None = None
        """Why this trace can serve only the call that it was made for."""
        self.wants_eager: Cause | None = None
        """Why even that call would be better served by running the code as it is."""
        self._import: FrameType | None = None
        self._growing: list[tuple[Holding, int]] = []
        """The list whose `append` or `extend` is running, with its length before."""
        self._nested: set[CodeType] = set()
        self._modes: dict[str, tuple[array_libraries.ArrayLibrary, Any]] = {}

    def serves_once(self, what: str, origin: Origin | None = None) -> None:
        self.cause = self.cause or Cause(what, origin or caller())

    def prefer_eager(self, what: str) -> None:
        self.wants_eager = self.wants_eager or Cause(what, caller())
        self.serves_once(what)

    def note_text(self) -> None:
        self.prefer_eager("puts a tensor into text")

    def note_read(self, array: Any) -> None:
        """Python is about to see the values of an array, which must then stay the same."""
        if self.snapshot.is_reused:
            self.snapshot.blame(None)
            self.snapshot.expect_value(self.snapshot.variable_for(array), array)

    def require_modes(self, package: str) -> None:
        """Requires its switches as they were when the trace began."""
        if package in self._modes:
            library, modes = self._modes[package]
            self.snapshot.blame(None)
            guard = self.snapshot.guard
            guard.expect_equal(guard.call(type(library).modes, guard.constant(library)), modes)

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for package, library in (
                array_libraries.reporting().items() if self.snapshot.is_reused else ()
            ):
                self._modes[package] = library, library.modes()
                stack.enter_context(library.reporting_to(self))
            profiler = sys.getprofile()
            sys.setprofile(hook := self._event)
            try:
                yield
            finally:
                if sys.getprofile() is not hook:
                    self.serves_once("starts a profiler")
                else:
                    _resume(profiler)
        self._note_hidden_effects()

    # Events

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._import:
            self._import = None if event == "return" and frame is self._import else self._import
        elif event == "call":
            owner = owner_of_file(frame.f_code.co_filename)
            if owner is Owner.STANDARD:
                self._enter_standard_library(frame)
            elif owner is not Owner.MACHINERY:
                if not _is_generated_for_machinery(frame):
                    self._enter(frame, owner)
            elif _package_of(frame) == "scipy":
                self._widen_arguments(frame, deep=True)
        elif event == "c_call":
            if _is_seeding(frame, argument):
                self.prefer_eager("seeds a random generator")
            elif owner_of_file(frame.f_code.co_filename) is not Owner.MACHINERY:
                self._call_builtin(frame, argument)
            elif argument is open and _package_of(frame) in ("numpy", "scipy", "torch"):
                self.serves_once("uses a file")
        elif (
            self._growing
            and event == "c_return"
            and argument.__self__ is self._growing[-1][0].store.holder
            and argument.__name__ in ("append", "extend")
        ):
            holding, length = self._growing.pop()
            holding.appended += range(length, len(holding.store.holder))

    def _enter(self, frame: FrameType, owner: Owner) -> None:
        snapshot, code = self.snapshot, frame.f_code
        names = names_of(code)
        if not snapshot.has_run(code):
            if code.co_freevars and owner is Owner.USER and snapshot.is_reused:
                self._find_closure(code)
            self._nested.update(x for x in code.co_consts if isinstance(x, CodeType))
            variables = snapshot.add_code(code, names, frame.f_globals)
            if "print" in names.globals and "print" not in frame.f_globals:
                snapshot.lend(variables, "print", _print)
            if "globals" in names.globals:
                snapshot.widen(frame.f_globals)
            for module in names.imports:
                snapshot.add_root(sys.modules.get(module))
                snapshot.add_root(sys.modules.get(module.partition(".")[0]))
        if names.is_reflective:
            for value in list(frame.f_locals.values()):
                snapshot.widen(value)
            # Python 3.11 writes `f_locals` back, which must not undo a loan to a cell.
            _ = frame.f_locals

    def _find_closure(self, code: CodeType) -> None:
        """Of a function that was called from where no name leads, such as a table of ours."""
        if code not in self._nested and not self.snapshot.knows_function(code):
            for function in gc.get_referrers(code):
                if type(function) is FunctionType and function.__code__ is code:
                    self.snapshot.add_root(function)

    def _enter_standard_library(self, frame: FrameType) -> None:
        code, package = frame.f_code, _package_of(frame)
        if code.co_name == "_find_and_load":
            self._import = frame
        elif code is os.getenv.__code__ and _responsible(frame):
            self.snapshot.add_root(os.environ)
        elif code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self.serves_once("draws a random number", _responsible(frame))
        elif code is logging.Logger.isEnabledFor.__code__ and _responsible(frame, "logging"):
            ask = functools.partial(frame.f_locals["self"].isEnabledFor, frame.f_locals["level"])
            self.snapshot.guard.expect(self.snapshot.guard.call(ask), ask())
        elif code is logging.Logger.handle.__code__ and (origin := _responsible(frame, "logging")):
            self.serves_once("logs", origin)
        elif package == "queue" and (origin := _responsible(frame)):
            self.serves_once("uses a queue", origin)
        elif package not in OWN_BOOKKEEPING:
            self._widen_arguments(frame, deep=package != "functools")

    def _widen_arguments(self, frame: FrameType, *, deep: bool) -> None:
        """Code that is not followed may read all of what it is given."""
        if frame.f_back and _responsible(frame.f_back):
            for value in list(frame.f_locals.values()):
                self.snapshot.widen(value, deep=deep)

    def _call_builtin(self, frame: FrameType, function: Any) -> None:
        owner, name = function.__self__, function.__name__
        if name in ("append", "extend") and (visit := self.snapshot.visits.get(id(owner))):
            lists = [x for x in visit.holdings if isinstance(x.store, Elements)]
            self._growing += [(holding, len(owner)) for holding in lists]
        if name == "is_inference_mode_enabled" and any(
            x.inference for _, x in self._modes.values()
        ):
            self.prefer_eager("asks for inference mode")  # Fakes must run outside it.
        if isinstance(owner, io.StringIO | io.BytesIO) and id(owner) not in self.snapshot.visits:
            return
        module = function.__module__ or type(owner).__module__
        what = _BUILTIN_EFFECTS.get(name) or _EFFECTS.get(module)
        if what and name != "fspath" and (origin := _responsible(frame)):
            self.serves_once(what, origin)

    # Effects that show only afterwards

    def _note_hidden_effects(self) -> None:
        snapshot = self.snapshot
        for package in self._modes:
            if any(_package_of_object(x.value) == package for x in snapshot.visits.values()):
                self.require_modes(package)
        for state in snapshot.generators:
            if state.has_moved:
                self.serves_once("draws a random number", snapshot.origin_of(state.generator))
        for value, what in snapshot.opaque:
            self.serves_once(what, snapshot.origin_of(value))
        for array in self.changed_arrays():
            self.serves_once("writes to an array from outside", snapshot.origin_of(array))
        if len(snapshot.visits) > MOST_OBJECTS:
            self.serves_once(f"reaches more than {MOST_OBJECTS:,} Python objects")

    def changed_arrays(self) -> list[Any]:
        return [x for x, before in self.snapshot.read_arrays.values() if content(x) != before]

    def rewind(self) -> None:
        """Undoes what can be undone of those effects, so that the code can run again."""
        for state in self.snapshot.generators:
            state.rewind()
        for array in self.changed_arrays():
            memory = array_libraries.library_for(array).to_numpy(array)
            before = np.frombuffer(self.snapshot.read_arrays[id(array)][1], memory.dtype)
            memory[...] = before.reshape(memory.shape)


def _resume(profiler: Any) -> None:
    """A hook that is written in C is no function, and only its own profiler can put it back."""
    sys.setprofile(profiler if callable(profiler) else None)
    if callable(profiler) or profiler is None:
        return
    if hasattr(profiler, "enable"):
        profiler.enable()
    else:
        message = "Tracing has stopped your profiler. Call the function once before you start it."
        warnings.warn_explicit(message, RuntimeWarning, *caller())


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_generated_for_machinery(frame: FrameType) -> bool:
    """As the methods of its dataclasses are, which have no file."""
    is_generated = frame.f_code.co_filename == "<string>"
    return is_generated and owner_of_module(frame.f_globals.get("__name__")) is Owner.MACHINERY


def _package_of_object(value: Any) -> str:
    is_module = type(value) is type(sys)
    is_builtin = type(value) is type(len)
    name = value.__name__ if is_module else (value if is_builtin else type(value)).__module__
    return str(name).partition(".")[0]


def _is_seeding(frame: FrameType, function: Any) -> bool:
    """Whether followed code seeds a generator of PyTorch's, through any of PyTorch's wrappers."""
    if function.__name__ not in _SEEDING or _package_of_object(function.__self__) != "torch":
        return False
    while _package_of(frame) in ("torch", "contextlib") and frame.f_back:
        frame = frame.f_back
    return _responsible(frame) is not None


def _responsible(frame: FrameType, through: str = "") -> Origin | None:
    """The followed line that led here through the standard library alone, if one did."""
    while (owner := owner_of_file(frame.f_code.co_filename)) is Owner.STANDARD and frame.f_back:
        if _package_of(frame) in _SILENT and _package_of(frame) != through:
            return None
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno) if owner.is_followed else None


def _print(*args: Any, **kwargs: Any) -> None:
    """Stands in for `print`, which then happens after each run and shows tensors' values."""
    watch, file = current.watch, kwargs.get("file")
    if watch is None or (file is not None and id(file) not in watch.snapshot.visits):
        builtins.print(*args, **kwargs)
    else:
        watch.defer(print_later, args, kwargs)


def print_later(args: Any, kwargs: Any) -> None:
    builtins.print(*args, **kwargs)
