"""What compiled code calls: the search for names, and each operation's general form."""

import ast
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import opwright as ow
from opwright.cortex import access, basics, operators, values
from opwright.cortex.access import element, is_indexable
from opwright.cortex.builtins import Builtins
from opwright.cortex.functions import (
    MISSING,
    OUTER,
    PRIVATE,
    WATCH,
    Frame,
    Function,
    Runtime,
    constant_key,
    function_key,
    unlink,
    variable_key,
)
from opwright.cortex.native import as_callable
from opwright.cortex.scalars import SCALARS, Scalar
from opwright.cortex.source import CortexError, Place, Source, located, suggestion
from opwright.cortex.templates import identifier
from opwright.cortex.values import DENSE, Varying, counted, kind_of, number
from opwright.errors import ArgumentError, DTypeError
from opwright.runtime.context import current

FILE_NAME = __file__.removesuffix("support.py") + "<compiled>"
"""Inside the package, so that the library's tracer takes compiled code for its own."""
NESTED_LOOPS = "nested loops"
"""The name of a Python function that holds a part of a Cortex function. See `loops.py`."""
Items = tuple[str | None, Iterable[Any], bool]
"""The suffix of a loop's second variable, its items, and whether it is counting.

The items of a loop that counts are pairs: a whole number from 0 as an integer and as a float.
"""
_EXACT = 2.0**53
FIRST_PAIRS = [(n, float(n)) for n in range(1024)]
"""A short inner loop starts often, and a slice of these is quick to make."""


def constant_error(name: str) -> ArgumentError:
    return ArgumentError(f"{name} is a constant, and cannot be changed.")


def unbound_error(name: str) -> ArgumentError:
    return ArgumentError(f"{name} is not a variable yet. Bind it with let.")


def check_writable(name: str, frame: Frame | None) -> None:
    """For a name that the running function has not bound."""
    while frame is not None and frame.get(variable_key(name), MISSING) is MISSING:
        frame = frame[OUTER]
    if frame is None:
        raise unbound_error(name)
    if frame.get(constant_key(name)) is True:
        raise constant_error(name)


def update_tensor(symbol: str, old: Any, other: Any) -> None:
    if not isinstance(old, ow.Tensor):
        raise ArgumentError(f"{symbol}= needs a variable, an element or a tensor.")
    operators.update_in_place(symbol, old, other)


def deferred(is_deferring: bool, value: Any) -> Any:
    return ow.lazy(value) if is_deferring and isinstance(value, ow.Tensor) else value


def items_of_range(start: Any, stop: Any, step: Any = 1.0) -> Items:
    are_numbers = type(start) is float and type(stop) is float and type(step) is float
    if are_numbers and step == 1.0 and 0.0 <= start <= stop < _EXACT and start.is_integer():
        first, end = math.trunc(start), math.ceil(stop)
        if end <= len(FIRST_PAIRS):
            return "_index", FIRST_PAIRS[first:end], True
        return "_index", zip(range(first, end), itertools.count(float(first), 1.0)), True
    length, numbers = counted(start, stop, step)
    if isinstance(numbers, range) and (not length or min(numbers[0], numbers[-1]) >= 0):
        return "_index", zip(numbers, map(float, numbers), strict=True), True
    return "_index", map(float, numbers), False


def items_of(value: Any) -> Items:
    if type(value) is dict:
        return "_value", value, False
    if type(value) in (list, str) or (isinstance(value, DENSE) and value.shape):
        return "_index", value, False
    if isinstance(value, (float, Varying, *DENSE)):
        count = number(value, "A loop's count")
        return None, *items_of_range(0.0, count - count % 1)[1:]
    raise DTypeError(f"Cannot loop over {kind_of(value)}.")


def floats_of(pairs: Iterable[tuple[int, float]]) -> Iterator[float]:
    return map(operator.itemgetter(1), pairs)


def with_seconds(items: Any) -> Iterator[tuple[Any, Any]]:
    """Each item, and the value of the loop's second variable."""
    return iter(items.items()) if type(items) is dict else zip(items, itertools.count(0.0))


def raised(error: Exception, source: tuple[str, str, int]) -> CortexError:
    """An error that leaves a compiled function, placed by that function's line number."""
    entry = error.__traceback__
    assert entry
    while entry.tb_next and entry.tb_next.tb_frame.f_code.co_name == NESTED_LOOPS:
        entry = entry.tb_next
    return located(error, Place(Source(*source), entry.tb_lineno - 1))


_FUNCTIONS: list[Any] = [
    *(bool, float, str, list, dict, slice, Exception, LookupError),
    *(abs, callable, globals, len, max, min, type, sys.getrefcount),
    *(math.ceil, math.floor, math.pow, math.sqrt, math.trunc, basics.rounded),
    *(access.as_key, access.copied, access.member, access.owned),
    *(access.write, access.write_to_member, values.truthy),
    *(operators.binary, operators.remainder, operators.unary, operators.updated),
    *(Function, Scalar, ArgumentError, constant_error, check_writable, update_tensor, deferred),
    *(items_of, items_of_range, floats_of, with_seconds, raised, unlink),
]
NAMES = {
    **{x.__name__: x for x in _FUNCTIONS},
    "MISSING": MISSING,
    "nan": math.nan,
    "FIRST_PAIRS": FIRST_PAIRS,
    "DECLINED": (ArithmeticError, LookupError, ValueError),
    "LONGEST_STRING": values.LONGEST_STRING,
}


class Support:
    """The part that belongs to one interpreter.

    A search for `name` is given what the running scope holds as its `variable` and as its
    `function`, and the frame that is `outer` to it.
    """

    def __init__(self, runtime: Runtime, builtins: Builtins) -> None:
        self._runtime, self.builtins = runtime, builtins
        methods: list[Any] = [self.read, self.target, self.apply, self.apply_name, self.defers]
        methods += [self.new_frame, runtime.lookup, runtime.deeper]
        runtime.names.update({x.__name__: x for x in methods})
        runtime.names.update(runtime=runtime, builtin=builtins.get)

    # For the compiler

    def plain_function(self, name: str, count: int) -> ast.expr | None:
        """The Python function behind a builtin, if `count` arguments can go straight to it."""
        if name not in basics.PLAIN:
            return None
        builtin = self.builtins.get(name)
        try:
            builtin.bind([None] * count, {})
        except ArgumentError:
            return None
        return self._named(name, builtin.function)

    def scalar_function(self, name: str, count: int) -> ast.expr | None:
        """The machine code of a builtin, if it has some for `count` numbers."""
        builtin = SCALARS.get(name)
        return self._named(name, builtin.on_numbers) if builtin and builtin.arity == count else None

    def _named(self, name: str, function: Any) -> ast.expr:
        self._runtime.names[f"builtin {name}"] = function
        return identifier(f"builtin {name}")

    # For compiled code

    def new_frame(self, outer: Frame, shared: tuple[str, ...], private: tuple[str, ...]) -> Frame:
        links = {OUTER: outer, WATCH: self._runtime.watch, PRIVATE: private}
        return dict.fromkeys(shared, MISSING) | links

    def read(self, name: str, variable: Any, function: Any, outer: Frame | None) -> Any:
        if variable is MISSING:
            variable = self._runtime.lookup(outer, variable_key(name))
        if variable is MISSING and (variable := self._function(name, function, outer)) is MISSING:
            raise self._unknown(name, outer)
        return variable

    def target(self, name: str, variable: Any, function: Any, outer: Frame | None) -> Any:
        """What `name[...]` indexes or calls."""
        if variable is MISSING:
            variable = self._runtime.lookup(outer, variable_key(name))
        if variable is not MISSING and (callable(variable) or is_indexable(variable)):
            return variable
        if callable(function := self._function(name, function, outer)):
            return function
        if variable is MISSING and function is MISSING:
            raise self._unknown(name, outer)
        return function if variable is MISSING else variable

    def _function(self, name: str, function: Any, outer: Frame | None) -> Any:
        if function is MISSING:
            function = self._runtime.lookup(outer, function_key(name))
        return self.builtins.get(name) if function is MISSING else function

    def _unknown(self, name: str, outer: Frame | None) -> ArgumentError:
        running = sys._getframe()
        while running.f_code.co_filename != FILE_NAME and running.f_back:
            running = running.f_back
        local = running.f_locals
        frames = [local, running.f_globals, *(local[x] for x in local if x.startswith("frame "))]
        keys: list[str] = []
        while outer is not None:
            frames.append(outer)
            keys += outer.get(PRIVATE, ())
            outer = outer[OUTER]
        keys += (key for frame in frames for key, value in frame.items() if value is not MISSING)
        known = {key.split(" ")[1] for key in keys if key.startswith(("var ", "func "))}
        close = suggestion(name, known | self.builtins.names)
        return ArgumentError(f"{name} is not defined.{close}")

    def apply(self, room: int, target: Any, args: list[Any], names: tuple[str, ...]) -> Any:
        """In a call, the last arguments are slices `name: value`, one for each of `names`."""
        if not callable(target):
            return element(target, args)
        keywords = {}
        if names:
            keywords = {name: x.stop for name, x in zip(names, args[-len(names) :], strict=True)}
            del args[-len(names) :]
        runtime, before = self._runtime, self._runtime.room
        try:
            runtime.room = room
            return as_callable(target).invoke(args, keywords)
        finally:
            runtime.room = before

    def apply_name(
        self,
        room: int,
        name: str,
        variable: Any,
        function: Any,
        outer: Frame | None,
        args: list[Any],
        names: tuple[str, ...],
    ) -> Any:
        target = self.target(name, variable, function, outer)
        try:
            return self.apply(room, target, args, names)
        except ow.Error as error:
            if not is_indexable(target) or self._function(name, function, outer) is MISSING:
                raise
            note = f"{name} is {kind_of(target)}, which hides the function."
            raise ArgumentError(f"{error.message} {note}") from None

    def defers(self, target: Any) -> bool:
        return target is self.builtins.get("lazy") and not current.trace
