"""Turns each expression into a closure, once. Plain numbers and arrays take the shortest path."""

from collections.abc import Callable
from math import floor
from typing import Any

import opwright as ow
from opwright.cortex import operators
from opwright.cortex.access import as_key, element, is_indexable, member
from opwright.cortex.brackets import Brackets
from opwright.cortex.builtins import Builtins
from opwright.cortex.functions import MISSING, OUTER, Code, Frame, Function, Runtime, function_key
from opwright.cortex.native import as_callable
from opwright.cortex.source import CortexError, located, suggestion
from opwright.cortex.syntax import Node
from opwright.cortex.values import kind_of, truthy
from opwright.errors import ArgumentError, DTypeError
from opwright.runtime.context import current


class Expressions:
    def __init__(self, runtime: Runtime, builtins: Builtins) -> None:
        self.runtime, self.builtins = runtime, builtins
        self._within_lazy = False
        """The argument of `lazy[...]` is being compiled."""
        self._deferring = False
        """It is running, and `lazy` was the builtin."""

    def compile(self, node: Node) -> Code:
        code: Code = getattr(self, "_" + node.kind)(node)
        if node.kind not in ("name", "member", "apply") or not self._within_lazy:
            return code

        def deferred(frame: Frame) -> Any:
            value = code(frame)
            return ow.lazy(value) if self._deferring and isinstance(value, ow.Tensor) else value

        return deferred

    def condition(self, node: Node) -> Callable[[Frame], bool]:
        code = self.compile(node)

        def test(frame: Frame) -> bool:
            if (value := code(frame)) is True or value is False:
                return value
            try:
                return truthy(value)
            except Exception as error:
                raise located(error, node.place) from None

        return test

    def _literal(self, node: Node) -> Code:
        value = node.value
        return lambda frame: value

    def _group(self, node: Node) -> Code:
        return self.compile(node.parts[0])

    def _ellipsis(self, node: Node) -> Code:
        return lambda frame: ...

    def _name(self, node: Node) -> Code:
        name, lookup = node.value, self.runtime.lookup

        def read(frame: Frame) -> Any:
            if name in frame:
                return frame[name]
            if (value := lookup(frame, name)) is MISSING:
                value = self._function_named(name, frame)
            if value is MISSING:
                raise self.unknown(node, frame)
            return value

        return read

    def _function_named(self, name: str, frame: Frame) -> Any:
        found = self.runtime.lookup(frame, function_key(name))
        return self.builtins.get(name) if found is MISSING else found

    def unknown(self, node: Node, frame: Frame | None) -> CortexError:
        known = set(self.builtins.names)
        while frame is not None:
            known.update(key.split(" ")[-1] for key in frame if key[0] != " ")
            frame = frame[OUTER]
        return CortexError(
            f"{node.value} is not defined.{suggestion(node.value, known)}", node.place
        )

    def _array(self, node: Node) -> Code:
        items = [self.compile(x) for x in node.parts]
        return lambda frame: [item(frame) for item in items]

    def _dictionary(self, node: Node) -> Code:
        parts = [self.compile(x) for x in node.parts]
        entries = list(zip(node.parts[::2], parts[::2], parts[1::2], strict=True))

        def build(frame: Frame) -> Any:
            made = {}
            for where, key, value in entries:
                given = key(frame)
                try:
                    given = as_key(given)
                except DTypeError as error:
                    raise located(error, where.place) from None
                made[given] = value(frame)
            return made

        return build

    def _logical(self, node: Node) -> Code:
        left, right = (self.condition(x) for x in node.parts)
        if node.value == "&&":
            return lambda frame: left(frame) and right(frame)
        return lambda frame: left(frame) or right(frame)

    def _unary(self, node: Node) -> Code:
        return self._one_operand(node, lambda value: operators.unary(node.value, value))

    def _member(self, node: Node) -> Code:
        return self._one_operand(node, lambda owner: member(owner, node.value))

    def _one_operand(self, node: Node, operation: Callable[[Any], Any]) -> Code:
        operand = self.compile(node.parts[0])

        def evaluate(frame: Frame) -> Any:
            value = operand(frame)
            try:
                return operation(value)
            except Exception as error:
                raise located(error, node.place) from None

        return evaluate

    def _binary(self, node: Node) -> Code:
        symbol, (left, right) = node.value, [self.compile(x) for x in node.parts]
        on_numbers = operators.ON_NUMBERS.get(symbol)

        def evaluate(frame: Frame) -> Any:
            a, b = left(frame), right(frame)
            try:
                if type(a) is float and type(b) is float and on_numbers:
                    return on_numbers(a, b)
                return operators.binary(symbol, a, b)
            except Exception as error:
                raise located(error, node.place) from None

        return evaluate

    def index(self, arguments: list[Node]) -> Callable[[Frame], list[Any]]:
        return Brackets(self.compile, arguments).index

    def _apply(self, node: Node) -> Code:
        head, *arguments = node.parts
        is_lazy = head.kind == "name" and head.value == "lazy"
        before, self._within_lazy = self._within_lazy, self._within_lazy or is_lazy
        brackets = Brackets(self.compile, arguments)
        self._within_lazy = before
        target = self.target(head) if head.kind == "name" else self.compile(head)
        only = brackets.only

        def apply(frame: Frame) -> Any:
            found = target(frame)
            if type(found) is list and only:
                position = only(frame)
                if type(position) is float and 0 <= position < len(found) and not position % 1:
                    return found[int(position)]
                return self._element(node, found, [position], frame)
            if type(found) is not Function:
                if not callable(found):
                    return self._element(node, found, brackets.index(frame), frame)
                found = as_callable(found)
            if is_lazy and found is self.builtins.get("lazy"):
                args, keywords = self._deferred(brackets, frame)
            else:
                args, keywords = brackets.arguments(frame)
            try:
                return found.invoke(args, keywords)
            except Exception as error:
                raise located(error, node.place) from None

        # `net.parameters` is an array already, but Python's habit of calling it works too.
        is_listing = head.kind == "member" and head.value == "parameters" and not arguments
        return target if is_listing else _with_shortcut(node, apply)

    def _deferred(self, brackets: Brackets, frame: Frame) -> Any:
        before, self._deferring = self._deferring, not current.trace
        try:
            return brackets.arguments(frame)
        finally:
            self._deferring = before

    def _element(self, node: Node, container: Any, index: list[Any], frame: Frame) -> Any:
        try:
            return element(container, index)
        except Exception as error:
            head = node.parts[0]
            if head.kind == "name" and is_indexable(container):
                error = self._noting_hidden(error, head.value, container, frame)
            raise located(error, node.place) from None

    def _noting_hidden(self, error: Exception, name: str, value: Any, frame: Frame) -> Exception:
        if not isinstance(error, ow.Error) or self._function_named(name, frame) is MISSING:
            return error
        return ArgumentError(
            f"{error.message} {name} is {kind_of(value)}, which hides the function."
        )

    def target(self, node: Node) -> Code:
        """What `name[...]` indexes or calls."""
        name, lookup, key = node.value, self.runtime.lookup, function_key(node.value)
        builtin = self.builtins.get

        def resolve(frame: Frame) -> Any:
            if type(value := frame.get(name)) is list:
                return value
            value = lookup(frame, name)
            if value is not MISSING and (is_indexable(value) or callable(value)):
                return value
            if (function := lookup(frame, key)) is not MISSING:
                return function
            if callable(function := builtin(name)):
                return function
            if value is MISSING and (value := function) is MISSING:
                raise self.unknown(node, frame)
            return value

        return resolve


def _with_shortcut(node: Node, general: Code) -> Code:
    """For `a[i]` and `a[i][j]` on local names, which fill inner loops and are safe to reread."""
    names: list[str] = []
    while node.kind == "apply" and len(node.parts) == 2 and node.parts[1].kind == "name":
        names.insert(0, node.parts[1].value)
        node = node.parts[0]
    if node.kind != "name" or not names:
        return general
    root = node.value

    def read(frame: Frame) -> Any:
        found = frame.get(root)
        for name in names:
            at = frame.get(name)
            if (
                type(found) is list
                and type(at) is float
                and 0.0 <= at < len(found)
                and at.is_integer()
            ):
                found = found[floor(at)]
            else:
                return general(frame)
        return found

    return read
