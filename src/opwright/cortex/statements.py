"""Compiles a program to a Python function. This is the place to start reading the compiler.

    func half[n] | return n / 2 ^

becomes, with shorter names:

    def code(room, n):
        try:
            return n / 2.0 if n.__class__ is float else binary("/", n, 2.0)
        except Exception as error:
            raise raised(error, source) from None
    half = Function("half", ("n",), code, runtime)

`room` limits the depth of calls. `templates.py` builds such trees, `scopes.py` finds each name a
home, `emitter.py` keeps what is known, and `support.py` has what the code calls.
"""

import ast
from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any

from opwright.cortex.assignments import Assignments
from opwright.cortex.emitter import Emitter, Known
from opwright.cortex.expressions import Expressions
from opwright.cortex.functions import Frame, function_key
from opwright.cortex.loops import Loops
from opwright.cortex.scopes import Scope
from opwright.cortex.support import FILE_NAME, Support
from opwright.cortex.syntax import Node
from opwright.cortex.templates import Block, definition, identifier, quote, quote_block
from opwright.runtime.context import collector_paused

_PLACING_ERRORS = "try: BODY\nexcept Exception as error: raise raised(error, SOURCE) from None"
_LONGEST_NESTED_CHAIN = 4
"""Python nests each `elif` in the one before, so a longer chain is laid flat with a flag."""


def compile_program(program: Node, frame: Frame, support: Support) -> Callable[[int], Any]:
    """A function of `room` that runs it in `frame`, and gives its last expression's value."""
    with collector_paused():
        statements = Statements(Scope(program, [], frame), support)
        code = _built(definition(program, "program", ["room", "codes"], statements.body()), frame)
    codes = statements.codes
    return lambda room: code(room, codes)


def _built(function: ast.FunctionDef, frame: Frame) -> Any:
    made: dict[str, Any] = {}
    exec(compile(ast.Module([function], []), FILE_NAME, "exec", dont_inherit=True), frame, made)
    return made[function.name]


class Statements:
    """Compiles one program or one function."""

    def __init__(self, scope: Scope, support: Support) -> None:
        self._scope, self._support, self._out = scope, support, Emitter(scope)
        self.codes: list[Callable[..., Any]] = []
        """Of a program's functions, each built at once so that its tree need not be kept."""
        self._expressions = Expressions(self._out, support)
        self._loops, assignments = (
            Loops(self._expressions, self._statement),
            Assignments(self._expressions),
        )
        self._compilers: dict[str, Callable[[Node], None]] = {
            "let": assignments.let,
            "constant": assignments.let,
            "assign": assignments.assign,
            "update": assignments.update,
            "evaluate": self._evaluate,
            "func": self._func,
            "if": self._if,
            "while": self._loops.compile,
            "for": self._loops.compile,
            "return": self._return,
            "break": lambda node: self._out.emit(node, "break"),
            "continue": lambda node: self._out.emit(node, "continue"),
        }

    def body(self) -> Block:
        """Each function's first definition comes first, so that it can be called from above."""
        block = self._scope.body
        early = set({x.value: x for x in reversed(block.parts) if x.kind == "func"}.values())
        for node in sorted(block.parts, key=lambda x: x not in early):
            is_result = (
                not self._scope.outer and node is block.parts[-1] and node.kind == "evaluate"
            )
            self._return(node) if is_result else self._statement(node)
        code = quote_block(
            block, _PLACING_ERRORS, BODY=self._out.code, SOURCE=(*block.place.source,)
        )
        self._out.code = []  # The compiler's objects form cycles, and would keep the tree alive.
        return [*self._scope.prologue(), *code]

    def _block(self, block: Node) -> None:
        for node in block.parts:
            self._statement(node)

    def _statement(self, node: Node) -> None:
        self._compilers[node.kind](node)
        self._out.code += self._out.end_statement(node)

    def _evaluate(self, node: Node) -> None:
        self._expressions.atom(node.parts[0])

    def _return(self, node: Node) -> None:
        value = self._expressions.inline(node.parts[0]).code if node.parts else None
        self._out.emit(node, "return (X,)" if self._loops.is_moved_out else "return X", X=value)

    def _func(self, node: Node) -> None:
        out, name, parameters = self._out, node.value, tuple(node.parts[0].value)
        function = self._definition(node)
        code = identifier(function.name)
        if self._scope.outer:
            out.code.append(function)
        else:
            # It names itself, which it can do only as another function's variable.
            maker = quote_block(node, "FUNCTION; return CODE", FUNCTION=[function], CODE=code)
            code = quote(node, "codes[N]", N=len(self.codes))
            self.codes.append(_built(definition(node, "make", [], maker), self._scope.globals)())
            out.emit(node, "unlink(globals(), NAME)", NAME=name)
        if link := self._scope.link(name, len(parameters)):
            out.emit(node, "LINK = CODE", LINK=link, CODE=code)
        text, home = (
            "HOME = Function(NAME, GIVEN, CODE, runtime)",
            self._scope.home(function_key(name)),
        )
        out.emit(node, text, HOME=home, NAME=name, GIVEN=parameters, CODE=code)

    def _definition(self, node: Node) -> ast.FunctionDef:
        scope = Scope(node.parts[1], node.parts[0].value, self._scope)
        label, given = f"code {node.place.offset}", scope.python_parameters()
        body = Statements(scope, self._support).body()
        if scope.has_brackets:  # Otherwise it calls nothing, and is no part of a recursion.
            text, args = "if not room: return deeper(NAME, CODE, [ARGS])", [*map(identifier, given)]
            body[:0] = quote_block(node, text, NAME=node.value, CODE=identifier(label), ARGS=args)
        return definition(node, label, ["room", *given], body)

    def _if(self, node: Node) -> None:
        out, branches, outcomes = self._out, [], []
        for condition, block in zip(node.parts[::2], node.parts[1::2], strict=False):
            with out.block() as before:
                test = self._expressions.condition(condition)
            after = out.end_statement(node)
            with out.block() as body, out.branch() as facts:
                self._block(block)
            branches.append({"BEFORE": before, "TEST": test, "AFTER": after, "BODY": body})
            outcomes.append(facts)
        with out.block() as rest, out.branch() as facts:
            if len(node.parts) % 2:
                self._block(node.parts[-1])
        self._join([*outcomes, facts])
        if len(branches) <= _LONGEST_NESTED_CHAIN:
            for holes in reversed(branches):
                text = "BEFORE\nif TEST: AFTER; BODY\nelse: AFTER; REST"
                rest = quote_block(node, text, **holes, REST=rest)
            out.code += rest
            return
        flag = identifier(f"undecided {node.place.offset}")
        out.emit(node, "FLAG = True", FLAG=flag)
        for holes in branches:
            text = "if FLAG:\n BEFORE\n if TEST: FLAG = False; AFTER; BODY\n else: AFTER"
            out.emit(node, text, **holes, FLAG=flag)
        out.emit(node, "if FLAG: REST", FLAG=flag, REST=rest)

    def _join(self, outcomes: list[dict[str, Known]]) -> None:
        """After an `if`, what is known is what all of its branches leave."""
        facts, found = self._out.facts, dict[str, list[Known]]()
        for outcome in outcomes:
            for name, known in outcome.items():
                found.setdefault(name, []).append(known)
        for name, levels in found.items():
            if len(levels) == len(outcomes):
                facts[name] = reduce(and_, levels)
            elif name in facts:
                facts[name] = reduce(and_, levels, facts[name])
