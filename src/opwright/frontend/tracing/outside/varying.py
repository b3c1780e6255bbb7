"""Stand-ins for outside numbers and arrays that change from call to call.

One that meets a tensor becomes an input of the program. Arithmetic on it is repeated by the guard,
and so is a comparison, whose answer must stay the same. Whatever else needs its value gets that,
and the trace then holds for that value alone. Outside its trace it is just the value.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from opwright.frontend.tensor.methods import METHODS, Methods
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.tracing.outside.guard import GuardWriter
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.ir.polynomials import evaluated
from opwright.ir.sizes import Size, estimate, is_symbolic
from opwright.runtime import array_libraries
from opwright.runtime.context import current
from opwright.runtime.operation import Operation


class Observer(Protocol):
    """What a stand-in needs of the snapshot that lends it."""

    guard: GuardWriter
    symbols: Any

    def blame(self, name: str | None) -> None: ...
    def expect_kind(self, variable: str, value: Any) -> None: ...
    def expect_value(self, variable: str, value: Any) -> None: ...


_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = "lt le gt ge eq ne neg pos abs invert"
_OF_SIZES = {
    bool,
    *(getattr(operator, x) for x in "add sub mul floordiv mod lt le gt ge eq ne neg abs".split()),  # noqa: SIM905
}
"""These take formulas, and what they assume becomes a condition on the sizes."""
_OF_FLOATS = {getattr(operator, x) for x in ("add", "sub", "mul", "truediv", "pow", "neg")}
_FORM = ("shape", "dtype", "ndim", "size")
_PURE_METHODS = frozenset(
    "astype clip copy flatten item max mean min ravel reshape squeeze std sum transpose".split()  # noqa: SIM905
)
_WRITING_FUNCTIONS = ("copyto", "fill_diagonal", "place", "put", "save", "nan_to_num")


class Varying:
    __slots__ = ("_size", "_snapshot", "_steps", "_value", "_variable")

    def __init__(
        self, snapshot: Observer, value: Any, variable: Callable[[], str], size: Size | None = None
    ) -> None:
        self._snapshot, self._value, self._variable = snapshot, value, variable
        self._size = size
        """Its formula, if it is a symbolic size."""
        self._steps: tuple[Any, ...] = ()
        """A function and its operands, if the graph must compute it from sizes."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """So that `isinstance` answers as for the value."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array_") or not hasattr(self._value, name):
            raise AttributeError(f"{type(self._value).__name__!r} has no attribute {name!r}.")
        if name in _FORM:
            return getattr(self._value, name)
        if name == "T":
            return computed(operator.attrgetter(name), self)
        if name in _PURE_METHODS:
            return lambda *args, **kwargs: called(
                getattr(type(self._value), name), (self, *args), kwargs
            )
        return getattr(fixed(self), name)

    def __bool__(self) -> bool:
        return bool(computed(bool, self))

    def __round__(self, *digits: Any) -> Any:
        return computed(round, self, *digits)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(fixed(self), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "at":
            return ufunc.at(*map_leaves(fixed, args))
        return called(getattr(ufunc, method), args, kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*map_leaves(fixed, args), **map_leaves(fixed, kwargs or {}))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return computed(copy.copy, self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([fixed(self)], 0)


class VaryingNumber(Varying):
    __slots__ = ()


class VaryingArray(Varying):
    __slots__ = ()

    def __len__(self) -> int:
        return len(self._value)

    def __iter__(self) -> Any:
        return (self[n] for n in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return computed(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        fixed(self)[map_leaves(fixed, index)] = fixed(value)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__.startswith(_WRITING_FUNCTIONS):
            return function(*map_leaves(fixed, args), **map_leaves(fixed, kwargs))
        return called(function, args, kwargs)


def is_varying(value: Any) -> bool:
    return issubclass(type(value), Varying)


def is_varying_number(value: Any) -> bool:
    return issubclass(type(value), VaryingNumber)


def is_live(value: Any) -> bool:
    """Whether it is a stand-in of the trace that this thread is making."""
    return is_varying(value) and bool(current.watch and current.watch.snapshot is value._snapshot)


def present(value: Any) -> Any:
    """Its value for this call, which the trace must not come to depend on."""
    return value._value if is_varying(value) else value


def fixed(value: Any) -> Any:
    """Its value, for which alone the trace then holds."""
    if is_symbolic(length := _formula(value)):
        return operator.index(length)
    if is_live(value):
        map_leaves(fixed, value._steps[1:])
        value._snapshot.blame(None)
        value._snapshot.expect_value(value._variable(), value._value)
    return present(value)


def _formula(value: Any) -> Any:
    return value._size if is_live(value) and value._size is not None else value


def as_length(value: Any) -> Any:
    """What the library gets for a user's number: a symbolic size stays one."""
    return length if is_symbolic(length := _formula(value)) else fixed(value)


def for_user(value: Any) -> Any:
    """What users' code gets for a symbolic size. Unlike that, it may be kept, or be a key."""
    if not (is_symbolic(value) and current.watch):  # A gradient's rule may run after the trace.
        return value
    snapshot = current.watch.snapshot

    def variable() -> str:
        guard = snapshot.guard
        values = guard.assign(guard.call(snapshot.symbols.pattern.values_for, "call.lengths()"))
        return str(guard.assign(guard.call(evaluated, guard.constant(value.terms), values)))

    return snapshot.symbols.stand_in_class(snapshot, estimate(value), variable, value)


def stand_in_for(snapshot: Observer, value: Any, variable: Callable[[], str]) -> Varying | None:
    """None for a kind of value that cannot vary."""
    if type(value) in (int, float) or isinstance(value, np.floating):
        return VaryingNumber(snapshot, value, variable)
    library = array_libraries.library_of(value)
    return (
        VaryingArray(snapshot, value, variable) if library and library.can_stand_in(value) else None
    )


def computed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which the guard computes again for each call."""
    lengths = list(map(_formula, args))
    if function in _OF_SIZES and all(type(x) in (int, Size) for x in lengths):
        return for_user(function(*lengths))
    args = tuple(x if is_varying(x) else map_leaves(fixed, x) for x in map(for_user, args))
    result = function(*map(present, args))
    if not (live := [x for x in args if is_live(x)]):
        return result
    snapshot, guard = live[0]._snapshot, live[0]._snapshot.guard
    if is_unguarded(live[0]):
        return _without_guard(snapshot, function, args, result)
    snapshot.blame(None)
    operands = [x._variable() if is_live(x) else guard.constant(_private(x)) for x in args]
    variable = guard.assign(guard.call(function, *operands))
    if (stand_in := stand_in_for(snapshot, result, lambda: variable)) is not None:
        snapshot.expect_kind(variable, result)
        return stand_in
    if isinstance(result, bool | np.generic):
        guard.expect(variable, result)
    else:
        map_leaves(fixed, live)
    return result


def is_unguarded(value: Any) -> bool:
    """Whether it stands in a trace for a file or another compiler, where only conditions count."""
    symbols = value._snapshot.symbols if is_live(value) else None
    return bool(symbols and not symbols.is_guarded)


def _without_guard(snapshot: Observer, function: Any, args: Any, result: Any) -> Any:
    """The graph repeats arithmetic on floats. Anything else fixes the sizes that it comes from."""
    are_numbers = all(type(present(x)) in (int, float) for x in (*args, result))
    if function not in _OF_FLOATS or not are_numbers or type(result) is not float:
        map_leaves(fixed, args)
        return result
    stand_in = VaryingNumber(snapshot, result, lambda: snapshot.guard.constant(result))
    stand_in._steps = (function, *args)
    return stand_in


def _private(value: Any) -> Any:
    return map_leaves(lambda x: x.copy() if type(x) is np.ndarray else x, present(value))


def called(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = map_leaves(fixed, kwargs)
    if "out" in kwargs:
        return function(*map_leaves(fixed, args), **kwargs)
    return computed((lambda *given: function(*given, **kwargs)) if kwargs else function, *args)


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        for x in leaves(args):
            library = None if is_varying(x) else array_libraries.library_of(x)
            if isinstance(x, Methods) or (library and not library.can_stand_in(x)):
                return NotImplemented  # The tensor's own operator takes over.
        return computed(function, *(args[::-1] if reflected else args))

    return method


def _on_the_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*map(fixed, args))


for _name in _BINARY.split():
    _function = getattr(operator, f"__{_name}__")
    setattr(Varying, f"__{_name}__", _operator(_function))
    setattr(Varying, f"__r{_name}__", _operator(_function, reflected=True))
    setattr(VaryingArray, f"__i{_name}__", _on_the_value(getattr(operator, f"__i{_name}__")))
for _name in _OTHERS.split():
    setattr(Varying, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (divmod, math.floor, math.ceil, math.trunc):
    setattr(Varying, f"__{_function.__name__}__", _operator(_function))
for _function in (float, int, complex, str, repr, format, hash, operator.index):
    setattr(Varying, f"__{_function.__name__}__", _on_the_value(_function))


class _VaryingLibrary(array_libraries.ArrayLibrary):
    """For ops that look at an array before they adopt it, and for other threads."""

    name = "NumPy"
    yields = True

    def describe(self, array: Varying) -> tuple[Shape, DType]:
        return array_libraries.library_for(array._value).describe(array._value)

    def requires_grad(self, array: Varying) -> bool:
        return False

    def to_numpy(self, array: Varying) -> NDArray[Any]:
        return array_libraries.library_for(array._value).to_numpy(fixed(array))

    def from_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def call(self, operation: Operation, arrays: Sequence[Any]) -> Sequence[Any]:
        given = list(map(np.asarray, arrays))
        return array_libraries.library_for(given[0]).call(operation, given)


METHODS["for_user"] = for_user
array_libraries.register(VaryingArray, _VaryingLibrary())
