"""What code has assumed of symbolic sizes while it ran, and for which other sizes that holds."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias

from opwright.errors import Origin, caller
from opwright.ir import polynomials
from opwright.ir.polynomials import QUOTIENT, Polynomial

Values: TypeAlias = tuple[int, ...]
"""Of the symbols, by number."""
Relation: TypeAlias = Literal[">=", "==", "!="]
"""Of a polynomial to 0."""
HOLDS: dict[str, Callable[[Any], Any]] = {
    ">=": lambda x: x > -1,  # Compared with 0, a size that is now 0 or 1 would be fixed.
    "==": lambda x: x == 0,
    "!=": lambda x: x != 0,
}


@dataclass(frozen=True)
class Conditions:
    given: int
    derived: tuple[Polynomial, ...]
    """The further symbols, which follow the `given` ones and are computed from earlier ones."""
    relations: tuple[tuple[Polynomial, Relation], ...]

    def __getstate__(self) -> dict[str, Any]:
        return {"given": self.given, "derived": self.derived, "relations": self.relations}

    @cached_property
    def check(self) -> Callable[..., Values | None]:
        """From the given symbols' values to those of all, or None if a relation fails."""
        names = [f"s{n}" for n in range(self.given + len(self.derived))]
        pairs = zip(names[self.given :], map(polynomials.text, self.derived), strict=True)
        lines = [f"{name} = {text}" for name, text in pairs]
        # In their order, so that a divisor has been tested before anything divides by it.
        lines += [f"if not {polynomials.text(p)} {x} 0: return" for p, x in self.relations]
        lines.append(f"return ({''.join(f'{x}, ' for x in names)})")
        namespace: dict[str, Any] = {}
        exec("\n ".join([f"def check({', '.join(names[: self.given])}):", *lines]), namespace)
        check: Callable[..., Values | None] = namespace.pop("check")
        return check


class NewEquationError(Exception):
    """The compiler needs a size's value. It starts again, with that in the size's place."""


class Assumptions:
    """Sizes answer as their present values would, and each answer becomes a condition.

    A trace compares sizes exactly. The compiler takes two different formulas to be unequal, which
    costs at most an optimisation, and so one plan also serves where they are equal by chance.
    """

    def __init__(self, values: Sequence[int], *, is_exact: bool) -> None:
        self.values, self.is_exact, self._given = list(values), is_exact, len(values)
        self.solved: dict[int, Polynomial] = {}
        """What the equations so far say of some symbols, in terms of the others."""
        self.fixed_at: dict[int, Origin] = {}
        """The line of a trace that has reduced each symbol to a number."""
        self._derived: list[Polynomial] = []
        self._relations: dict[tuple[Polynomial, Relation], None] = {}
        self._known: dict[Polynomial, int] = {}

    def value(self, p: Polynomial) -> int:
        if (found := self._known.get(p)) is None:
            found = self._known[p] = polynomials.evaluated(p, self.values)
        return found

    def is_negative(self, p: Polynomial) -> bool:
        is_so = self.value(p) < 0
        self._assume(polynomials.add(polynomials.constant(-1), p, -1) if is_so else p, ">=")
        return is_so

    def is_zero(self, p: Polynomial) -> bool:
        is_so = self.value(p) == 0
        self._assume(p, "==" if is_so else "!=")
        if is_so and polynomials.substituted(p, self.solved):
            self._solve(p)
            if not self.is_exact:
                raise NewEquationError
        return is_so

    def _assume(self, p: Polynomial, relation: Relation) -> None:
        if polynomials.as_number(p) is None:
            self._relations[p, relation] = None

    def start_again(self) -> None:
        """Only the equations are kept."""
        self._relations = {x: None for x in self._relations if x[1] == "=="}

    def fix_all(self) -> None:
        self.solved = dict(enumerate(map(polynomials.constant, self.values)))

    def _solve(self, equation: Polynomial) -> None:
        """Removes symbols until it is true of itself: `T % 4 == 0` makes `T` a new `4 * n`."""
        while p := polynomials.substituted(equation, self.solved):
            present = polynomials.symbols(p)
            alone = {x: n for x in present for y, n in p if ((y, 1),) == polynomials.symbol(x)}
            linear = [x for x, n in alone.items() if abs(n) == 1 and present.count(x) == 1]
            quotients = [x for x in polynomials.factors(p) if x[0] == QUOTIENT]
            divisor = polynomials.as_number(quotients[-1][2]) if quotients else None
            if linear:
                number = max(linear)
                value = polynomials.add(polynomials.symbol(number), p, -alone[number])
            elif divisor:
                number = polynomials.symbols(quotients[-1][1])[0]
                value = self._in_blocks(number, abs(divisor))
            else:
                number = max(present)
                value = polynomials.constant(self.values[number])
            self._assume(polynomials.add(polynomials.symbol(number), value, -1), "==")
            known = {number: value}
            self.solved = {x: polynomials.substituted(y, known) for x, y in self.solved.items()}
            self.solved |= known
            if self.is_exact and polynomials.as_number(value) is not None:
                self.fixed_at[number] = caller()

    def _in_blocks(self, number: int, size: int) -> Polynomial:
        blocks, rest = divmod(self.values[number], size)
        if blocks < 2:
            return polynomials.constant(self.values[number])
        whole = polynomials.floor_division(polynomials.symbol(number), polynomials.constant(size))
        self._derived.append(whole)
        self.values.append(blocks)
        count = polynomials.symbol(len(self.values) - 1)
        self._assume(polynomials.add(count, polynomials.constant(-2)), ">=")
        return polynomials.add(polynomials.constant(rest), count, size)

    @property
    def is_general(self) -> bool:
        """Whether any symbol is still free."""
        return len(self.solved) < len(self.values)

    def conditions(self) -> Conditions:
        return Conditions(self._given, tuple(self._derived), tuple(self._relations))


class _Estimates(Assumptions):
    def is_negative(self, p: Polynomial) -> bool:
        return self.value(p) < 0

    def is_zero(self, p: Polynomial) -> bool:
        return self.value(p) == 0


class _Active(threading.local):
    assumptions: Assumptions | None = None


active = _Active()


@contextmanager
def assuming(assumptions: Assumptions | None) -> Iterator[None]:
    before, active.assumptions = active.assumptions, assumptions
    try:
        yield
    finally:
        active.assumptions = before


def assume_near() -> None:
    """Each symbol keeps its power of 4. So long, a choice made for its present value is good."""
    assumptions = active.assumptions
    assert assumptions
    for number, value in enumerate(assumptions.values):
        low = 1 << ((value - 1).bit_length() - 1 & -2) if value > 1 else 0
        for bound in () if number in assumptions.solved else (low + 1, 4 * low + 1):
            difference = polynomials.add(polynomials.symbol(number), polynomials.constant(-bound))
            assumptions.is_negative(difference)


@contextmanager
def estimating() -> Iterator[None]:
    """For a cost model, whose choice is right for any sizes. Inside, they are their values."""
    outer = active.assumptions
    with assuming(outer and _Estimates(outer.values, is_exact=True)):
        yield
