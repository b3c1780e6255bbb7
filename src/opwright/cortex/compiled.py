"""`jit[f]`. The library follows tensors. This adds numbers, and variables from outside `f`."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import opwright as ow
from opwright.cortex.functions import MISSING, Frame, Runtime, Watch
from opwright.cortex.history import ARGUMENTS
from opwright.cortex.native import Builtin, as_callable
from opwright.cortex.values import TENSORS, Varying, followed, kind_of, leaves_of, mapped
from opwright.errors import DTypeError, TraceError
from opwright.frontend.tensor import trees
from opwright.runtime.array_libraries import settled
from opwright.runtime.context import current

_Slot = tuple[int, str]
_TOLERATED_TRACES = 16


class _Outside(Watch):
    """The outer variables that the function has read.

    A number is read afresh on each call. Anything else is taken as it is until its variable is
    seen to hold something else, and from then on is passed in like an argument. Holding on to an
    array makes a write to it copy it, so identity is enough to tell.
    """

    def __init__(self) -> None:
        self._steady: dict[_Slot, tuple[Frame, Any]] = {}
        self.changing: dict[_Slot, Frame] = {}
        self.passed: dict[_Slot, Any] = {}

    def read(self, frame: Frame, key: str) -> Any:
        if (slot := (id(frame), key)) in self.passed:
            return self.passed[slot]
        value = frame.get(key, MISSING)
        self._steady[slot] = frame, value
        return Varying(lambda: frame[key]) if type(value) is float else followed(value)

    def present_values(self) -> list[Any]:
        for slot, (frame, old) in list(self._steady.items()):
            new = frame.get(slot[1], MISSING)
            if new is not old and not (type(new) is type(old) is float):
                self.changing[slot] = self._steady.pop(slot)[0]
        return [frame.get(key, MISSING) for (_, key), frame in self.changing.items()]


class _Form:
    """A call's values apart from its numbers and tensors. It selects the compiled program."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self._key = _outline(values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Form) and self._key == other._key


def _outline(value: Any) -> Hashable:
    if type(value) is list:
        return list, *[_outline(x) for x in value]
    if type(value) is dict:
        return dict, *[(key, _outline(x)) for key, x in value.items()]
    if type(value) is float or isinstance(value, TENSORS):
        return type(value) is float
    return ("plain", value) if type(value) in (str, bool) else ("object", id(value))


class Compiled(Builtin):
    def __init__(self, function: Any, runtime: Runtime) -> None:
        super().__init__(function.__name__, function)
        self._function, self._runtime, self._outside = function, runtime, _Outside()
        self._numbers: list[float] = []
        self._traces = 0

        def program(form: _Form, tensors: list[Any]) -> Any:
            return self._traced(form, tensors)

        program.__name__ = function.__name__
        self._program = ow.jit(program)

    def invoke(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        if current.trace:
            return self._function.invoke(args, keywords)
        values = mapped(settled, [args, keywords, self._outside.present_values()])
        leaves = leaves_of(values)
        self._numbers = [x for x in leaves if type(x) is float]
        form, tensors = _Form(values), [x for x in leaves if isinstance(x, TENSORS)]
        token = ARGUMENTS.set([x for x in trees.leaves(tensors) if isinstance(x, ow.Tensor)])
        try:
            result = self._program(form, tensors)
        finally:
            ARGUMENTS.reset(token)
            # The form is kept as a key, and needs to keep alive only what it knows by identity.
            form.values = [x for x in leaves if not isinstance(x, TENSORS)]
        return mapped(lambda x: x.read() if type(x) is Varying else x, result)

    def _traced(self, form: _Form, tensors: list[Any]) -> Any:
        self._traces += 1
        if self._traces == _TOLERATED_TRACES:
            warnings.warn(
                f"{self.__name__} has been compiled {self._traces} times: once for each shape, "
                "and for each value of a number that decides a branch, a count or an index.",
                RuntimeWarning,
                stacklevel=1,
            )
        stand_ins, positions = iter(tensors), iter(range(len(self._numbers)))

        def stand_in(value: Any) -> Any:
            if type(value) is float:
                return Varying(self._reader(next(positions)))
            return next(stand_ins) if isinstance(value, TENSORS) else followed(value)

        args, keywords, outer = mapped(stand_in, form.values)
        self._outside.passed = dict(zip(self._outside.changing, outer, strict=True))
        with self._runtime.watching(self._outside):
            result = self._function.invoke(args, keywords)
        if any(callable(x) for x in leaves_of(result)):
            raise TraceError("A compiled function cannot return a function.")
        return result

    def _reader(self, position: int) -> Callable[[], float]:
        return lambda: self._numbers[position]


def jit(runtime: Runtime, function: Any) -> Compiled:
    if not callable(function):
        raise DTypeError(f"jit needs a function, not {kind_of(function)}.")
    return Compiled(as_callable(function), runtime)
