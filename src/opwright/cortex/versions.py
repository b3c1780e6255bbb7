"""Loop versioning: an inner loop is compiled again, with its tests of types moved to the way in.

The general version shows which variables it tests. The special one assumes the answers:

    if n.__class__ is float and i.__class__ is float:
        while i < n: i = i + 1.0
    else:
        while i < n if i.__class__ is float and n.__class__ is float else ...: ...
"""

import itertools
from collections.abc import Callable

from opwright.cortex.emitter import TESTS, Case, Emitter, Known, Tests, position_of
from opwright.cortex.scopes import variables_set_by
from opwright.cortex.syntax import Node
from opwright.cortex.templates import Block, quote, quote_block

Assumptions = dict[str, Known]
Loop = Callable[[bool, Callable[[], None]], None]
"""Emits a loop. It is told whether that is the special version, and given what emits its body."""

_VERSIONED_LEVELS = 2
"""Counted from the innermost loop. Each level doubles the code."""
_LARGEST_VERSIONED = 2000
"""In nodes of the syntax tree."""
_ROUNDS = 2
"""After so many, nothing is assumed of a variable that the loop changes."""
_MOST_EXITS = 4


def changed_by(loop: Node, *, in_kind: bool = False) -> set[str]:
    """Its variables. A write to an element does not change one `in_kind`."""
    return {
        name
        for x in [loop, *loop.parts[1].own_statements()]
        if not (in_kind and x.kind in ("assign", "update") and x.parts[0].kind == "apply")
        for name in variables_set_by(x)
    }


def _is_inner(loop: Node, levels: int) -> bool:
    """Whether at most so many loops nest here. A `func` rules it out, as it may hide a builtin."""
    for node in loop.parts[1].own_statements():
        is_loop = node.kind in ("for", "while")
        if node.kind == "func" or (is_loop and not (levels > 1 and _is_inner(node, levels - 1))):
            return False
    return True


class Versions:
    """Of one loop."""

    def __init__(
        self, out: Emitter, node: Node, loop: Loop, statement: Callable[[Node], None]
    ) -> None:
        self._out, self._node, self._loop, self._statement = out, node, loop, statement
        self._changed = changed_by(node)
        self._pieces: list[Block] = []
        """The code of each of the body's statements, in the latest version."""

    def emit(self, tests: Tests) -> None:
        """The special version also needs these `tests` to hold."""
        out, node = self._out, self._node
        # A later pass starts with whatever an earlier one left.
        out.forget(changed_by(node, in_kind=True))
        general = self._version(None)
        is_suitable = node.size <= _LARGEST_VERSIONED and _is_inner(node, _VERSIONED_LEVELS)
        if not is_suitable or not (tests or out.wishes):
            out.code += general
            return
        special, assumed = self._special()
        tested = {x for x in self._changed if Known.NUMBER in out.wishes.get(x, Known.ANYTHING)}
        if _is_inner(node, 1) and (doubtful := tested - set(assumed)):
            special = self._version(assumed, doubtful)
        for name, known in assumed.items():
            if known is Known.BUILTIN:
                tests += out.means_builtin(node, name)
                continue
            home = out.scope.variable(name, is_bound=name in out.facts)
            tests.append(quote(node, TESTS[known], X=home))
            if known is Known.POSITION:
                special[:0] = quote_block(node, "P = trunc(X)", P=position_of(name), X=home)
        out.choose(node, [Case(tests, special)], general)

    def _special(self) -> tuple[Block, Assumptions]:
        """Tries twice, since code that knows its indices for whole numbers wishes for arrays."""
        code, assumed = self._settled(wished := self._wishes())
        more = {name: x | assumed.get(name, x) for name, x in self._wishes().items()}
        if all(x in wished.get(name, Known.ANYTHING) for name, x in more.items()):
            return code, assumed
        return self._settled(assumed | more)

    def _wishes(self) -> Assumptions:
        """Those that can be tested on the way in."""
        out = self._out
        for name, operands in reversed(out.sources):  # For `j += i` to keep `j` whole, `i` must be.
            if known := out.wishes.get(name, Known.ANYTHING) & Known.WHOLE:
                out.wish(operands, known)
        return {
            name: known
            for name, known in out.wishes.items()
            if name not in self._changed or (name in out.facts and name != self._node.value)
        }

    def _settled(self, assumed: Assumptions) -> tuple[Block, Assumptions]:
        """Weakens the assumptions until the loop's own assignments keep them true."""
        for attempt in itertools.count():
            assumed = {name: x for name, x in assumed.items() if x in TESTS or x is Known.BUILTIN}
            code = self._version(assumed)
            kept = {name: x & self._out.stored.get(name, x) for name, x in assumed.items()}
            if kept == assumed:
                break
            given_up = self._changed if attempt >= _ROUNDS else set()
            assumed = {name: x for name, x in kept.items() if name not in given_up}
        return code, assumed

    def _version(self, assumed: Assumptions | None, doubtful: set[str] | None = None) -> Block:
        out, given = self._out, (assumed or {}).items()
        out.wishes, out.stored, out.sources = {}, {}, []
        out.builtins = {name for name, known in given if known is Known.BUILTIN}
        with out.block() as code, out.branch() as facts:
            facts.update({name: known for name, known in given if name not in out.builtins})
            self._loop(assumed is not None, lambda: self._body(doubtful or set()))
        out.builtins = set()
        return code

    def _body(self, doubtful: set[str]) -> None:
        """A `doubtful` variable is tested once, where it is set, and is a number from there on.

        If it is none, a side exit finishes the pass with the previous version's code.
        """
        out, previous, exits = self._out, self._pieces, 0
        self._pieces = []
        for n, node in enumerate(self._node.parts[1].parts, 1):
            with out.block() as code:
                self._statement(node)
            self._pieces.append(code)
            out.code += code
            for name in doubtful.intersection(variables_set_by(node)):
                rest = [x for piece in previous[n:] for x in piece]
                if rest and exits < _MOST_EXITS and not out.facts[name]:
                    text = "if X.__class__ is not float: REST; continue"
                    out.emit(node, text, X=out.scope.variable(name, is_bound=True), REST=rest)
                    out.facts[name], exits = Known.NUMBER, exits + 1
