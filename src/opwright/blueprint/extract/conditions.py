"""The numbers with which a user's code compares, at which it may take another branch.

`len(x)` is a plain int, so nothing can follow a length through Python. Instead, each function that
runs is searched for conditions, and the names in them are looked up as it returns.
"""

import dis
import functools
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice, permutations
from types import CodeType, FrameType
from typing import Any

import numpy as np

from opwright.frontend.tensor.tensor import Tensor
from opwright.nn import Module

_LIBRARIES = {*sys.stdlib_module_names, "opwright", "numpy", "msgspec"}
_TESTS = {"COMPARE_OP", "CONTAINS_OP", "BINARY_SUBSCR"}
_TESTING_WORDS = {"%", "//", "&", ">>", "[]", "get", "min", "max", "range", "divmod"}
_MOST_ITEMS = 64
_MOST_COMBINED = 12


class Conditions:
    def __init__(self) -> None:
        self.has_user_code = False
        self.stated: set[int] = set()
        """The numbers that stand in a condition."""
        self.combined: set[int] = set()
        """Sums, differences, products and quotients of those in one condition."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self._entered)
        try:
            yield
        finally:
            sys.settrace(outer)

    def _entered(self, frame: FrameType, event: str, _: Any) -> Any:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _LIBRARIES or package.startswith("namedtuple_"):
            return None
        self.has_user_code, frame.f_trace_lines = True, False
        return self._left

    def _left(self, frame: FrameType, event: str, result: Any) -> Any:
        scope = {**frame.f_globals, **frame.f_locals}
        if isinstance(result, int):  # As in `length == self.limit()`.
            self.stated.add(result)
        for constants, names in _conditions_in(frame.f_code):
            values = [*constants, *(scope[x] for x in names if x in scope)]
            numbers = {n for x in values for n in _numbers_in(x, names)}
            self.stated |= numbers
            for a, b in permutations(sorted(numbers - {0})[-_MOST_COMBINED:], 2):
                self.combined |= {a + b, a - b, a * b, a // b}
        return self._left


@functools.lru_cache(maxsize=1024)
def _conditions_in(code: CodeType) -> list[tuple[list[Any], set[str]]]:
    """For each condition, the constants and the names on its lines."""
    placed = [(x, _lines_of(x)) for x in dis.get_instructions(code)]
    found = []
    for lines in {y for x, y in placed if x.opname in _TESTS or x.argrepr in _TESTING_WORDS}:
        constants, names = list[Any](), set[str]()
        for x in (x for x, own in placed if own and own[0] in lines and "LOAD" in x.opname):
            if "CONST" in x.opname or "INT" in x.opname:
                constants.append(x.argval)
            else:
                names.update(x.argval if isinstance(x.argval, tuple) else [str(x.argval)])
        found.append((constants, names))
    return found


def _lines_of(instruction: dis.Instruction) -> range:
    first, last, *_ = instruction.positions or (None, None)
    return range(first or 0, (last or first or -1) + 1)


def _numbers_in(value: Any, names: set[str], depth: int = 3) -> Iterator[int]:
    """Also in its items and its attributes of these names, without running any property."""
    parts: list[Any] = []
    if isinstance(value, int | np.integer):
        yield abs(int(value))
    elif isinstance(value, float | np.floating):
        yield abs(int(value)) if math.isfinite(value) else 0
    elif isinstance(value, Tensor | np.ndarray):
        yield from value.shape
    elif isinstance(value, range):
        parts = [value.start, value.stop]
    elif isinstance(value, Mapping):
        parts = list(islice(value.items(), _MOST_ITEMS))
    elif isinstance(value, tuple | list | set | frozenset):
        parts = list(islice(value, _MOST_ITEMS))
    else:
        members = value._members if isinstance(value, Module) else {}
        parts = [inspect.getattr_static(value, x, members.get(x)) for x in names]
    for part in parts if depth else ():
        if part is not None:
            yield from _numbers_in(part, names, depth - 1)
