"""From text to a tree of `Node`s."""

from __future__ import annotations

import functools
import math
import re
import unicodedata
from collections.abc import Iterator
from importlib import resources
from typing import Any

from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from opwright.cortex.layout import CLOSERS, DEEPEST, Layout
from opwright.cortex.source import CortexError, Place, Source

_TOO_DEEP = f"This is nested more than {DEEPEST} deep. Split it up."
_ESCAPES = {"n": "\n", "t": "\t", '"': '"', "\\": "\\"}
_WORDS = {"true": True, "false": False, "null": None}
_HINTS = {
    "=": " Bind with := and compare with ==.",
    "#": " A comment starts with //.",
    "(": " Calls and conditions take square brackets.",
    **dict.fromkeys("'\u2018\u2019\u201c\u201d", ' Strings take straight double quotes (").'),
}
_EXPECTED = {
    "NUMBER": "a value",
    "NAME": "a name",
    "_OPEN": "a block, which starts with | or {",
    "RSQB": "a comma or ]",
    "RPAR": ")",
    "RBRACE": "a comma or }",
    "_END": "the end of the statement",
    "IN": "in",
    "COLON": "a colon",
    "LSQB": "[",
}


class Node:
    """`kind` names a rule of the grammar. `value` is its name, operator or literal, if any."""

    __slots__ = ("depth", "kind", "parts", "place", "size", "value")

    def __init__(self, kind: str, value: Any, parts: list[Any], place: Place) -> None:
        self.kind, self.value, self.parts, self.place = kind, value, parts, place
        self.depth: int = 1 + max((x.depth for x in parts if x), default=0)
        self.size: int = 1 + sum(x.size for x in parts if x)
        if self.depth > DEEPEST:
            raise CortexError(_TOO_DEEP, place)

    @property
    def keyword(self) -> str | None:
        """The name, if this argument can be read as `name: value`."""
        start, stop, step = self.parts if self.kind == "slice" else (None, None, None)
        return start.value if start and start.kind == "name" and stop and not step else None

    @property
    def root(self) -> Node:
        """The `a` of `a[i][j]`."""
        return self.parts[0].root if self.kind == "apply" else self

    def own_statements(self) -> Iterator[Node]:
        """Those in this block and in the blocks within it, but not in its functions."""
        for statement in self.parts:
            yield statement
            for part in statement.parts if statement.kind != "func" else ():
                if part.kind == "statements":
                    yield from part.own_statements()


@functools.cache
def _parser() -> Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text("utf-8")
    return Lark(grammar, parser="lalr", lexer="basic", postlex=Layout(), propagate_positions=True)


def parse(source: Source) -> Node:
    try:
        tree = _parser().parse(source.text)
    except UnexpectedCharacters as error:
        raise _bad_character(Place(source, error.pos_in_stream or 0)) from None
    except UnexpectedToken as error:
        raise _bad_token(source, error) from None
    built: dict[int, Node] = {}
    for subtree in tree.iter_subtrees():  # From the leaves up, with no recursion.
        built[id(subtree)] = _node(subtree, built, source)
    program: Node = built[id(tree)].parts[0]
    return program


def awaits_more(text: str) -> bool:
    """Whether further lines belong to it: a block is open, or nothing is wrong but its end."""
    opened = _open_at(text, len(text))
    if any(token.type == "_OPEN" for token in opened):
        return True
    try:
        _parser().parse(text)
    except UnexpectedToken as error:
        is_cut_short = not error.token.value and (bool(opened) or "_OPEN" in error.accepts)
        return is_cut_short or error.token.type == "UNCLOSED_COMMENT"
    except UnexpectedCharacters:
        pass
    return False


def _open_at(text: str, offset: int) -> list[Token]:
    """The brackets and blocks around a place. The rest of a line that cannot be read is skipped."""
    opened: list[Token] = []
    start = 0
    while start < offset:
        try:
            for token in _parser().lex(" " * start + text[start:offset]):
                if token.type != "_END" and token in CLOSERS:
                    opened.append(token)
                elif token.type != "_END" and opened and token == CLOSERS[opened[-1]]:
                    opened.pop()
            break
        except UnexpectedCharacters as error:
            start = text.find("\n", error.pos_in_stream) + 1 or offset
    return opened


def _bad_character(place: Place) -> CortexError:
    character = place.source.text[place.offset]
    if character == '"':
        return CortexError("This string is not closed on its line.", place)
    shown = character if character.isprintable() else f"U+{ord(character):04X}"
    if not character.isascii() and (name := unicodedata.name(character, "")):
        shown += f" ({name.lower()})"
    return CortexError(f"Unexpected character {shown}.{_HINTS.get(character, '')}", place)


def _bad_token(source: Source, error: UnexpectedToken) -> CortexError:
    token, end = error.token, len(source.text.rstrip())
    place = Place(source, token.start_pos or 0 if token.value else end)
    if token.type == "TOO_DEEP":
        return CortexError(_TOO_DEEP, place)
    if token.type == "UNCLOSED_COMMENT":
        return CortexError("This comment is never closed with */.", place)
    opened, note = _open_at(source.text, place.offset), _HINTS.get(token.value, "")
    if opened:
        last, start = opened[-1], Place(source, opened[-1].start_pos or 0)
        if not token.value:
            return CortexError(f"This {last} is never closed with {CLOSERS[last]}.", start)
        if token in CLOSERS.values() or (last.type != "_OPEN" and start.line < place.line):
            note += f" The {last} on line {start.line} is still open."
    found = {"": "end of the program", "\n": "end of the line"}.get(token.value, token.value[:40])
    accepted = set(error.accepts or error.expected)
    wanted = next((f" Expected {text}." for x, text in _EXPECTED.items() if x in accepted), "")
    if "LET" in accepted:
        wanted = " Expected a statement."
    return CortexError(f"Unexpected {found}.{wanted}{note}", place)


def _node(tree: Tree[Token], built: dict[int, Node], source: Source) -> Node:
    kind = str(tree.data)
    tokens = [x for x in tree.children if isinstance(x, Token)]
    parts: list[Any] = [built.get(id(x)) for x in tree.children if not isinstance(x, Token)]
    parts = [x for x in parts if x is None or x.kind != "type"]
    value: Any = tokens[0].value if tokens else None
    place = Place(
        source, (tokens[0].start_pos if tokens else getattr(tree.meta, "start_pos", 0)) or 0
    )
    match kind:
        case "number":
            if math.isinf(value := float(value)):
                raise CortexError("This number is too large for a float64.", place)
            kind = "literal"
        case "string":
            kind, value = "literal", _unescaped(value, place)
        case "word":
            kind, value = "literal", _WORDS[value]
        case "parameters":
            value = [x.value for x in tokens]
            firsts = {x.value: x for x in reversed(tokens)}
            for token in tokens:
                if firsts[token.value] is not token:
                    place = Place(source, token.start_pos or 0)
                    raise CortexError(f"There are two parameters named {token}.", place)
        case "slice":
            parts = [*parts, None][:3]
        case "stride":
            kind, parts = "slice", [parts[0], None, parts[1]]
        case "apply":
            place = parts[0].place
        case "assign" if parts[0].root.kind not in ("name", "member") or parts[0].kind == "member":
            raise CortexError("Only a variable or an element can be assigned to.", place)
        case "return" if parts:
            parts = _returned(parts[0])
    return Node(kind, value, parts, place)


def _returned(node: Node) -> list[Node]:
    """The brackets of `return[a]` make no array. Nor do those of `return[a] + b`."""
    if node.kind == "array" and len(node.parts) < 2:
        return node.parts
    operation = node
    while operation.kind in ("binary", "logical"):
        first = operation.parts[0]
        takes_arrays = operation.value in ("==", "!=", "&&", "||")
        if first.kind == "array" and len(first.parts) == 1 and not takes_arrays:
            first.kind = "group"
        operation = first
    return [node]


def _unescaped(literal: str, place: Place) -> str:
    def meaning(escape: re.Match[str]) -> str:
        if escape[1] not in _ESCAPES:
            reason = f'{escape[0]} is not an escape. They are \\n, \\t, \\" and \\\\.'
            raise CortexError(reason, Place(place.source, place.offset + escape.start()))
        return _ESCAPES[escape[1]]

    return re.sub(r"\\(.)", meaning, literal)[1:-1]
