"""Compiles each expression to a `Value`. Brackets after a value are in `brackets.py`."""

import ast
from dataclasses import replace
from functools import partial

from opwright.cortex.arithmetic import formula, operand, operation
from opwright.cortex.brackets import Brackets
from opwright.cortex.emitter import Emitter, Known, Value
from opwright.cortex.support import Support
from opwright.cortex.syntax import Node
from opwright.cortex.templates import placed, quote

_DEEPEST_INLINE = 12
"""A deeper expression goes through temporaries, since Python's compiler recurses on the C stack."""
_TRUTH = "X if X.__class__ is bool or X.__class__ is float else truthy(X)"


class Expressions:
    def __init__(self, out: Emitter, support: Support) -> None:
        self.out, self.support = out, support
        self.deferring: ast.expr | None = None
        """Inside `lazy[...]`: the flag that says whether that `lazy` is the builtin."""
        self.borrowed: set[Node] = set()
        """The names that are read without giving their array another holder."""

    def compile(self, node: Node) -> Value:
        value: Value = getattr(self, "_" + node.kind)(node)
        if self.deferring and node.kind in ("name", "member", "apply"):
            code = self.out.inline(value).code
            value = Value(node, quote(node, "deferred(FLAG, X)", FLAG=self.deferring, X=code))
        return self.out.atom(value) if node.depth > _DEEPEST_INLINE else value

    def atom(self, node: Node) -> Value:
        return self.out.atom(self.compile(node))

    def inline(self, node: Node) -> Value:
        return self.out.inline(self.compile(node))

    def condition(self, node: Node, user: Node | None = None) -> ast.expr:
        """Code that Python's `if` can test. An error points at `user`, if one is given."""
        value, place = self.compile(node), user or node
        if value.is_boolean or value.is_number:
            return self.out.inline(value).code
        if value.is_comparison or not self.out.is_hot:
            return self.out.inline(
                replace(value, code=quote(place, "truthy(X)", X=value.code))
            ).code
        return quote(place, _TRUTH, X=self.out.atom(value).code)

    def _literal(self, node: Node) -> Value:
        known = Known.ANYTHING
        if type(node.value) is float:
            known = Known.WHOLE if node.value.is_integer() else Known.NUMBER
        code = quote(node, "X", X=node.value)
        return Value(node, code, known, is_atom=True, is_boolean=type(node.value) is bool)

    def _group(self, node: Node) -> Value:
        return self.compile(node.parts[0])

    def _ellipsis(self, node: Node) -> Value:
        return Value(node, quote(node, "..."))

    def _name(self, node: Node) -> Value:
        name, scope, facts = node.value, self.out.scope, self.out.facts
        if node not in self.borrowed:
            self.out.disown(node, name)
        home = scope.variable(name, is_bound=name in facts)
        bound = Value(node, home, facts.get(name, Known.ANYTHING), is_atom=True, variable=name)
        if name in facts:
            return bound
        path = scope.search_path(name)
        code = quote(node, "HOME if HOME is not MISSING else read(PATH)", HOME=home, PATH=path)
        # A home that holds a number is bound, so a formula's test of the type settles both.
        return Value(node, code, on_numbers=home, leaves=[bound])

    def _array(self, node: Node) -> Value:
        items = self.out.in_order(partial(self.inline, x) for x in node.parts)
        return Value(node, quote(node, "[ITEMS]", ITEMS=[x.code for x in items]))

    def _dictionary(self, node: Node) -> Value:
        steps = (partial(self.inline if n % 2 else self._key, x) for n, x in enumerate(node.parts))
        parts = [x.code for x in self.out.in_order(steps)]
        return Value(node, placed(ast.Dict([*parts[::2]], parts[1::2]), node))

    def _key(self, node: Node) -> Value:
        key = self.inline(node)
        if node.kind == "literal" and type(node.value) in (str, float):
            return key
        return Value(node, quote(node, "as_key(X)", X=key.code))

    def _member(self, node: Node) -> Value:
        owner = self.inline(node.parts[0]).code
        return Value(node, quote(node, "member(X, NAME)", X=owner, NAME=node.value))

    def _logical(self, node: Node) -> Value:
        out, is_and = self.out, node.value == "&&"
        left = self.condition(node.parts[0])
        with out.block() as before_right:
            right = self.condition(node.parts[1])
        if not before_right:
            text = "True if A and B else False" if is_and else "True if A or B else False"
            return Value(node, quote(node, text, A=left, B=right), is_boolean=True)
        result = out.temporary(holds=False)
        out.emit(
            node,
            "if A:\n BEFORE\n T = True if B else False\nelse: T = False"
            if is_and
            else "if A: T = True\nelse:\n BEFORE\n T = True if B else False",
            A=left,
            B=right,
            BEFORE=before_right,
            T=result,
        )
        return Value(node, result, is_atom=True, is_boolean=True)

    def _unary(self, node: Node) -> Value:
        if node.value == "!":
            code = quote(node, "not X", X=self.condition(node.parts[0], node))
            return Value(node, code, is_boolean=True)
        value = operand(self.out, node.value, self.compile(node.parts[0]))
        result = Value(node, quote(node, "unary(SYMBOL, X)", SYMBOL=node.value, X=value.code))
        if not self.out.is_hot and not (value.is_number and value.is_atom):
            return result
        code = quote(node, "-X" if node.value == "-" else "+X", X=value.on_numbers or value.code)
        return formula(self.out, result, code, [value], keeps_whole=True)

    def _binary(self, node: Node) -> Value:
        a, b = self.operands(node.value, node.parts)
        return operation(self.out, node, node.value, a, b, "binary(SYMBOL, A, B)")

    def operands(self, symbol: str, nodes: list[Node]) -> list[Value]:
        def step(node: Node) -> Value:
            return operand(self.out, symbol, self.compile(node))

        return self.out.in_order(partial(step, x) for x in nodes)

    def _apply(self, node: Node) -> Value:
        head = node.parts[0]
        # `net.parameters` is an array already, but Python's habit of calling it works too.
        if head.kind == "member" and head.value == "parameters" and len(node.parts) == 1:
            return self.compile(head)
        return Brackets(self, node).value()
