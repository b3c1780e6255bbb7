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
from enum import IntFlag
from typing import Any, NamedTuple

from opwright.cortex.functions import function_key, variable_key
from opwright.cortex.scopes import Scope
from opwright.cortex.syntax import Node
from opwright.cortex.templates import Block, all_of, identifier, quote, quote_block

Tests = list[ast.expr]
LARGEST_HOT = 20_000
"""The most nodes in a function or a loop that gets cases. Each takes some 5 KB to compile."""
_ATTEMPT = "try: QUICK\nexcept DECLINED: GENERAL"


class Known(IntFlag):
    """What is sure about a value. Where two paths meet, `&` gives what holds on both."""

    ANYTHING = 0
    NUMBER = 1
    WHOLE = 2 | NUMBER
    """A number with no fraction, which includes infinity and NaN."""
    POSITION = 4 | WHOLE
    """A whole number from 0, in a variable whose `position_of` holds it as a Python integer."""
    SEQUENCE = 8
    """An array or a string."""
    ARRAY = 16 | SEQUENCE
    BUILTIN = 32
    """Of a name, and not of a value: nothing hides the builtin."""


TESTS = {
    Known.NUMBER: "X.__class__ is float",
    Known.WHOLE: "X.__class__ is float and X.is_integer()",
    Known.POSITION: "X.__class__ is float and X.is_integer() and X >= 0.0",
    Known.SEQUENCE: "X.__class__ is list or X.__class__ is str",
    Known.ARRAY: "X.__class__ is list",
}
_TYPES: dict[Known, type] = {
    **dict.fromkeys([Known.NUMBER, Known.WHOLE, Known.POSITION], float),
    Known.ARRAY: list,
}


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
    spare: ast.expr | None = None
    """A temporary that nothing else needs, and that can take the result."""
    is_comparison: bool = False
    """Its cases give booleans."""
    is_boolean: bool = False

    @property
    def is_number(self) -> bool:
        return Known.NUMBER in self.known

    @property
    def known_of_copy(self) -> Known:
        return Known.WHOLE if self.known is Known.POSITION else self.known


class Emitter:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.code = scope, Block()
        self.is_hot = scope.outer is not None and scope.body.size <= LARGEST_HOT
        """Whether the code can run more than once, which makes cases worth compiling."""
        given = scope.parameters if scope.outer else scope.names
        bound = [x for x in given if scope.outer or scope.is_global(variable_key(x))]
        self.facts = ChainMap(dict.fromkeys(bound, Known.ANYTHING))
        """The variables that are surely bound here. No call can change them."""
        self.builtins: set[str] = set()
        """The names that surely mean a builtin here."""
        self.wishes: dict[str, Known] = {}
        """What would have saved a test, had it been known. `versions.py` acts on it."""
        self.sources: list[tuple[str, Sequence[Value]]] = []
        """The operands from which each variable was computed."""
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
            text = "if TEST: A\nelse: B" if tests else "A"
            code = quote_block(node, text, TEST=all_of(node, tests), A=quick, B=code)
        self.code += code

    def store(self, target: ast.expr, value: Value) -> None:
        def assignment(code: ast.expr) -> Block:
            return quote_block(value.node, "TARGET = CODE", TARGET=target, CODE=code)

        cases = [x._replace(code=assignment(x.code)) for x in value.cases]
        self.choose(value.node, cases, assignment(self._general(value)))

    def bind(self, name: str, value: Value) -> None:
        self.store(self.scope.variable(name, is_bound=True), value)
        self.learn(name, value.known_of_copy)
        self.disown(value.node, name)
        self.sources.append((name, value.leaves or [value]))

    def disown(self, node: Node, name: str) -> None:
        """From here on, the variable's array may have another holder."""
        if flag := self.scope.owns(name):
            self.emit(node, "FLAG = False", FLAG=flag)

    def learn(self, name: str, known: Known) -> None:
        self.facts[name] = known
        self.stored[name] = known & self.stored.get(name, known)

    def forget(self, names: set[str]) -> None:
        self.facts.update({name: Known.ANYTHING for name in names if name in self.facts})

    def saved(self, value: Value) -> Value:
        made = value.spare or self.temporary(holds=not (value.is_number or value.is_boolean))
        self.store(made, value)
        known, leaves, is_boolean = value.known_of_copy, value.leaves, value.is_boolean
        return Value(value.node, made, known, is_atom=True, leaves=leaves, is_boolean=is_boolean)

    def _general(self, value: Value) -> ast.expr:
        """A formula's general form releases its operands, so that its quick cases need not."""
        held = [x.code for x in value.leaves if value.cases and x.code in self._held]
        for temporary in held:
            del self._held[temporary]
        emptied = [quote(value.node, "(X := None)", X=x) for x in held]
        return quote(value.node, "(X, REST)[0]", X=value.code, REST=emptied) if held else value.code

    def atom(self, value: Value) -> Value:
        return value if value.is_atom else self.saved(value)

    def inline(self, value: Value) -> Value:
        """The same value with no cases, so that its `code` is all of it."""
        if any(case.may_decline for case in value.cases):
            return self.saved(value)
        code = self._general(value)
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
            code = value.code
            sure = type(code.value) if isinstance(code, ast.Constant) else _TYPES.get(value.known)
            if sure and sure is not kind:
                return None
            if not sure:
                test = quote(
                    value.node, "X.__class__ is T", X=value.code, T=identifier(kind.__name__)
                )
                tests[value.variable or value.code] = test
        if kind is float:
            self.wish(values, Known.NUMBER)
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
        self.wish(index.leaves, Known.WHOLE)
        self.wish([index], Known.POSITION)
        tests.append(quote(node, "X >= 0.0", X=code))
        if Known.WHOLE not in index.known:
            tests.append(quote(node, "X.is_integer()", X=code))
        return Case(tests, quote(node, "trunc(X)", X=code))

    def lookups(self, container: Value, index: Value, wanted: Known) -> list[Case]:
        """When `container[index]` is plain Python, and each time the code for the subscript.

        Positions serve for a container that is `wanted`: a `SEQUENCE` to read, an `ARRAY` to write.
        """
        node, found = index.node, []
        if container.is_number or isinstance(container.code, ast.Constant):
            return []
        if position := self.as_position(index):
            if Known.WHOLE in index.known:  # Any other index suggests a key or an argument.
                self.wish([container], wanted)
            if wanted in container.known:
                return [position]
            is_wanted = quote(node, TESTS[wanted], X=container.code)
            found.append(Case([is_wanted, *position.tests], position.code))
        tests = [quote(node, "X.__class__ is dict", X=container.code)]
        if not index.is_number and self.is_a(str, index) != []:
            tests.append(quote(node, "K.__class__ is str or K.__class__ is float", K=index.code))
        return [*found, Case(tests, index.code)]

    def wish(self, values: Iterable[Value], known: Known) -> None:
        for name in filter(None, (x.variable for x in values)):
            self.wishes[name] = known | self.wishes.get(name, known)

    def hidden_by_none(self, node: Node, *keys: str) -> Tests:
        """The tests that no scope binds these keys, and that a search for them may be skipped."""
        homes = [home for key in keys for home in self.scope.homes(key)]
        return [quote(node, "direct"), *(quote(node, "X is MISSING", X=x) for x in homes)]

    def means_builtin(self, node: Node, name: str) -> Tests:
        if name in self.builtins:
            return []
        keys = variable_key(name), function_key(name)
        if not any(map(self.scope.sees, keys)):
            self.wishes[name] = Known.BUILTIN
        return self.hidden_by_none(node, *keys)
