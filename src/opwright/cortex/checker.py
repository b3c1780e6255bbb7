"""The mistakes that can be found without running. Where a program might be right, it is silent."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from opwright.cortex.brackets import call_problem
from opwright.cortex.builtins import Builtins
from opwright.cortex.functions import in_order
from opwright.cortex.source import CortexError, located, suggestion
from opwright.cortex.support import constant_error, unbound_error
from opwright.cortex.syntax import Node
from opwright.errors import ArgumentError

Problems = Iterator[CortexError]
MOST_PROBLEMS = 100
"""Each takes time in proportion to the program's length."""


def misplaced(
    block: Node, in_loop: bool = False, in_function: bool = False
) -> Iterator[CortexError]:
    for node in block.parts:
        if node.kind in ("break", "continue") and not in_loop:
            yield CortexError(f"{node.kind} is outside a loop.", node.place)
        if node.kind == "return" and not in_function:
            yield CortexError("return is outside a function.", node.place)
        loops = node.kind in ("for", "while") or (in_loop and node.kind != "func")
        for part in node.parts:
            if part.kind == "statements":
                yield from misplaced(part, loops, in_function or node.kind == "func")


def _bound_by(node: Node) -> list[str]:
    if node.kind == "for":
        return [node.value, node.value + "_index", node.value + "_value"]
    return [node.value] if node.kind in ("let", "constant") else []


@dataclass
class _Scope:
    """A program or a function, as far as it has been read."""

    body: Node
    given: list[str]
    outer: _Scope | None
    bound: set[str] = field(init=False)
    """The variables that may have a value by now."""

    def __post_init__(self) -> None:
        self.bound, self.statements = set(self.given), list(self.body.own_statements())
        self.variables = {*self.given, *(name for x in self.statements for name in _bound_by(x))}
        plain = {name for x in self.statements if x.kind != "constant" for name in _bound_by(x)}
        self.always_constant = self.variables - plain - set(self.given)
        self.functions: dict[str, list[Node]] = {}
        for node in self.statements:
            if node.kind == "func":
                self.functions.setdefault(node.value, []).append(node)

    def outwards(self) -> Iterator[_Scope]:
        yield self
        if self.outer:
            yield from self.outer.outwards()

    def may_hold(self, name: str) -> bool:
        """A function can be called at any time, so whatever is outside it may be bound."""
        return name in self.bound or any(
            name in x.variables for x in self.outwards() if x is not self
        )

    def is_outer_constant(self, name: str) -> bool:
        holders = [x for x in self.outwards() if name in x.variables]
        is_outer = bool(holders) and holders[0] is not self
        return is_outer and all(name in x.always_constant for x in holders)


class Checker:
    def __init__(self, builtins: Builtins) -> None:
        self._builtins = builtins

    def problems(self, program: Node, variables: Iterable[str]) -> list[CortexError]:
        kinds = misplaced(program), self._block(program, _Scope(program, [*variables], None), set())
        found = [error for kind in kinds for error in islice(kind, MOST_PROBLEMS)]
        return sorted(found, key=lambda error: (error.line, error.column))[:MOST_PROBLEMS]

    def _block(self, block: Node, scope: _Scope, constants: set[str]) -> Problems:
        """`constants` are those that are surely bound on the way here."""
        for node in block.parts:
            if node.kind == "func":
                inner = _Scope(node.parts[1], node.parts[0].value, scope)
                yield from self._block(inner.body, inner, set())
                continue
            for part in node.parts:
                if part.kind != "statements":
                    is_target = node.kind in ("assign", "update") and part is node.parts[0]
                    if is_target and part.root.kind == "name":
                        yield from self._target(part, scope, constants)
                    else:
                        yield from self._expression(part, scope)
                    continue
                if node.kind != "if":  # A later pass sees what an earlier one bound.
                    scope.bound.update(*map(_bound_by, [node, *part.own_statements()]))
                yield from self._block(part, scope, set(constants))
            if node.kind in ("let", "constant", "for") and node.value in constants:
                yield located(constant_error(node.value), node.place)
            scope.bound.update(_bound_by(node))
            if node.kind == "constant":
                constants.add(node.value)

    def _target(self, node: Node, scope: _Scope, constants: set[str]) -> Problems:
        if node.kind == "apply":
            yield from self._target(node.parts[0], scope, constants)
            for part in node.parts[1:]:
                yield from self._expression(part, scope)
        elif node.value in constants or scope.is_outer_constant(node.value):
            yield located(constant_error(node.value), node.place)
        elif not scope.may_hold(node.value):
            yield located(unbound_error(node.value), node.place)
            scope.bound.add(node.value)

    def _expression(self, node: Node, scope: _Scope) -> Problems:
        parts = node.parts
        if node.kind == "name" and not self._is_known(node.value, scope):
            known = self._builtins.names.union(
                *((*x.variables, *x.functions) for x in scope.outwards())
            )
            hint = (
                " It is bound further down."
                if node.value in known
                else suggestion(node.value, known)
            )
            yield CortexError(f"{node.value} is not defined.{hint}", node.place)
        if node.kind == "apply":
            # The `a` of `a: b` may be a parameter's name.
            parts = [x.parts[1] if x.keyword else x for x in parts]
            if parts[0].kind == "name" and not scope.may_hold(parts[0].value):
                yield from self._call(node, scope)
        for part in parts:
            if part:
                yield from self._expression(part, scope)

    def _is_known(self, name: str, scope: _Scope) -> bool:
        is_function = any(name in x.functions for x in scope.outwards())
        return scope.may_hold(name) or is_function or name in self._builtins.names

    def _call(self, node: Node, scope: _Scope) -> Problems:
        name, arguments = node.parts[0].value, node.parts[1:]
        definitions, is_sure = [], False
        for outer in scope.outwards():
            definitions += outer.functions.get(name, [])
            if is_sure := any(x in outer.body.parts for x in outer.functions.get(name, [])):
                break
        builtin: Any = None if is_sure else self._builtins.get(name)
        if not definitions and not callable(builtin):
            return
        if problem := call_problem(arguments):
            yield CortexError(problem[0], problem[1].place)
            return
        args = [x for x in arguments if not x.keyword]
        keywords = {x.keyword: x for x in arguments if x.keyword}
        refusals = []
        for candidate in [*definitions, *[builtin] * callable(builtin)]:
            try:
                if isinstance(candidate, Node):
                    in_order(name, candidate.parts[0].value, args, keywords)
                else:
                    candidate.bind(args, keywords)
                return
            except ArgumentError as error:
                refusals.append(error.message)
        yield CortexError(refusals[0], node.place)
