"""Compiles `while` and `for`.

An inner loop is compiled twice (loop versioning). The general version shows which variables it
tests. The special version assumes the answers, so they are tested only on the way in:

    if n.__class__ is float and i.__class__ is float:
        while i < n: i = i + 1.0
    else:
        while i < n if i.__class__ is float and n.__class__ is float else ...: ...
"""

import ast
import itertools
from collections.abc import Callable
from functools import partial

from opwright.cortex.assignments import refuse_constant
from opwright.cortex.brackets import Brackets, are_values
from opwright.cortex.emitter import TESTS, Case, Known, Tests, Value, position_of
from opwright.cortex.expressions import Expressions
from opwright.cortex.functions import constant_key
from opwright.cortex.scopes import LOOP_SUFFIXES, variables_set_by
from opwright.cortex.support import FIRST_PAIRS, NESTED_LOOPS
from opwright.cortex.syntax import Node
from opwright.cortex.templates import Block, all_of, definition, identifier, quote, quote_block

Assumptions = dict[str, Known]
Loop = Callable[[bool], None]
"""Emits a loop, and is told whether that is the special version."""
_LOOPS_PER_FUNCTION = 12
"""Python nests at most 20 loops and `try` blocks in a function."""
_VERSIONED_LEVELS = 2
"""Counted from the innermost loop. Each level doubles the code."""
_ROUNDS = 2
"""After so many, nothing is assumed of a variable that the loop changes."""
_ITEMS_OF = {
    f"X.__class__ is float and 0.0 <= X and X <= {len(FIRST_PAIRS)}.0": (
        "None, FIRST_PAIRS[: trunc(X)], True"
    ),
    TESTS[Known.SEQUENCE]: "'_index', X, False",
}
"""The cases of `support.items_of`."""


def _levels(loop: Node) -> int:
    """How many loops nest here, up to the first number that is too many for versions."""
    found, loops = 0, [loop]
    while loops and found <= _VERSIONED_LEVELS:
        inside = [x for node in loops for x in node.parts[1].own_statements()]
        if any(x.kind == "func" for x in inside):  # It could come to hide a builtin.
            return _VERSIONED_LEVELS + 1
        found, loops = found + 1, [x for x in inside if x.kind in ("for", "while")]
    return found


class Loops:
    def __init__(self, expressions: Expressions, block: Callable[[Node], None]) -> None:
        self._expressions, self._out, self._block = expressions, expressions.out, block
        self._depth = 0
        self._compiled: dict[Node, Block] = {}

    @property
    def is_moved_out(self) -> bool:
        """Whether the code is in a Python function of its own, which returns `(value,)`."""
        return self._depth > _LOOPS_PER_FUNCTION

    def compile(self, node: Node) -> None:
        """The versions of an outer loop share the code that its general version got for this."""
        out, inside = self._out, node.parts[1].own_statements()
        changed = {name for x in [node, *inside] for name in variables_set_by(x)}
        if node not in self._compiled:
            before = out.is_hot, out.wishes, out.stored, out.sources
            out.is_hot, self._depth = True, self._depth + 1
            with out.block() as self._compiled[node]:
                self._for(node, changed) if node.kind == "for" else self._while(node, changed)
            out.is_hot, out.wishes, out.stored, out.sources = before
            self._depth -= 1
        self._forget(changed)
        out.stored.update(dict.fromkeys(changed, Known.ANYTHING))
        code = self._compiled[node]
        if not self._depth or self._depth % _LOOPS_PER_FUNCTION:
            out.code += code
            return
        out.code.append(definition(node, NESTED_LOOPS, [], [*out.scope.declaration(), *code]))
        text = "if result := LOOPS(): return result" + "[0]" * (not self.is_moved_out)
        out.emit(node, text, LOOPS=identifier(NESTED_LOOPS))

    def _forget(self, changed: set[str]) -> None:
        facts = self._out.facts
        facts.update({name: Known.ANYTHING for name in changed if name in facts})

    # Versions

    def _versions(self, node: Node, changed: set[str], loop: Loop, tests: Tests) -> None:
        """The special version also needs these `tests` to hold."""
        out = self._out
        self._forget(changed)  # A later pass starts with whatever an earlier one left.
        general = self._version(loop, None)
        if _levels(node) > _VERSIONED_LEVELS or not (tests or out.wishes):
            out.code += general
            return
        special, assumed = self._special_version(node, changed, loop)
        for name, known in assumed.items():
            if known is Known.BUILTIN:
                tests += out.means_builtin(node, name)
                continue
            home = out.scope.variable(name, is_bound=name in out.facts)
            tests.append(quote(node, TESTS[known], X=home))
            if known is Known.POSITION:
                special[:0] = quote_block(node, "P = trunc(X)", P=position_of(name), X=home)
        out.choose(node, [Case(tests, special)], general)

    def _special_version(
        self, node: Node, changed: set[str], loop: Loop
    ) -> tuple[Block, Assumptions]:
        """Tries twice, since code that knows its indices for whole numbers wishes for arrays."""
        wished = self._wishes(node, changed)
        code, assumed = self._settled(changed, loop, wished)
        more = {name: x | assumed.get(name, x) for name, x in self._wishes(node, changed).items()}
        if all(x in wished.get(name, Known.ANYTHING) for name, x in more.items()):
            return code, assumed
        return self._settled(changed, loop, assumed | more)

    def _wishes(self, node: Node, changed: set[str]) -> Assumptions:
        """Those that can be tested on the way in."""
        return {
            name: known
            for name, known in self._out.wishes.items()
            if name not in changed or (name in self._out.facts and name != node.value)
        }

    def _settled(
        self, changed: set[str], loop: Loop, assumed: Assumptions
    ) -> tuple[Block, Assumptions]:
        """Weakens the assumptions until the loop's own assignments keep them true."""
        for attempt in itertools.count():
            assumed = {name: x for name, x in assumed.items() if x in TESTS or x is Known.BUILTIN}
            code = self._version(loop, assumed)
            kept = {name: x & self._out.stored.get(name, x) for name, x in assumed.items()}
            if kept == assumed:
                break
            assumed = {
                name: x for name, x in kept.items() if attempt < _ROUNDS or name not in changed
            }
        return code, assumed

    def _version(self, loop: Loop, assumed: Assumptions | None) -> Block:
        out, given = self._out, (assumed or {}).items()
        out.wishes, out.stored, out.sources = {}, {}, []
        out.builtins = {name for name, known in given if known is Known.BUILTIN}
        with out.block() as code, out.branch() as facts:
            facts.update({name: known for name, known in given if name not in out.builtins})
            loop(assumed is not None)
        out.builtins = set()
        for name, operands in reversed(out.sources):  # For `j += i` to keep `j` whole, `i` must be.
            if known := out.wishes.get(name, Known.ANYTHING) & Known.WHOLE:
                out.wish(operands, known)
        return code

    # The two loops

    def _while(self, node: Node, changed: set[str]) -> None:
        self._versions(node, changed, lambda is_special: self._while_passes(node), [])

    def _while_passes(self, node: Node) -> None:
        out = self._out
        with out.block() as before:
            test = self._expressions.condition(node.parts[0])
        after = out.end_statement(node)
        with out.block() as body:
            self._block(node.parts[1])
        text = "while True:\n BEFORE\n if not TEST:\n  AFTER\n  break\n AFTER\n BODY"
        out.emit(node, text, BEFORE=before, TEST=test, AFTER=after, BODY=body)

    def _for(self, node: Node, changed: set[str]) -> None:
        out, source = self._out, node.parts[0]
        while source.kind == "group":
            source = source.parts[0]
        state = [identifier(f"{x} {self._depth}") for x in ("suffix", "items", "counts")]
        suffix, items, counts = state
        found = out.inline(self._items(source)).code
        out.emit(source, "(STATE,) = FOUND", STATE=state, FOUND=found)
        out.code += out.end_statement(node)
        self._refuse_constants(node, suffix)
        self._versions(node, changed, partial(self._for_passes, node, source, state), [counts])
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
        self, node: Node, source: Node, state: list[ast.expr], is_special: bool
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
            self._block(node.parts[1])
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
