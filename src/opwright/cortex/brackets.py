"""Compiles `x[...]`, which is an index or a call. Only the running program knows which.

f[n]      f.code(room - 1, n) if f is a function of one parameter else apply(...)
a[i]      a[floor(i)] if a is an array and i a whole number from 0 else apply(...)
"""

from __future__ import annotations

import ast
from functools import partial
from typing import TYPE_CHECKING

from opwright.cortex.emitter import Case, Tests, Value
from opwright.cortex.functions import function_key, variable_key
from opwright.cortex.scopes import Scope
from opwright.cortex.syntax import Node
from opwright.cortex.templates import quote

if TYPE_CHECKING:
    from opwright.cortex.expressions import Expressions

_ON_A_NUMBER = {
    "abs": "abs(X)",
    "sqrt": "sqrt(X)",
    "floor": "0.0 + floor(X)",
    "ceil": "0.0 + ceil(X)",
    "round": "rounded(X)",
}
_HAS_LENGTH = "X.__class__ is list or X.__class__ is str or X.__class__ is dict"


def call_problem(arguments: list[Node]) -> tuple[str, Node] | None:
    """What makes these no arguments for a function, if anything does, and where."""
    seen: set[str] = set()
    for node in arguments:
        if node.keyword in seen:
            return f"{node.keyword} is given twice.", node
        if node.keyword:
            seen.add(node.keyword)
        elif node.kind in ("slice", "ellipsis"):
            return "A function takes values, or name: value.", node
        elif seen:
            return "An argument with no name cannot follow a named one.", node
    return None


def are_values(arguments: list[Node]) -> bool:
    return all(x.kind not in ("slice", "ellipsis") for x in arguments)


def unbound(node: Node, scope: Scope, *keys: str) -> Tests:
    """The tests that no scope binds these keys, and that a search for them may be skipped."""
    homes = [home for key in keys for home in scope.homes(key)]
    return [quote(node, "direct"), *(quote(node, "X is MISSING", X=x) for x in homes)]


def means_builtin(head: Node, scope: Scope) -> Tests:
    return unbound(head, scope, variable_key(head.value), function_key(head.value))


def index_part(expressions: Expressions, node: Node, is_call: ast.expr | None = None) -> Value:
    """One argument. If `is_call` holds, the `a` of `a: b` is a parameter's name and is not read."""
    if node.kind != "slice":
        return expressions.inline(node)
    out = expressions.out

    def end(part: Node | None) -> Value:
        if part is None:
            return Value(node, quote(node, "None"))
        value = expressions.inline(part)  # For a name, this emits no statement.
        if is_call and node.keyword and part is node.parts[0]:
            return Value(part, quote(part, "None if CALL else X", CALL=is_call, X=value.code))
        return value

    ends = out.in_order(partial(end, x) for x in node.parts)
    return Value(node, quote(node, "slice(ENDS)", ENDS=[x.code for x in ends]))


class Brackets:
    """Making one emits the code for the target and the arguments."""

    def __init__(self, expressions: Expressions, node: Node, *, as_atoms: bool = False) -> None:
        self._expressions, self._out, self._node = expressions, expressions.out, node
        self._head, *self._nodes = node.parts
        self._name: str | None = self._head.value if self._head.kind == "name" else None
        self._has_cases = self._out.is_hot and call_problem(self._nodes) is None
        self._holder = self._held_target()
        self._demand_target()
        self.arguments = self._compiled_arguments(as_atoms or self._has_cases)

    def target(self) -> ast.expr:
        if self._name:
            return quote(self._node, "target(PATH)", PATH=self._out.scope.search_path(self._name))
        assert self._holder
        return self._holder.code

    def value(self) -> Value:
        node, name = self._node, self._name
        general = quote(
            node,
            "apply_name(room, TARGET, [ARGS], NAMES)"
            if name
            else "apply(room, TARGET, [ARGS], NAMES)",
            TARGET=self._out.scope.search_path(name) if name else self.target(),
            ARGS=[x.code for x in self.arguments],
            NAMES=tuple(x.keyword for x in self._nodes if x.keyword),
        )
        if not self._has_cases:
            return Value(node, general)
        return Value(node, general, cases=[*self._indexings(), *self._calls(), *self._builtins()])

    def _held_target(self) -> Value | None:
        """The target if it is computed, or its variable if it probably has one."""
        out, name = self._out, self._name
        if not name:
            value = self._expressions.compile(self._head)
            # Python warns of a literal that is indexed, even in code that never runs.
            return out.saved(value) if isinstance(value.code, ast.Constant) else out.atom(value)
        is_function = out.scope.sees(function_key(name)) or self._is_builtin
        if is_function and not out.scope.sees(variable_key(name)):
            return None
        home = out.scope.variable(name, is_bound=name in out.facts)
        return Value(self._head, home, is_atom=True)

    @property
    def _is_builtin(self) -> bool:
        return self._name in self._expressions.support.builtins.names

    def _demand_target(self) -> None:
        """A name that means nothing is an error before its arguments have any effect."""
        out, name = self._out, self._name
        are_inert = all(
            x.kind == "literal" or (x.kind == "name" and x.value in out.facts) for x in self._nodes
        )
        if name and not (are_inert or self._is_builtin or name in out.facts):
            home = self._holder.code if self._holder else out.scope.homes(function_key(name))[0]
            out.emit(self._node, "if HOME is MISSING: (TARGET,)", HOME=home, TARGET=self.target())

    def _compiled_arguments(self, as_atoms: bool) -> list[Value]:
        out, expressions, node = self._out, self._expressions, self._node
        is_call, before = None, expressions.deferring
        if not are_values(self._nodes):
            is_call = out.temporary(holds=False)
            out.emit(node, "FLAG = callable(TARGET)", FLAG=is_call, TARGET=self.target())
        if found := call_problem(self._nodes):
            out.emit(found[1], "if FLAG: raise ArgumentError(WHY)", FLAG=is_call, WHY=found[0])
        if self._name == "lazy":
            flag = expressions.deferring = out.temporary(holds=False)
            text = "FLAG = defers(TARGET) or BEFORE"
            out.emit(node, text, FLAG=flag, TARGET=self.target(), BEFORE=before or False)

        def step(argument: Node) -> Value:
            if as_atoms and argument.kind != "slice":
                return expressions.atom(argument)
            if as_atoms and argument.keyword:
                return out.atom(index_part(expressions, argument, is_call))
            return index_part(expressions, argument, is_call)

        arguments = out.in_order(partial(step, x) for x in self._nodes)
        expressions.deferring = before
        return arguments

    def _indexings(self) -> list[Case]:
        if not self._holder or len(self._nodes) != 1 or not are_values(self._nodes):
            return []
        held = self._holder
        return [
            Case(tests, quote(self._node, "X[KEY]", X=held.code, KEY=key), may_decline=True)
            for tests, key, _ in self._out.lookups(held, self.arguments[0], in_text=True)
        ]

    def _calls(self) -> list[Case]:
        node, name, scope = self._node, self._name, self._out.scope
        callees: list[tuple[Tests, ast.expr]] = [([], self._holder.code)] if self._holder else []
        if name and scope.sees(key := function_key(name)):
            callees.append((unbound(node, scope, variable_key(name)), scope.homes(key)[0]))
        given = list(zip(self._nodes, self.arguments, strict=True))
        args = [quote(node, "X.stop", X=x.code) if part.keyword else x.code for part, x in given]
        names = tuple(x.keyword for x in self._nodes if x.keyword)
        fits = "F.__class__ is Function and F.arity == COUNT"
        if names:
            fits += " and F.parameters[-len(NAMES):] == NAMES"
        return [
            Case(
                [*tests, quote(node, fits, F=callee, COUNT=len(args), NAMES=names)],
                # Python 3.11 is slow to call an attribute that is no method, unless it is named.
                quote(node, "(code := F.code)(room - 1, ARGS)", F=callee, ARGS=args),
            )
            for tests, callee in callees
        ]

    def _builtins(self) -> list[Case]:
        node, name, args = self._node, self._name, self.arguments
        if not name or not self._is_builtin or not are_values(self._nodes):
            return []
        codes, is_builtin = [x.code for x in args], means_builtin(self._head, self._out.scope)
        support, cases = self._expressions.support, []
        if name == "len" and len(args) == 1:
            tests = [*is_builtin, quote(node, _HAS_LENGTH, X=codes[0])]
            cases.append(Case(tests, quote(node, "0.0 + len(X)", X=codes[0])))
        if function := support.plain_function(name, len(args)):
            return [*cases, Case(is_builtin, quote(node, "F(ARGS)", F=function, ARGS=codes))]
        code, tests = None, []
        if name in _ON_A_NUMBER and len(args) == 1:
            code = quote(node, _ON_A_NUMBER[name], X=codes[0])
        elif name in ("min", "max") and len(args) > 1:
            tests = [quote(node, "X == X", X=x) for x in codes]  # Python's would skip a NaN.
            code = quote(node, "min(ARGS)" if name == "min" else "max(ARGS)", ARGS=codes)
        elif function := support.scalar_function(name, len(args)):
            code = quote(node, "F(ARGS)", F=function, ARGS=codes)
        if code is None or (are_numbers := self._out.is_a(float, *args)) is None:
            return []
        may_decline = name in ("sqrt", "floor", "ceil")
        return [Case([*is_builtin, *are_numbers, *tests], code, may_decline)]
