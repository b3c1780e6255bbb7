"""Turns blocks and control flow into closures.

A statement's closure gives None to go on, `_BREAK`, `_CONTINUE`, or a 1-tuple to return.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opwright.cortex.assignments import Assignments, constant_error
from opwright.cortex.expressions import Expressions
from opwright.cortex.functions import Code, Frame, Function, constant_key, function_key
from opwright.cortex.source import CortexError, located
from opwright.cortex.syntax import Node
from opwright.cortex.values import DENSE, Varying, counted, kind_of, number
from opwright.errors import DTypeError

_BREAK, _CONTINUE = object(), object()
Items = tuple[str | None, Iterable[tuple[Any, Any]]]
"""The suffix of a loop's second variable, if it has one, and the values of both."""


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


class Statements:
    def __init__(self, expressions: Expressions) -> None:
        self._expressions, assignments = expressions, Assignments(expressions)
        self._compilers: dict[str, Callable[[Node], Code]] = {
            "let": assignments.let,
            "constant": assignments.let,
            "assign": assignments.assign,
            "update": assignments.update,
            "evaluate": self._evaluate,
            "func": self._func,
            "if": self._if,
            "while": self._while,
            "for": self._for,
            "return": self._return,
            "break": lambda node: lambda frame: _BREAK,
            "continue": lambda node: lambda frame: _CONTINUE,
        }

    def body(self, block: Node) -> Code:
        """Of a program or a function. Its functions can be called above their definitions."""
        codes = [self._compilers[node.kind](node) for node in block.parts]
        first = {
            x.value: code
            for x, code in zip(block.parts[::-1], codes[::-1], strict=True)
            if x.kind == "func"
        }
        early = list(first.values())
        return _in_turn([*early, *(code for code in codes if code not in early)])

    def _block(self, block: Node) -> Code:
        return _in_turn([self._compilers[node.kind](node) for node in block.parts])

    def _evaluate(self, node: Node) -> Code:
        value = self._expressions.compile(node.parts[0])

        def evaluate(frame: Frame) -> None:
            value(frame)

        return evaluate

    def _func(self, node: Node) -> Code:
        parameters, body = node.parts[0].value, self.body(node.parts[1])
        key, runtime = function_key(node.value), self._expressions.runtime

        def define(frame: Frame) -> None:
            frame[key] = Function(node.value, parameters, body, frame, runtime)

        return define

    def _return(self, node: Node) -> Code:
        if not node.parts:
            return lambda frame: (None,)
        value = self._expressions.compile(node.parts[0])
        return lambda frame: (value(frame),)

    def _if(self, node: Node) -> Code:
        pairs = zip(node.parts[::2], node.parts[1::2], strict=False)
        branches = [(self._expressions.condition(x), self._block(block)) for x, block in pairs]
        otherwise = self._block(node.parts[-1]) if len(node.parts) % 2 else None

        def choose(frame: Frame) -> Any:
            for holds, block in branches:
                if holds(frame):
                    return block(frame)
            return otherwise(frame) if otherwise else None

        return choose

    def _while(self, node: Node) -> Code:
        holds, block = self._expressions.condition(node.parts[0]), self._block(node.parts[1])

        def repeat(frame: Frame) -> Any:
            while holds(frame):
                if (signal := block(frame)) is not None and signal is not _CONTINUE:
                    return None if signal is _BREAK else signal
            return None

        return repeat

    def _for(self, node: Node) -> Code:
        name, items, block = node.value, self._items(node.parts[0]), self._block(node.parts[1])
        may_bind_constant = any(x.kind == "constant" for x in node.parts[1].own_statements())

        def check(frame: Frame, second: str | None) -> None:
            for bound in (name, second):
                if bound and constant_key(bound) in frame:
                    raise constant_error(bound, node)

        def loop(frame: Frame) -> Any:
            suffix, pairs = items(frame)
            second = suffix and name + suffix
            check(frame, second)
            for item, extra in pairs:
                if may_bind_constant:
                    check(frame, second)
                frame[name] = item
                if second:
                    frame[second] = extra
                if (signal := block(frame)) is not None and signal is not _CONTINUE:
                    return None if signal is _BREAK else signal
            return None

        return loop

    def _items(self, node: Node) -> Callable[[Frame], Items]:
        """A range is counted through, and not built."""
        while node.kind == "group":
            node = node.parts[0]
        expressions, function, ends = self._expressions, None, []
        value, builtin = expressions.compile(node), expressions.builtins.get("range")
        if node.kind == "binary" and node.value == "..":
            ends = node.parts
        elif node.kind == "apply" and (node.parts[0].kind, node.parts[0].value) == (
            "name",
            "range",
        ):
            function, ends = expressions.target(node.parts[0]), node.parts[1:]
        is_range = 0 < len(ends) <= 3 and all(x.kind not in ("slice", "ellipsis") for x in ends)
        bounds = expressions.index(ends)

        def items(frame: Frame) -> Items:
            counts = is_range and (function is None or function(frame) is builtin)
            given = bounds(frame) if counts else value(frame)
            try:
                if counts:
                    return _numbered(counted(*[0.0] * (len(given) == 1), *given)[1])
                return _items_of(given)
            except Exception as error:
                raise located(error, node.place) from None

        return items


def _numbered(items: Iterable[Any]) -> Items:
    return "_index", zip(items, itertools.count(0.0))


def _items_of(value: Any) -> Items:
    if type(value) is dict:
        return "_value", value.items()
    if type(value) in (list, str):
        return _numbered(value)
    if isinstance(value, DENSE) and value.shape:
        return _numbered(value)
    if isinstance(value, (float, Varying, *DENSE)):
        count = number(value, "A loop's count")
        return None, zip(counted(0.0, count - count % 1)[1], itertools.repeat(None))
    raise DTypeError(f"Cannot loop over {kind_of(value)}.")


def _in_turn(codes: list[Code]) -> Code:
    if len(codes) == 1:
        return codes[0]

    def run(frame: Frame) -> Any:
        for code in codes:
            if (signal := code(frame)) is not None:
                return signal
        return None

    return run
