"""What follows a name in square brackets: an index, or the arguments of a call."""

from collections.abc import Callable
from typing import Any

from opwright.cortex.functions import Code, Frame
from opwright.cortex.source import CortexError
from opwright.cortex.syntax import Node


def call_problem(arguments: list[Node]) -> CortexError | None:
    """What makes these no arguments for a function, if anything does."""
    seen: set[str] = set()
    for node in arguments:
        if node.keyword in seen:
            return CortexError(f"{node.keyword} is given twice.", node.place)
        if node.keyword:
            seen.add(node.keyword)
        elif node.kind in ("slice", "ellipsis"):
            return CortexError("A function takes values, or name: value.", node.place)
        elif seen:
            return CortexError("An argument with no name cannot follow a named one.", node.place)
    return None


class Brackets:
    """Compiled once, and read either way, since only the running program knows the target."""

    def __init__(self, compile: Callable[[Node], Code], nodes: list[Node]) -> None:
        self._nodes, self._is_callable = nodes, call_problem(nodes) is None
        self._parts: list[Code] = []
        self._positional: list[Code] = []
        self._named: dict[str, Code] = {}
        for node in nodes:
            if node.kind != "slice":
                self._positional.append(compile(node))
                self._parts.append(self._positional[-1])
                continue
            ends = [compile(x) if x else None for x in node.parts]
            self._parts.append(_slice_of(ends))
            if node.keyword and ends[1]:
                self._named[node.keyword] = ends[1]
        self.only = self._parts[0] if len(nodes) == 1 else None

    def index(self, frame: Frame) -> list[Any]:
        return [part(frame) for part in self._parts]

    def arguments(self, frame: Frame) -> tuple[list[Any], dict[str, Any]]:
        if not self._is_callable and (problem := call_problem(self._nodes)):
            raise problem
        if self._named:
            args = [part(frame) for part in self._positional]
            return args, {name: part(frame) for name, part in self._named.items()}
        return [self.only(frame)] if self.only else [part(frame) for part in self._parts], {}


def _slice_of(ends: list[Code | None]) -> Code:
    return lambda frame: slice(*[end(frame) if end else None for end in ends])
