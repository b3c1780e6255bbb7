"""Statements that bind names or change values, as closures."""

from collections.abc import Callable
from typing import Any

import opwright as ow
from opwright.cortex import operators
from opwright.cortex.access import element, existing, owned, store
from opwright.cortex.expressions import Expressions
from opwright.cortex.functions import MISSING, OUTER, Code, Frame, constant_key
from opwright.cortex.source import CortexError, located
from opwright.cortex.syntax import Node
from opwright.cortex.values import LONGEST_ARRAY


def constant_error(name: str, node: Node) -> CortexError:
    return CortexError(f"{name} is a constant, and cannot be changed.", node.place)


def unbound_error(node: Node) -> CortexError:
    return CortexError(f"{node.value} is not a variable yet. Bind it with let.", node.place)


class Assignments:
    def __init__(self, expressions: Expressions) -> None:
        self._expressions, self._lookup = expressions, expressions.runtime.lookup

    def let(self, node: Node) -> Code:
        name, mark = node.value, constant_key(node.value)
        value = self._value_for(name, node.parts[0])

        def bind(frame: Frame) -> None:
            if mark in frame:
                raise constant_error(name, node)
            frame[name] = value(frame)

        def bind_constant(frame: Frame) -> None:
            bind(frame)
            frame[mark] = True

        return bind_constant if node.kind == "constant" else bind

    def assign(self, node: Node) -> Code:
        target, source = node.parts
        if target.kind != "name":
            return self._at_element(node, self._expressions.compile(source), store)
        name, mark = target.value, constant_key(target.value)
        value = self._value_for(name, source)

        def rebind(frame: Frame) -> None:
            if name not in frame or mark in frame:
                self._check_writable(target, frame)
            frame[name] = value(frame)

        return rebind

    def update(self, node: Node) -> Code:
        target, symbol = node.parts[0], node.value[0]
        value = self._expressions.compile(node.parts[1])

        def updated(old: Any, other: Any) -> Any:
            if not isinstance(old, ow.Tensor):
                return operators.binary(symbol, old, other)
            operators.update_in_place(symbol, old, other)
            return old

        def update_element(container: Any, index: list[Any], other: Any) -> None:
            if type(container) in (list, dict):
                existing(container, index)
            old = element(container, index)
            if isinstance(container, ow.Tensor):  # An index of arrays gives a copy, not a view.
                store(container, index, operators.binary(symbol, old, other))
            else:
                store(container, index, updated(old, other))

        if target.kind == "apply":
            return self._at_element(node, value, update_element)
        read, is_variable = self._expressions.compile(target), target.kind == "name"
        mark = constant_key(target.value)

        def update_whole(frame: Frame) -> None:
            if is_variable and (target.value not in frame or mark in frame):
                self._check_writable(target, frame)
            old, other = read(frame), value(frame)
            if not is_variable and not isinstance(old, ow.Tensor):
                raise CortexError(
                    f"{node.value} needs a variable, an element or a tensor.", node.place
                )
            try:
                new = updated(old, other)
            except Exception as error:
                raise located(error, node.place) from None
            if is_variable:
                frame[target.value] = new

        return update_whole

    def _check_writable(self, target: Node, frame: Frame) -> None:
        holder = frame
        while holder is not None and target.value not in holder:
            holder = holder[OUTER]
        if holder is None:
            raise unbound_error(target)
        if constant_key(target.value) in holder:
            raise constant_error(target.value, target)

    def _at_element(
        self, node: Node, value: Code, write: Callable[[Any, list[Any], Any], None]
    ) -> Code:
        root = node.parts[0]
        steps: list[Callable[[Frame], list[Any]]] = []
        while root.kind == "apply":
            steps.insert(0, self._expressions.index(root.parts[1:]))
            root = root.parts[0]
        name, mark, is_variable = root.value, constant_key(root.value), root.kind == "name"
        read = self._expressions.compile(root)

        def change(frame: Frame) -> None:
            # Everything is evaluated first, so that a value that holds the target forces a copy.
            *path, last = [step(frame) for step in steps]
            new = value(frame)
            if is_variable and (name not in frame or mark in frame):
                self._check_writable(root, frame)
                frame[name] = self._lookup(frame, name)
            container = owned(frame, name) if is_variable else read(frame)
            try:
                for index in path:
                    if type(container) in (list, dict):
                        container = owned(container, existing(container, index))
                    else:
                        container = element(container, index)
                if not is_variable and not isinstance(container, ow.Tensor):
                    # `net.parameters[0] -= step` changes a tensor. `:=` would change only a copy.
                    is_update = node.kind == "update"
                    if not (is_update and isinstance(element(container, last), ow.Tensor)):
                        raise CortexError("Only a member's tensors can be changed.", root.place)
                write(container, last, new)
            except Exception as error:
                raise located(error, root.place) from None

        return change

    def _value_for(self, name: str, node: Node) -> Code:
        """`xs := push[xs, v]` appends in place if nothing else holds `xs`, or loops would crawl."""
        general = self._expressions.compile(node)
        heads = [(x.kind, x.value) for x in node.parts[:2]] if node.kind == "apply" else []
        if heads != [("name", "push"), ("name", name)] or len(node.parts) != 3:
            return general
        if node.parts[2].kind in ("slice", "ellipsis"):
            return general
        function, push = (
            self._expressions.target(node.parts[0]),
            self._expressions.builtins.get("push"),
        )
        item = self._expressions.compile(node.parts[2])

        def append(frame: Frame) -> Any:
            is_array = type(frame.get(name, MISSING)) is list
            if not is_array or function(frame) is not push or len(frame[name]) >= LONGEST_ARRAY:
                return general(frame)
            new = item(frame)
            owned(frame, name).append(new)
            return frame[name]

        return append
