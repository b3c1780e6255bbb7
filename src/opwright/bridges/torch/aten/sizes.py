"""Our symbolic sizes as those of PyTorch's fake tensors, and back.

PyTorch reasons in SymPy, and notes what it assumes as guards. Evaluating those on our own sizes
makes them conditions of the trace.
"""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from opwright.frontend.tracing.families import Symbols
from opwright.frontend.tracing.outside.varying import VaryingNumber, as_length, for_user, is_live
from opwright.ir import polynomials
from opwright.ir.sizes import Size, is_symbolic
from opwright.runtime.context import current

_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": operator.pow,
    "PowByNatural": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": max,
    "Min": min,
    "Abs": abs,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "Not": operator.not_,
}


class _Length(VaryingNumber, torch.SymInt):
    """Python code takes it for an int. PyTorch's parser does not ask for its value."""

    # With one, the parser would take it for the whole list in `x.expand(batch, -1)`.
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @cached_property
    def node(self) -> Any:
        return theirs(self._size).node


class _Lengths(tuple[Any, ...]):
    """A `torch.Size`, which itself would turn stand-ins into plain `SymInt`s."""

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Lengths(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return _Lengths((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return _Lengths((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"torch.Size({list(self)})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """One that was kept as a key is saved and copied as what it stands for."""
        return torch.Size, (tuple(map(int, self)),)

    def numel(self) -> Any:
        return math.prod(self)


class Twins:
    """PyTorch's symbol for each of a trace's."""

    has_raised = False

    def __init__(self, symbols: Symbols) -> None:
        self.environment = environment = ShapeEnv()
        self.theirs: list[Any] = []
        self._ours: dict[Any, Any] = {}
        for n, value in enumerate(symbols.assumptions.values[: symbols.count]):
            symbol = environment.create_symbol(value, ConstantSource(f"s{n}"), DimDynamic.DYNAMIC)
            self.theirs.append(environment.create_symintnode(symbol, hint=value))
            self._ours[symbol] = Size(polynomials.symbol(n))
        symbols.stand_in_class = _Length

    def translated(self, x: Any) -> Any:
        """A SymPy expression. One that we cannot follow fixes its symbols."""
        kind = type(x).__name__
        if x in self._ours:
            return self._ours[x]
        if kind in ("And", "Or"):
            return (all if kind == "And" else any)(map(self.translated, x.args))
        if kind in _OPERATORS and all(
            y.is_integer or y.is_Boolean or y.is_Relational for y in x.args
        ):
            return _OPERATORS[kind](*map(self.translated, x.args))
        value = x.xreplace({y: operator.index(self._ours[y]) for y in x.free_symbols})
        return bool(value) if value.is_Boolean else (int if value.is_integer else float)(value)

    def take_guards(self) -> None:
        checks: Any = (x for xs in self.environment.deferred_runtime_asserts.values() for x in xs)
        for guard in (*self.environment.guards, *checks):
            holds = self.translated(guard.expr)
            assert holds
        for symbol, size in self._ours.items():
            bounds = self.environment.var_to_range[symbol]
            holds = size >= int(bounds.lower) and (
                not bounds.upper.is_Integer or size <= int(bounds.upper)
            )
            assert holds


def twins() -> Twins | None:
    symbols = current.watch.snapshot.symbols if current.watch else None
    if symbols and not symbols.twins:
        symbols.twins = Twins(symbols)
    return symbols.twins if symbols else None


def shape_rules() -> AbstractContextManager[None]:
    """Some of PyTorch's in C++ take only plain sizes. Those in Python take symbols too."""
    return enable_python_dispatcher() if twins() else nullcontext()


def theirs(value: Any) -> Any:
    """For a leaf or a slice."""
    if type(value) is slice:
        return slice(*map(theirs, (value.start, value.stop, value.step)))
    if not is_symbolic(value := as_length(value)):
        return value
    found = twins()
    assert found
    return polynomials.evaluated(value.terms, found.theirs)


def ours(value: Any) -> Any:
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if is_live(value):
        return as_length(value)
    found = twins()
    # Another compiler's sizes are fixed, as they are for any other Python code.
    is_own = found and value.node.shape_env is found.environment
    return found.translated(value.node.expr) if found and is_own else value.node.pytype(value)


def shape_of(x: torch.Tensor) -> tuple[Any, ...]:
    return tuple(map(ours, x.shape))


def shown(result: Any) -> Any:
    """What the traced code gets for the result of one of PyTorch's functions."""
    if type(result) in (torch.SymInt, torch.SymFloat, torch.SymBool):
        return for_user(ours(result))
    if type(result) in (torch.Size, tuple) and any(type(n) is torch.SymInt for n in result):
        return (_Lengths if type(result) is torch.Size else tuple)(map(shown, result))
    return result


def present(value: Any) -> Any:
    """Its value in this call, which the trace does not come to depend on."""
    return value.node.hint if type(value) in (torch.SymInt, torch.SymFloat) else value
