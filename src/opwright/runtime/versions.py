"""What the compiler has made of a symbolic graph, each with the sizes for which it holds."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from opwright.ir.assumptions import Assumptions, Conditions, NewEquationError, Values, assuming
from opwright.ir.copies import Stencil
from opwright.runtime.plan_cache import PlanEntry

_Made = TypeVar("_Made")
_MOST_VERSIONS, _MOST_ON_DISK = 32, 4
_UNPROVED: tuple[type[Exception], ...] = (AssertionError,)
"""An invariant of a pass may be true of the numbers, and yet not follow from their formulas."""


class Versions(Generic[_Made]):
    def __init__(self, entry: PlanEntry | None = None) -> None:
        self._entry = entry
        self._made: list[tuple[Conditions, _Made]] = (entry and entry.read()) or []

    def at(self, values: Values, make: Callable[..., _Made], *given: Any) -> tuple[_Made, Values]:
        """`make(*given)`, which serves these values, and those of its own symbols."""
        for conditions, made in self._made:
            if (own := conditions.check(*values)) is not None:
                return made, own
        assumptions = Assumptions(values, is_exact=False)
        while True:
            try:
                with assuming(assumptions):
                    made = make(*given)
                break
            except NewEquationError:
                assumptions.start_again()
                given = Stencil(given).solved(assumptions)
            except _UNPROVED:
                if not assumptions.is_general:
                    raise
                assumptions.fix_all()
                given = Stencil(given).solved(assumptions)
        if assumptions.is_general:
            self._made = [(assumptions.conditions(), made), *self._made[: _MOST_VERSIONS - 1]]
            if self._entry:
                self._entry.write(self._made[:_MOST_ON_DISK])
        return made, tuple(assumptions.values)
