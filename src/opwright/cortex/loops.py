"""Compiles `while` and `for`.

An innermost loop is compiled twice (loop versioning). The general version shows which variables it
tests. The special version assumes the answers, so they are tested only on the way in:

    if n.__class__ is float and i.__class__ is float:
        while i < n: i = i + 1.0
    else:
        while i < n if i.__class__ is float and n.__class__ is float else ...: ...
"""

import ast
from collections.abc import Callable
from functools import partial

from opwright.cortex.assignments import refuse_constant
from opwright.cortex.brackets import Brackets, are_values, means_builtin
from opwright.cortex.emitter import Case, Known, Tests, position_of
from opwright.cortex.expressions import Expressions
from opwright.cortex.functions import constant_key
from opwright.cortex.scopes import LOOP_SUFFIXES, variables_set_by
from opwright.cortex.support import NESTED_LOOPS
from opwright.cortex.syntax import Node
from opwright.cortex.templates import Block, all_of, definition, identifier, quote, quote_block

Assumptions = dict[str, Known]
_LOOPS_PER_FUNCTION = 12
"""Python nests at most 20 loops and `try` blocks in a function."""
_ROUNDS = 3
_TESTS = {
    Known.NUMBER: "X.__class__ is float",
    Known.WHOLE: "X.__class__ is float and X.is_integer()",
    Known.POSITION: "X.__class__ is float and X.is_integer() and X >= 0.0",
}


class Loops:
    def __init__(self, expressions: Expressions, block: Callable[[Node], None]) -> None:
        self._expressions, self._out, self._block = expressions, expressions.out, block
        self._depth = 0

    @property
    def is_moved_out(self) -> bool:
        """Whether the code is in a Python function of its own, which returns `(value,)`."""
        return self._depth > _LOOPS_PER_FUNCTION

    def compile(self, node: Node) -> None:
        out, was_hot, was_moved_out = self._out, self._out.is_hot, self.is_moved_out
        out.is_hot, self._depth = True, self._depth + 1
        with out.block() as code:
            self._for(node) if node.kind == "for" else self._versions(
                node, partial(self._while, node)
            )
        out.is_hot, self._depth = was_hot, self._depth - 1
        if not self._depth or self._depth % _LOOPS_PER_FUNCTION:
            out.code += code
            return
        out.code.append(definition(node, NESTED_LOOPS, [], [*out.scope.declaration(), *code]))
        text = "if result := LOOPS(): return result" + "[0]" * (not was_moved_out)
        out.emit(node, text, LOOPS=identifier(NESTED_LOOPS))

    def _versions(
        self, node: Node, loop: Callable[[bool], None], is_counting: ast.expr | None = None
    ) -> None:
        """`loop` emits the loop, and is told whether that is the special version."""
        out, inside = self._out, list(node.parts[1].own_statements())
        changed = {name for x in [node, *inside] for name in variables_set_by(x)}
        for name in changed:  # A later pass starts with whatever an earlier one left.
            if name in out.facts:
                out.facts[name] = Known.ANYTHING
        general = self._version(loop, None)
        assumed = {
            name: known
            for name, known in out.wishes.items()
            if name not in changed or (name in out.facts and name != node.value)
        }
        is_innermost = not any(x.kind in ("for", "while", "func") for x in inside)
        if not is_innermost or not (assumed or is_counting):
            out.code += general
            return
        special, assumed = self._special_version(loop, assumed, changed)
        tests: Tests = [is_counting] if is_counting else []
        for name, known in assumed.items():
            home = out.scope.variable(name, is_bound=name in out.facts)
            tests.append(quote(node, _TESTS[known], X=home))
            if known is Known.POSITION:
                special[:0] = quote_block(node, "P = floor(X)", P=position_of(name), X=home)
        out.choose(node, [Case(tests, special)], general)

    def _special_version(
        self, loop: Callable[[bool], None], assumed: Assumptions, changed: set[str]
    ) -> tuple[Block, Assumptions]:
        """Weakens the assumptions until the loop's own assignments keep them true."""
        for _ in range(_ROUNDS):
            code, stored = self._version(loop, assumed), self._out.stored
            weaker = {name: min(x, stored.get(name, x)) for name, x in assumed.items()}
            if weaker == assumed:
                return code, assumed
            assumed = {name: x for name, x in weaker.items() if x}
        assumed = {name: x for name, x in assumed.items() if name not in changed}
        return self._version(loop, assumed), assumed

    def _version(self, loop: Callable[[bool], None], assumed: Assumptions | None) -> Block:
        out = self._out
        out.wishes, out.stored = {}, {}
        with out.block() as code, out.branch() as facts:
            facts.update(assumed or {})
            loop(assumed is not None)
        return code

    def _while(self, node: Node, is_special: bool) -> None:
        out = self._out
        with out.block() as before:
            test = self._expressions.condition(node.parts[0])
        after = out.end_statement(node)
        with out.block() as body:
            self._block(node.parts[1])
        text = "while True:\n BEFORE\n if not TEST:\n  AFTER\n  break\n AFTER\n BODY"
        text = text if before else "while TEST: BODY"
        out.emit(node, text, BEFORE=before, TEST=test, AFTER=after, BODY=body)

    def _for(self, node: Node) -> None:
        out, source = self._out, node.parts[0]
        while source.kind == "group":
            source = source.parts[0]
        suffix, items = (identifier(f"{x} {self._depth}") for x in ("suffix", "items"))
        out.emit(
            source, "SUFFIX, ITEMS = FOUND", SUFFIX=suffix, ITEMS=items, FOUND=self._items(source)
        )
        out.code += out.end_statement(node)
        self._refuse_constants(node, suffix)
        is_counting = quote(node, "ITEMS.__class__ is range", ITEMS=items)
        self._versions(node, partial(self._passes, node, source, suffix, items), is_counting)
        out.emit(node, "ITEMS = item = second = None", ITEMS=items)

    def _items(self, node: Node) -> ast.expr:
        """A range is counted through, and not built."""
        expressions, parts = self._expressions, node.parts
        if node.kind == "binary" and node.value == "..":
            ends = [expressions.atom(x).code for x in parts]
            return quote(node, "items_of_range(ENDS)", ENDS=ends)
        is_range = node.kind == "apply" and (parts[0].kind, parts[0].value) == ("name", "range")
        if not (is_range and 2 <= len(parts) <= 4 and are_values(parts)):
            return quote(node, "items_of(X)", X=expressions.inline(node).code)
        brackets = Brackets(expressions, node, as_atoms=True)
        return quote(
            node,
            "items_of_range(ENDS) if UNBOUND or TARGET is builtin('range') else items_of(X)",
            ENDS=[0.0] * (len(parts) == 2) + [x.code for x in brackets.arguments],
            UNBOUND=all_of(node, means_builtin(parts[0], self._out.scope)),
            TARGET=brackets.target(),
            X=brackets.value().code,
        )

    def _refuse_constants(self, node: Node, suffix: ast.expr) -> None:
        out = self._out
        refuse_constant(out, node.value, node)
        for text in LOOP_SUFFIXES:
            if out.scope.binds(constant_key(node.value + text)):
                with out.block() as check:
                    refuse_constant(out, node.value + text, node)
                out.emit(node, "if SUFFIX == TEXT: CHECK", SUFFIX=suffix, TEXT=text, CHECK=check)

    def _passes(
        self, node: Node, source: Node, suffix: ast.expr, items: ast.expr, is_counting: bool
    ) -> None:
        out, name = self._out, node.value
        home = out.scope.variable(name, is_bound=True)
        has_second = out.scope.needs_suffixes(name)
        may_bind_constant = any(x.kind == "constant" for x in node.parts[1].own_statements())
        item = position_of(name) if is_counting else identifier("item")
        with out.block() as body:
            if may_bind_constant:
                self._refuse_constants(node, suffix)
            out.emit(node, "X = 0.0 + ITEM" if is_counting else "X = ITEM", X=home, ITEM=item)
            out.learn(name, Known.POSITION if is_counting else Known.ANYTHING)
            for text in LOOP_SUFFIXES[: 1 if is_counting else 2] if has_second else ():
                second = out.scope.variable(name + text, is_bound=True)
                out.emit(node, "if SUFFIX == TEXT: X = second", SUFFIX=suffix, TEXT=text, X=second)
                out.stored[name + text] = Known.ANYTHING
            self._block(node.parts[1])
        text = "for ITEM, second in with_seconds(ITEMS): BODY"
        text = text if has_second else "for ITEM in ITEMS: BODY"
        items = items if is_counting else quote(source, "as_values(ITEMS)", ITEMS=items)
        out.emit(source, text, ITEM=item, ITEMS=items, BODY=body)
