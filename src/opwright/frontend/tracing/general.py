"""A trace for other sizes too, for another compiler or a file, where no guard of ours runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from opwright.errors import Origin
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.families import Pattern, Symbols
from opwright.frontend.tracing.outside.guard import Found
from opwright.frontend.tracing.outside.loans import History
from opwright.frontend.tracing.primitive import Primitive
from opwright.frontend.tracing.traced import Traced
from opwright.frontend.tracing.watched import Watched
from opwright.ir import polynomials
from opwright.ir.assumptions import Assumptions, Relation, assuming
from opwright.ir.graph import Graph
from opwright.ir.polynomials import Polynomial

Relations = list[tuple[Polynomial, Relation]]


@dataclass
class _Uncompiled:
    graph: Graph


class GeneralTrace:
    """The lengths of the call that have a symbol in `labels`, and are over 1, stay symbolic."""

    def __init__(self, call: Arguments, labels: Sequence[int | None]) -> None:
        lengths, numbers = call.lengths(), dict[int, int]()
        pairs = list(zip([*labels, *[None] * len(lengths)], lengths, strict=False))
        places = tuple(
            (None, n) if x is None or n < 2 else (numbers.setdefault(x, len(numbers)), -1)
            for x, n in pairs
        )
        self.renamed = {n: polynomials.symbol(x) for x, n in numbers.items()}
        """For each symbol of the trace, that of its label."""
        self._call, self._values = call, {x: n for x, n in pairs if x is not None}
        self._symbols = Symbols(Pattern(places), call) if numbers else None
        if self._symbols:
            self._symbols.is_guarded = False

    @property
    def _assumptions(self) -> Assumptions | None:
        return self._symbols.assumptions if self._symbols else None

    @contextmanager
    def made(self, primitive: Primitive, *, closed: bool) -> Iterator[tuple[Traced, Found, Any]]:
        """With its trace, the caller gets the cause for which it cannot be reused, if any."""
        watched = Watched(History(), self._symbols, lends=False)
        keep: Callable[[Graph], Any] = _Uncompiled
        with assuming(self._assumptions):
            try:
                traced, found = primitive._trace(self._call, closed, watched, keep, may_retry=False)
            except Exception:
                if self._symbols and self._symbols.twins:  # They say where it fails likewise.
                    self._symbols.twins.take_guards()
                raise
            yield traced, found, watched.watch.cause

    def fix(self) -> None:
        """For code that cannot take symbols."""
        self._symbols = None
        self.renamed = {}

    def lines_that_fix(self) -> dict[int, Origin]:
        """By label."""
        found = self._assumptions.fixed_at if self._assumptions else {}
        return {polynomials.symbols(p)[0]: found[n] for n, p in self.renamed.items() if n in found}

    def relations(self) -> Relations:
        """Over the labels: where the code does what it has done so far."""
        found: Relations = []
        for label, value in self._values.items():
            is_free = (symbol := polynomials.symbol(label)) in self.renamed.values()
            bound = polynomials.constant(2 if is_free else value)
            found.append((polynomials.add(symbol, bound, -1), ">=" if is_free else "=="))
        for p, relation in self._assumptions.conditions().relations if self._assumptions else ():
            # Further symbols serve only to solve equations, for the compiler.
            if all(n in self.renamed for n in polynomials.symbols(p)):
                found.append((polynomials.substituted(p, self.renamed), relation))
        return found
