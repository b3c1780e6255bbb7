"""Refusals that a program can act on."""

import reprlib
from difflib import get_close_matches
from typing import Any, Literal

from opwright.errors import Error, ShapeError, abridged

Code = Literal[
    "format",
    "limit",
    "duplicate",
    "dangling",
    "cycle",
    "unknown_op",
    "arity",
    "option",
    "shape",
    "dtype",
    "unresolved",
    "nonfinite",
    "wiring",
    "backend",
]

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


class BlueprintError(Error, ValueError):
    """`code` names the kind of fault, and `node` the id at fault, if there is one."""

    def __init__(self, code: Code, node: str | None, message: str) -> None:
        super().__init__(abridged(message))
        self.code, self.node = code, node

    def __reduce__(self) -> tuple[Any, ...]:
        """A search may catch it in another process."""
        return type(self), (self.code, self.node, self.message)

    def to_dict(self) -> dict[str, str | None]:
        """The code, the node and the message, as data that JSON can hold."""
        return {"code": self.code, "node": self.node, "message": self.message}


class _ShapeConflictError(BlueprintError, ShapeError):
    pass


class _DTypeConflictError(BlueprintError, TypeError):
    pass


def refusal(code: Code, node: str | None, message: str) -> BlueprintError:
    """Also of the class that the op itself would have raised."""
    kinds = {"shape": _ShapeConflictError, "dtype": _DTypeConflictError}
    return kinds.get(code, BlueprintError)(code, node, message)


def shown(value: Any) -> str:
    return _short.repr(value)


def suggestion(name: str, known: list[str]) -> str:
    spellings = (name[:100], name[:100].lower())
    close = [x for spelling in spellings for x in get_close_matches(spelling, known[:1000], 1)]
    return f" Did you mean {close[0]!r}?" if close else ""
