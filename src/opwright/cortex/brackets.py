"""Compiles `x[...]`, which is an index or a call. Only the running program knows which.

    f[n]      f.code(room - 1, n) if f is a function of one parameter else apply(...)
    a[i]      a[trunc(i)] if a is an array and i a whole number from 0 else apply(...)

The arguments are compiled once, and serve either way.
"""

import ast
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from opwright.cortex.emitter import TESTS, Case, Emitter, Known, Value
from opwright.cortex.functions import function_key, variable_key
from opwright.cortex.intrinsics import builtin_cases
from opwright.cortex.support import Support
from opwright.cortex.syntax import Node
from opwright.cortex.templates import all_of, quote


class Compiler(Protocol):
    """What brackets need of `Expressions`, which compiles their parts and calls on them in turn."""

    out: Emitter
    support: Support
    deferring: ast.expr | None

    def compile(self, node: Node) -> Value: ...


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


def slice_of(expressions: Compiler, node: Node, is_call: ast.expr | None = None) -> Value:
    """Its `leaves` are its ends, as atoms. If `is_call` holds, the `a` of `a: b` is not read."""
    out = expressions.out

    def end(part: Node | None) -> Value:
        if part is None:
            return Value(node, quote(node, "None"), is_atom=True)
        value = expressions.compile(part)
        if is_call and node.keyword and part is node.parts[0] and not value.is_atom:
            code = quote(part, "None if CALL else X", CALL=is_call, X=out.inline(value).code)
            value = Value(part, code)
        return out.atom(value)

    ends = out.in_order(partial(end, x) for x in node.parts)
    return Value(node, quote(node, "slice(ENDS)", ENDS=[x.code for x in ends]), leaves=ends)


class Brackets:
    """Making one emits the code for the target and the arguments."""

    def __init__(self, expressions: Compiler, node: Node, *, as_atoms: bool = False) -> None:
        self._expressions, self._out, self._node = expressions, expressions.out, node
        self._head, *self._nodes = node.parts
        self._name: str | None = self._head.value if self._head.kind == "name" else None
        self._keywords = tuple(x.keyword for x in self._nodes if x.keyword)
        self._holder = self._held_target()
        self._demand_target()
        self.arguments = self._compiled_arguments(as_atoms or self._out.is_hot)

    def target(self) -> ast.expr:
        if self._name:
            return quote(self._node, "target(PATH)", PATH=self._out.scope.search_path(self._name))
        assert self._holder
        return self._holder.code

    def value(self) -> Value:
        node, name = self._node, self._name
        general = quote(
            node,
            "APPLY(room, TARGET, [ARGS], NAMES)",
            APPLY=quote(node, "apply_name" if name else "apply"),
            TARGET=self._out.scope.search_path(name) if name else self.target(),
            ARGS=[x.code for x in self.arguments],
            NAMES=self._keywords,
        )
        if not self._out.is_hot:
            return Value(node, general)
        builtins, known = self._builtins()
        indexings, calls = self._indexings(), self._calls()
        is_position = indexings and Known.WHOLE in self.arguments[0].known
        is_row = self._head.kind == "apply"
        cases = indexings + calls if is_position or is_row else calls + indexings
        cases += self._passed_builtins() + builtins
        spare = self._holder.code if self._holder and self._head.kind == "apply" else None
        return Value(node, general, known, cases, spare=spare)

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
        known = out.facts.get(name, Known.ANYTHING)
        return Value(self._head, home, known, is_atom=True, variable=name)

    @property
    def _is_builtin(self) -> bool:
        return self._name in self._expressions.support.builtins.names

    def _demand_target(self) -> None:
        """A name that means nothing is an error before its arguments have any effect."""
        out, name = self._out, self._name
        are_inert = all(
            x.kind == "literal" or (x.kind == "name" and x.value in out.facts) for x in self._nodes
        )
        if not name or are_inert or self._is_builtin:
            return
        if name not in out.facts and not out.scope.has_function(name):
            home = self._holder.code if self._holder else out.scope.homes(function_key(name))[0]
            out.emit(self._node, "if HOME is MISSING: (TARGET,)", HOME=home, TARGET=self.target())

    def _is_call(self) -> ast.expr:
        node, name, out = self._node, self._name, self._out
        general = quote(node, "callable(TARGET)", TARGET=self.target())
        if self._holder:
            is_sequence = quote(node, TESTS[Known.SEQUENCE], X=self._holder.code)
            return quote(node, "not A and B", A=is_sequence, B=general)
        if name and out.scope.has_function(name):
            is_unhidden = all_of(node, out.hidden_by_none(node, variable_key(name)))
            return quote(node, "A or B", A=is_unhidden, B=general)
        return general

    def _compiled_arguments(self, as_atoms: bool) -> list[Value]:
        out, expressions, node = self._out, self._expressions, self._node
        is_call, before = None, expressions.deferring
        if not are_values(self._nodes):
            is_call = out.temporary(holds=False)
            out.emit(node, "FLAG = X", FLAG=is_call, X=self._is_call())
        if found := call_problem(self._nodes):
            out.emit(found[1], "if FLAG: raise ArgumentError(WHY)", FLAG=is_call, WHY=found[0])
        if self._name == "lazy":
            flag = expressions.deferring = out.temporary(holds=False)
            text = "FLAG = defers(TARGET) or BEFORE"
            out.emit(node, text, FLAG=flag, TARGET=self.target(), BEFORE=before or False)

        def step(argument: Node) -> Value:
            if argument.kind == "slice":
                return replace(slice_of(expressions, argument, is_call), is_atom=True)
            return (out.atom if as_atoms else out.inline)(expressions.compile(argument))

        arguments = out.in_order(partial(step, x) for x in self._nodes)
        expressions.deferring = before
        return arguments

    def _indexings(self) -> list[Case]:
        held = self._holder
        if not held or len(self._nodes) != 1 or self._nodes[0].kind == "ellipsis":
            return []
        if self._nodes[0].kind == "slice":
            return self._slicings(held, self.arguments[0].leaves)
        return [
            Case(tests, quote(self._node, "X[KEY]", X=held.code, KEY=key), may_decline=True)
            for tests, key, _ in self._out.lookups(held, self.arguments[0], Known.SEQUENCE)
        ]

    def _slicings(self, held: Value, ends: Sequence[Value]) -> list[Case]:
        node, parts = self._node, self._nodes[0].parts
        given = [x for part, x in zip(parts, ends, strict=True) if part]
        if (tests := self._out.is_a(float, *given)) is None:
            return []
        tests += [quote(node, "X.is_integer()", X=x.code) for x in given]
        tests.insert(0, quote(node, TESTS[Known.SEQUENCE], X=held.code))
        a, b, c = (
            quote(node, "trunc(X)" if p else "X", X=x.code)
            for p, x in zip(parts, ends, strict=True)
        )
        return [Case(tests, quote(node, "X[A:B:C]", X=held.code, A=a, B=b, C=c), may_decline=True)]

    def _passed_builtins(self) -> list[Case]:
        """For `f[x]` where `f` was given `sin`."""
        node, held = self._node, self._holder
        if not (self._name and held and not held.known and len(self._nodes) == 1):
            return []
        x = self.arguments[0].code
        fits = "F.__class__ is Scalar and F.arity == 1 and direct and type(X) is float"
        test, code = (quote(node, t, F=held.code, X=x) for t in (fits, "F.on_numbers(X)"))
        return [Case([test], code)]

    def _calls(self) -> list[Case]:
        if call_problem(self._nodes):
            return []
        node, name, out, names = self._node, self._name, self._out, self._keywords
        given = zip(self._nodes, self.arguments, strict=True)
        args = [(x.leaves[1] if part.keyword else x).code for part, x in given]

        def call(callee: ast.expr, *tests: ast.expr) -> Case:
            text = "F.arity == COUNT" + " and F.parameters[FIRST:] == NAMES" * bool(names)
            fits = quote(node, text, F=callee, COUNT=len(args), FIRST=-len(names), NAMES=names)
            # Python 3.11 is slow to call an attribute that is no method, unless it is named.
            code = quote(node, "(code := F.code)(room - 1, ARGS)", F=callee, ARGS=args)
            return Case([*tests, fits], code)

        cases = []
        if (held := self._holder) and not held.known:
            cases.append(call(held.code, quote(node, "F.__class__ is Function", F=held.code)))
        if name and out.scope.sees(key := function_key(name)):
            if not names and (link := out.scope.link(name, len(args))):
                is_linked = quote(node, "direct and LINK is not None", LINK=link)
                cases.append(Case([is_linked], quote(node, "F(room - 1, ARGS)", F=link, ARGS=args)))
            cases.append(
                call(out.scope.homes(key)[0], *out.hidden_by_none(node, variable_key(name)))
            )
        return cases

    def _builtins(self) -> tuple[list[Case], Known]:
        if not self._name or not self._is_builtin or not are_values(self._nodes):
            return [], Known.ANYTHING
        support = self._expressions.support
        return builtin_cases(self._out, support, self._node, self._name, self.arguments)
