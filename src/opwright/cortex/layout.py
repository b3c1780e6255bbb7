"""Between the lexer and the parser: which newlines end statements, and which braces are blocks."""

from collections.abc import Iterator

from lark import Token
from lark.lark import PostLex

DEEPEST = 400
CLOSERS = {"[": "]", "(": ")", "{": "}", "|": "^"}
_HEADERS = {"IF", "ELSE", "WHILE", "FOR", "FUNC"}
_BEFORE_A_BLOCK = {"RSQB", "RPAR", "RBRACE", "NAME", "NUMBER", "STRING", "NULL", "ELSE", "FUNC"}


class Layout(PostLex):
    """It is run on each text's tokens in turn, and keeps nothing from one to the next."""

    always_accept = ("NEWLINE", "SEMICOLON", "BAR", "CARET", "UNCLOSED_COMMENT")

    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        return _Nesting().marked(stream)


class _Nesting:
    def __init__(self) -> None:
        self._open: list[Token] = []
        """The brackets and blocks around the latest token."""
        self._in_header = False
        self._previous = ""

    @property
    def _in_brackets(self) -> bool:
        return bool(self._open) and self._open[-1].type != "_OPEN"

    def marked(self, stream: Iterator[Token]) -> Iterator[Token]:
        # An end waits for the next token, since `else` takes it back.
        end, token = None, None
        for token in stream:
            if token.type == "NEWLINE" and (self._in_brackets or self._in_header):
                continue
            if token.type in ("NEWLINE", "SEMICOLON"):
                end = _as("_END", token) if end is None else end
                continue
            token = self._classified(token)
            if end is not None and token.type != "ELSE":
                yield end
            if token.type == "_CLOSE":
                yield _as("_END", token)
            yield token
            self._previous = token.type
            end = _as("_END", token) if token.type == "_CLOSE" else None
        if token is not None:
            yield Token("_END", "") if end is None else end

    def _classified(self, token: Token) -> Token:
        if token.type in _HEADERS and not self._in_brackets and self._previous != "COLON":
            self._in_header = True
        awaits_block = self._in_header and not self._in_brackets
        if token == "|" or (token == "{" and awaits_block and self._previous in _BEFORE_A_BLOCK):
            token, self._in_header = _as("_OPEN", token), False
        if token in CLOSERS:
            self._open.append(token)
            if len(self._open) > DEEPEST:  # No rule takes this, so the parser stops at once.
                return _as("TOO_DEEP", token)
        elif self._open and token == CLOSERS[self._open[-1]] and self._open.pop().type == "_OPEN":
            return _as("_CLOSE", token)
        return token


def _as(kind: str, token: Token) -> Token:
    return Token.new_borrow_pos(kind, token.value, token)
