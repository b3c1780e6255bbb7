"""Compiles `while` and `for`. `versions.py` decides how many times."""

import ast
from collections.abc import Callable
from functools import partial

from opwright.cortex.assignments import refuse_constant
from opwright.cortex.brackets import Brackets, are_values
from opwright.cortex.emitter import LARGEST_HOT, TESTS, Case, Known, Value, position_of
from opwright.cortex.expressions import Expressions
from opwright.cortex.functions import constant_key
from opwright.cortex.scopes import LOOP_SUFFIXES, LOOPS_PER_FUNCTION, variables_set_by
from opwright.cortex.support import FIRST_PAIRS, NESTED_LOOPS
from opwright.cortex.syntax import Node
from opwright.cortex.templates import Block, all_of, definition, identifier, quote
from opwright.cortex.versions import Versions, changed_by

_ITEMS_OF = {
    f"X.__class__ is float and 0.0 <= X and X <= {len(FIRST_PAIRS)}.0": (
        "None, FIRST_PAIRS[: trunc(X)], True"
    ),
    TESTS[Known.SEQUENCE]: "'_index', X, False",
}
"""The cases of `support.items_of`."""


class Loops:
    def __init__(self, expressions: Expressions, statement: Callable[[Node], None]) -> None:
        self._expressions, self._out, self._statement = expressions, expressions.out, statement
        self._depth = 0
        self._compiled: dict[Node, Block] = {}

    @property
    def is_moved_out(self) -> bool:
        """Whether the code is in a Python function of its own, which returns `(value,)`."""
        return self._depth > LOOPS_PER_FUNCTION

    def compile(self, node: Node) -> None:
        """The versions of an outer loop share the code that its general version got for this."""
        out, changed = self._out, changed_by(node, in_kind=True)
        if node not in self._compiled:
            before = out.is_hot, out.wishes, out.stored, out.sources
            out.is_hot, self._depth = node.size <= LARGEST_HOT, self._depth + 1
            with out.block() as self._compiled[node]:
                self._for(node) if node.kind == "for" else self._while(node)
            out.is_hot, out.wishes, out.stored, out.sources = before
            self._depth -= 1
        out.forget(changed)
        out.stored.update(dict.fromkeys(changed, Known.ANYTHING))
        code = self._compiled[node]
        if not self._depth:
            self._compiled.clear()
        if not self._depth or self._depth % LOOPS_PER_FUNCTION:
            out.code += code
            return
        out.code.append(definition(node, NESTED_LOOPS, [], [*out.scope.declaration(), *code]))
        text = "if result := LOOPS(): return result" + "[0]" * (not self.is_moved_out)
        out.emit(node, text, LOOPS=identifier(NESTED_LOOPS))

    def _while(self, node: Node) -> None:
        Versions(self._out, node, partial(self._while_passes, node), self._statement).emit([])

    def _while_passes(self, node: Node, is_special: bool, emit_body: Callable[[], None]) -> None:
        out = self._out
        with out.block() as before:
            test = self._expressions.condition(node.parts[0])
        after = out.end_statement(node)
        with out.block() as body:
            emit_body()
        text = "while True:\n BEFORE\n if not TEST:\n  AFTER\n  break\n AFTER\n BODY"
        out.emit(node, text, BEFORE=before, TEST=test, AFTER=after, BODY=body)

    def _for(self, node: Node) -> None:
        out, source = self._out, node.parts[0]
        while source.kind == "group":
            source = source.parts[0]
        state = [identifier(f"{x} {self._depth}") for x in ("suffix", "items", "counts")]
        suffix, items, counts = state
        found = out.inline(self._items(source)).code
        out.emit(source, "(STATE,) = FOUND", STATE=state, FOUND=found)
        out.code += out.end_statement(node)
        self._refuse_constants(node, suffix)
        passes = partial(self._for_passes, node, source, state)
        Versions(out, node, passes, self._statement).emit([counts])
        out.emit(node, "ITEMS = second = None", ITEMS=items)

    def _items(self, node: Node) -> Value:
        """A range is counted through, and not built."""
        expressions, parts = self._expressions, node.parts
        if node.kind == "binary" and node.value == "..":
            ends = [expressions.atom(x) for x in parts]
            general = quote(node, "items_of_range(ENDS)", ENDS=[x.code for x in ends])
            return Value(node, general, cases=self._short_range(node, ends))
        is_range = node.kind == "apply" and (parts[0].kind, parts[0].value) == ("name", "range")
        if not (is_range and 2 <= len(parts) <= 4 and are_values(parts)):
            found = expressions.atom(node).code
            cases = [
                Case([quote(node, test, X=found)], quote(node, text, X=found))
                for test, text in _ITEMS_OF.items()
            ]
            return Value(node, quote(node, "items_of(X)", X=found), cases=cases)
        brackets = Brackets(expressions, node, as_atoms=True)
        zero = Value(node, quote(node, "0.0"), Known.WHOLE, is_atom=True)
        ends = [zero] * (len(parts) == 2) + brackets.arguments
        unhidden = all_of(node, self._out.means_builtin(node, "range"))
        code = quote(
            node,
            "items_of_range(ENDS) if UNHIDDEN or TARGET is builtin('range') else items_of(X)",
            ENDS=[x.code for x in ends],
            UNHIDDEN=unhidden,
            TARGET=brackets.target(),
            X=brackets.value().code,
        )
        return Value(node, code, cases=self._short_range(node, ends, unhidden))

    def _short_range(self, node: Node, ends: list[Value], *tests: ast.expr) -> list[Case]:
        if len(ends) != 2 or (are_numbers := self._out.is_a(float, *ends)) is None:
            return []
        start, stop = (x.code for x in ends)
        is_short = f"0.0 <= A and A <= B and B <= {len(FIRST_PAIRS)}.0 and A.is_integer()"
        items = quote(node, "'_index', FIRST_PAIRS[trunc(A) : ceil(B)], True", A=start, B=stop)
        return [Case([*tests, *are_numbers, quote(node, is_short, A=start, B=stop)], items)]

    def _refuse_constants(self, node: Node, suffix: ast.expr) -> None:
        out = self._out
        refuse_constant(out, node.value, node)
        for text in LOOP_SUFFIXES:
            if out.scope.binds(constant_key(node.value + text)):
                with out.block() as check:
                    refuse_constant(out, node.value + text, node)
                out.emit(node, "if SUFFIX == TEXT: CHECK", SUFFIX=suffix, TEXT=text, CHECK=check)

    def _for_passes(
        self,
        node: Node,
        source: Node,
        state: list[ast.expr],
        is_special: bool,
        emit_body: Callable[[], None],
    ) -> None:
        """The special version is for a loop that counts."""
        out, name, (suffix, items, counts) = self._out, node.value, state
        home, item = out.scope.variable(name, is_bound=True), identifier("item")
        has_second = out.scope.needs_suffixes(name)
        with out.block() as body:
            if any(x.kind == "constant" for x in node.parts[1].own_statements()):
                self._refuse_constants(node, suffix)
                out.emit(node, "X = ITEM; ITEM = None", X=home, ITEM=item)
            else:
                item = home
            out.learn(name, Known.POSITION if is_special else Known.ANYTHING)
            for bound in variables_set_by(node):
                out.disown(node, bound)
            for text in LOOP_SUFFIXES[: 1 if is_special else 2] if has_second else ():
                second = out.scope.variable(name + text, is_bound=True)
                out.emit(node, "if SUFFIX == TEXT: X = second", SUFFIX=suffix, TEXT=text, X=second)
                out.stored[name + text] = Known.ANYTHING
            emit_body()
        if is_special:
            text = "for (P, ITEM), second in with_seconds(ITEMS): BODY"
            text = text if has_second else "for P, ITEM in ITEMS: BODY"
        else:
            items = quote(
                source, "floats_of(ITEMS) if COUNTS else ITEMS", ITEMS=items, COUNTS=counts
            )
            text = "for ITEM, second in with_seconds(ITEMS): BODY"
            text = text if has_second else "for ITEM in ITEMS: BODY"
        out.emit(source, text, P=position_of(name), ITEM=item, ITEMS=items, BODY=body)
