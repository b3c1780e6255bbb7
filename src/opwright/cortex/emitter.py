"""Collects one function's Python statements, and keeps what is known about its values.

Every operation has a general form, a call that is right for any operands. Code that can run more
than once also gets cases for the common operands, each behind its tests:

    x - 1      x - 1.0 if x.__class__ is float else binary("-", x, 1.0)

A test is left out where its answer is known.
"""

from __future__ import annotations

import ast
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

from opwright.cortex.functions import variable_key
from opwright.cortex.scopes import Scope
from opwright.cortex.syntax import Node
from opwright.cortex.templates import Block, all_of, identifier, quote, quote_block

Tests = list[ast.expr]
_ATTEMPT = "try: QUICK\nexcept DECLINED: GENERAL"


class Known(IntEnum):
    """What is sure about a value. Each level implies those before it."""

    ANYTHING = 0
    NUMBER = 1
    WHOLE = 2
    """A number with no fraction, which includes infinity and NaN."""
    POSITION = 3
    """A whole number from 0, in a variable whose `position_of` holds it as a Python integer."""


def position_of(name: str) -> ast.expr:
    return identifier(f"position {name}")


class Case(NamedTuple):
    tests: Tests
    code: Any
    """An expression in a `Value`, and statements for `Emitter.choose`."""
    may_decline: bool = False
    """It may raise, before it has any effect. The general form then decides."""


@dataclass
class Value:
    """An expression that is compiled but not yet emitted. It must be used before more code is."""

    node: Node
    code: ast.expr
    known: Known = Known.ANYTHING
    cases: Sequence[Case] = ()
    is_atom: bool = False
    """A literal, a temporary or a bound variable, which can be read any number of times."""
    variable: str | None = None
    on_numbers: ast.expr | None = None
    """For plain arithmetic: its code if all of its `leaves` are numbers."""
    leaves: Sequence[Value] = ()
    is_comparison: bool = False
    """Its cases give booleans."""
    is_boolean: bool = False


class Emitter:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.code = scope, Block()
        self.is_hot = scope.outer is not None
        """Whether the code can run more than once, which makes cases worth compiling."""
        given = scope.parameters if scope.outer else scope.names
        bound = [x for x in given if scope.outer or scope.is_global(variable_key(x))]
        self.facts = ChainMap(dict.fromkeys(bound, Known.ANYTHING))
        """The variables that are surely bound here. No call can change them."""
        self.wishes: dict[str, Known] = {}
        """What would have saved a test, had it been known. `loops.py` acts on it."""
        self.stored: dict[str, Known] = {}
        """The least that is known of the values which each variable was given."""
        self._temporaries = 0
        self._held: dict[ast.expr, None] = {}

    def emit(self, node: Node, text: str, /, **holes: Any) -> None:
        self.code += quote_block(node, text, **holes)

    @contextmanager
    def block(self) -> Iterator[Block]:
        """Collects what is emitted inside it, for the caller to place."""
        before, self.code = self.code, []
        yield self.code
        self.code = before

    @contextmanager
    def branch(self) -> Iterator[dict[str, Known]]:
        """Keeps apart the facts of code that may not run."""
        own: dict[str, Known] = {}
        self.facts = self.facts.new_child(own)
        yield own
        self.facts = self.facts.parents

    # Temporaries

    def temporary(self, *, holds: bool = True) -> ast.expr:
        self._temporaries += 1
        made = identifier(f"temporary {self._temporaries}")
        if holds:
            self._held[made] = None
        return made

    def release(self, node: Node, keep: Iterable[ast.expr] = ()) -> Block:
        """Empties the temporaries. One that held on to an array would make a write copy it."""
        kept = dict.fromkeys(x for x in keep if x in self._held)
        emptied, self._held = [x for x in self._held if x not in kept], kept
        return quote_block(node, "EMPTIED = None", EMPTIED=emptied) if emptied else []

    def end_statement(self, node: Node) -> Block:
        self._temporaries = 0
        return self.release(node)

    # Using a value

    def choose(self, node: Node, cases: Sequence[Case], general: Block) -> None:
        code = general
        for tests, quick, may_decline in reversed(cases):
            if may_decline:
                quick = quote_block(node, _ATTEMPT, QUICK=quick, GENERAL=general)
            test = all_of(node, tests)
            code = quote_block(node, "if TEST: A\nelse: B", TEST=test, A=quick, B=code)
        self.code += code

    def store(self, target: ast.expr, value: Value) -> None:
        def assignment(code: ast.expr) -> Block:
            return quote_block(value.node, "TARGET = CODE", TARGET=target, CODE=code)

        cases = [x._replace(code=assignment(x.code)) for x in value.cases]
        self.choose(value.node, cases, assignment(value.code))

    def bind(self, name: str, value: Value) -> None:
        self.store(self.scope.variable(name, is_bound=True), value)
        self.learn(name, min(value.known, Known.WHOLE))

    def learn(self, name: str, known: Known) -> None:
        self.facts[name] = known
        self.stored[name] = min(known, self.stored.get(name, known))

    def saved(self, value: Value) -> Value:
        made = self.temporary(holds=not (value.known or value.is_boolean))
        self.store(made, value)
        known, is_boolean = min(value.known, Known.WHOLE), value.is_boolean
        return Value(
            value.node, made, known, is_atom=True, leaves=value.leaves, is_boolean=is_boolean
        )

    def atom(self, value: Value) -> Value:
        return value if value.is_atom else self.saved(value)

    def inline(self, value: Value) -> Value:
        """The same value with no cases, so that its `code` is all of it."""
        if any(case.may_decline for case in value.cases):
            return self.saved(value)
        code = value.code
        for tests, quick, _ in reversed(value.cases):
            test = all_of(value.node, tests)
            code = quote(value.node, "A if TEST else B", A=quick, TEST=test, B=code)
        return replace(value, code=code, cases=())

    def in_order(self, steps: Iterable[Callable[[], Value]]) -> list[Value]:
        """Compiles operands. If one emits statements, those to its left are computed first."""
        values: list[Value] = []
        settled = 0
        for step in steps:
            with self.block() as code:
                value = step()
            if code:
                values[settled:], settled = map(self.atom, values[settled:]), len(values)
                self.code += code
            values.append(value)
        return values

    # Tests

    def is_a(self, kind: type, *values: Value) -> Tests | None:
        """The tests that these atoms are of a type, or None if one cannot be."""
        tests = {}
        for value in values:
            is_literal = isinstance(value.code, ast.Constant)
            sure = float if value.known else type(value.node.value) if is_literal else None
            if sure and sure is not kind:
                return None
            if not sure:
                test = quote(
                    value.node, "X.__class__ is T", X=value.code, T=identifier(kind.__name__)
                )
                tests[value.variable or value.code] = test
        if kind is float:
            self._wish(values, Known.NUMBER)
        return list(tests.values())

    def as_position(self, index: Value) -> Case | None:
        """When an atom serves as a Python index from 0, and the code for that integer."""
        node, code = index.node, index.code
        if (tests := self.is_a(float, index)) is None:
            return None
        if isinstance(code, ast.Constant):
            return Case([], quote(node, "N", N=int(node.value))) if node.value % 1 == 0 else None
        if index.variable and index.known is Known.POSITION:
            return Case([], position_of(index.variable))
        self._wish(index.leaves, Known.WHOLE)
        self._wish([index], Known.POSITION)
        tests.append(quote(node, "X >= 0.0", X=code))
        if index.known < Known.WHOLE:
            tests.append(quote(node, "X.is_integer()", X=code))
        return Case(tests, quote(node, "floor(X)", X=code))

    def lookups(self, container: Value, index: Value, *, in_text: bool = False) -> list[Case]:
        """When `container[index]` is plain Python, and each time the code for the subscript."""
        node, found = index.node, []
        if self.is_a(list, container) is None:
            return []
        if position := self.as_position(index):
            text = "X.__class__ is list" + " or X.__class__ is str" * in_text
            found.append(
                Case([quote(node, text, X=container.code), *position.tests], position.code)
            )
        is_key = quote(node, "K.__class__ is str or K.__class__ is float", K=index.code)
        is_sure = index.known or self.is_a(str, index) == []
        is_dictionary = quote(node, "X.__class__ is dict", X=container.code)
        return [*found, Case([is_dictionary] if is_sure else [is_dictionary, is_key], index.code)]

    def _wish(self, values: Iterable[Value], known: Known) -> None:
        for name in filter(None, (x.variable for x in values)):
            self.wishes[name] = max(known, self.wishes.get(name, known))
