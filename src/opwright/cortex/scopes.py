"""Decides where each name of a program or a function lives while it runs.

    The program's names             Python's globals, which all of an interpreter's programs share
    A function's names              Python's locals
    Those that inner functions use  A frame: a dictionary that each call makes

A name has up to three keys: as a variable, as a function, and as the mark of a constant. A key's
home holds `MISSING` until it is bound. Every key has a space in it, so none can meet a name of
Python's or of `support.py`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from opwright.cortex.functions import (
    MISSING,
    Frame,
    constant_key,
    function_key,
    link_key,
    unlink,
    variable_key,
)
from opwright.cortex.syntax import Node
from opwright.cortex.templates import Block, identifier, placed, quote, quote_block

LOOP_SUFFIXES = ("_index", "_value")
LOOPS_PER_FUNCTION = 12
"""Python nests at most 20 loops and `try` blocks. Deeper loops move to an inner function."""


def variables_set_by(statement: Node) -> list[str]:
    """Assignments count, since what a function assigns becomes its own."""
    if statement.kind == "for":
        return [statement.value, *(statement.value + x for x in LOOP_SUFFIXES)]
    if statement.kind in ("assign", "update"):
        root = statement.parts[0].root
        return [root.value] if root.kind == "name" else []
    return [statement.value] if statement.kind in ("let", "constant") else []


def is_push(name: str, source: Node) -> bool:
    """Whether `name := source` is `xs := push[xs, v]`."""
    if source.kind != "apply" or len(source.parts) != 3:
        return False
    *heads, item = source.parts
    is_value = item.kind not in ("slice", "ellipsis")
    return is_value and [(x.kind, x.value) for x in heads] == [("name", "push"), ("name", name)]


def _written_in_place(statement: Node) -> list[str]:
    if statement.kind not in ("let", "assign", "update"):
        return []
    names = variables_set_by(statement)
    is_element = statement.kind != "let" and statement.parts[0].kind == "apply"
    return [name for name in names if is_element or is_push(name, statement.parts[-1])]


def _loop_depth(node: Node) -> int:
    inner = [x for x in node.parts if x.kind in ("statements", "if", "for", "while")]
    return (node.kind in ("for", "while")) + max(map(_loop_depth, inner), default=0)


def _keys_of(name: str) -> tuple[str, ...]:
    return variable_key(name), function_key(name), constant_key(name)


def _nodes_in(nodes: list[Node]) -> Iterator[Node]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        pending += filter(None, node.parts)


def _names_in(nodes: list[Node]) -> set[str]:
    return {node.value for node in _nodes_in(nodes) if node.kind == "name"}


class Scope:
    def __init__(self, body: Node, parameters: list[str], outer: Scope | Frame) -> None:
        """A program's `outer` is the frame that earlier programs have left."""
        self.body, self.parameters = body, parameters
        self.outer = outer if isinstance(outer, Scope) else None
        self.globals: Frame = outer.globals if isinstance(outer, Scope) else outer
        self.level: int = self.outer.level + 1 if self.outer else 0
        statements = list(body.own_statements())
        functions = [x for x in statements if x.kind == "func"]
        self.names = _names_in([body])
        self.has_brackets = any(node.kind == "apply" for node in _nodes_in([body]))
        self._stems = {name.rpartition("_")[0] for name in self.names}
        self._names_a_suffix = any(name.endswith(LOOP_SUFFIXES) for name in self.names)
        self._keys = {
            *map(variable_key, parameters),
            *(variable_key(name) for x in statements for name in variables_set_by(x)),
            *(function_key(x.value) for x in functions),
            *(constant_key(x.value) for x in statements if x.kind == "constant"),
        }
        self._early = {x.value for x in body.parts if x.kind == "func"}
        self._has_frame = bool(functions)
        self._shared = self._keys & {key for x in _names_in(functions) for key in _keys_of(x)}
        if _loop_depth(body) > LOOPS_PER_FUNCTION:
            self._has_frame, self._shared = True, set(self._keys)
        written = {name for x in statements for name in _written_in_place(x)}
        self._keys |= {f"owns {name}" for name in written if self.is_local(variable_key(name))}
        self._writes_in_place = bool(written)
        self._tested: set[str] = set()
        """The locals that may be looked at before they are bound."""
        self._globals_used: set[str] = set()
        self._copies: dict[str, ast.expr] = {}
        for statement in statements if not self.outer else ():
            for name in variables_set_by(statement):  # From now on, it may hide a function.
                unlink(self.globals, name)

    def outwards(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.outer

    def binds(self, key: str) -> bool:
        return key in self._keys or (not self.outer and self.is_global(key))

    def is_global(self, key: str) -> bool:
        return self.globals.get(key, MISSING) is not MISSING

    def sees(self, key: str) -> bool:
        """As far as is known now. A later program may bind any global."""
        return any(scope.binds(key) for scope in self.outwards())

    def has_function(self, name: str) -> bool:
        """Whether one is surely defined whenever this scope's statements run."""
        return any(name in x._early for x in self.outwards()) or self.is_global(function_key(name))

    def needs_suffixes(self, name: str) -> bool:
        """Whether anything could notice a loop's `name_index` or `name_value`, or misspell it."""
        return not self.outer or self._names_a_suffix or name in self._stems

    def is_local(self, key: str) -> bool:
        return bool(self.outer) and key not in self._shared

    def home(self, key: str, *, is_bound: bool = False) -> ast.expr:
        if not self.outer:
            self.globals.setdefault(key, MISSING)
            self._globals_used.add(key)
            return identifier(key)
        if key in self._shared:
            return quote(self.body, "FRAME[KEY]", FRAME=self._frame(), KEY=key)
        if key not in self._keys:
            return identifier("MISSING")
        if not is_bound:
            self._tested.add(key)
        return identifier(self._local(key))

    def homes(self, key: str) -> list[ast.expr]:
        """Everywhere that it may be found, from the innermost scope out."""
        return [x.home(key) for x in self.outwards() if key in x._keys or not x.outer]

    def owns(self, name: str) -> ast.expr | None:
        """A local array's flag, which is True from a write until the array is next handed on."""
        return self.home(key) if (key := f"owns {name}") in self._keys else None

    def link(self, name: str, arity: int) -> ast.expr | None:
        """A shortcut to a function of the program, unless this scope could hide that."""
        if self.sees(variable_key(name)) or len(self.homes(function_key(name))) > 1:
            return None
        self.globals.setdefault(key := link_key(name, arity), None)
        self._globals_used.add(key)
        return identifier(key)

    def variable(self, name: str, *, is_bound: bool = False) -> ast.expr:
        """The quickest place to look. If that holds `MISSING`, `support.py` searches further.

        No function can change an outer variable, so a call copies those it reads as it starts.
        """
        if (key := variable_key(name)) in self._keys or not self.outer:
            return self.home(key, is_bound=is_bound)
        if key not in self._copies:
            self._copies[key] = self.homes(key)[0]
        return identifier(self._local(key))

    def search_path(self, name: str) -> list[ast.expr]:
        """The arguments with which `support.py` searches for a name."""
        key, text = variable_key(name), quote(self.body, "NAME", NAME=name)
        variable = self.variable(name) if key in self._copies else self.home(key)
        return [text, variable, self.home(function_key(name)), self.outer_frame()]

    def outer_frame(self) -> ast.expr:
        return self.outer._frame() if self.outer else quote(self.body, "None")

    def _frame(self) -> ast.expr:
        return identifier(f"frame {self.level}") if self.outer else quote(self.body, "globals()")

    def _local(self, key: str) -> str:
        return f"{key} {self.level}"

    def python_parameters(self) -> list[str]:
        return [self._local(variable_key(name)) for name in self.parameters]

    def declaration(self) -> Block:
        """Lets a Python function that holds a part of this scope's code assign its names."""
        names = [] if self.outer else sorted(self._globals_used)
        return [placed(ast.Global(names), self.body)] if names else []

    def prologue(self) -> Block:
        """Makes the homes. It is asked for last, when it is known which of them are used."""
        if not self.outer:
            return self.declaration()
        node, given = self.body, list(map(variable_key, self.parameters))
        code: Block = []
        for key in sorted(self._tested - set(given)):
            code += quote_block(node, "HOME = MISSING", HOME=self.home(key))
        if self._writes_in_place and given:
            # From Python 3.14 on, a parameter may borrow its caller's reference, and go uncounted.
            arguments = list(map(identifier, self.python_parameters()))
            code += quote_block(node, "holder = (ARGS,)", ARGS=arguments)
        for key, source in self._copies.items():
            copy = identifier(self._local(key))
            code += quote_block(node, "COPY = HOME if direct else MISSING", COPY=copy, HOME=source)
        if self._has_frame:
            code += quote_block(
                node,
                "FRAME = new_frame(OUTER, SHARED, PRIVATE)",
                FRAME=self._frame(),
                OUTER=self.outer_frame(),
                SHARED=tuple(self._shared),
                PRIVATE=tuple(self._keys - self._shared),
            )
        for key in self._shared.intersection(given):
            argument = identifier(self._local(key))
            code += quote_block(node, "HOME = GIVEN", HOME=self.home(key), GIVEN=argument)
        return code
