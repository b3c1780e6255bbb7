"""The mark on a tensor that a softmax or sigmoid layer gave, so that no loss squashes it again."""

from collections.abc import Callable
from typing import Any, NamedTuple

from opwright.runtime.context import current


class Mark(NamedTuple):
    logits: Any
    """In the tensor's shape, and exact where it has underflowed. None if they were left behind."""
    is_sigmoid: bool
    """Whether the logits are log-odds. Otherwise they are the logarithms of the probabilities."""
    stamp: Any
    """The tensor's count of writes, or its node in a trace, when it was marked."""


def _stamp(x: Any) -> Any:
    if getattr(x, "_array", None) is not None:
        return x._version.count
    return getattr(x if getattr(x, "_viewed", None) is None else x._viewed, "_node", None)


def marked(x: Any, logits: Any = None, is_sigmoid: bool = False) -> Any:
    """`x` itself. Another library's array cannot hold a mark."""
    if hasattr(type(x), "_mark"):
        x._mark = Mark(logits, is_sigmoid, _stamp(x))
    return x


def mark_of(x: Any) -> Mark | None:
    """None also once `x` has been written to."""
    mark: Mark | None = getattr(x, "_mark", None)
    if mark is None or mark.stamp != _stamp(x):
        return None
    # A program must not capture the logits of the one tensor that it happened to be traced with.
    is_outside = current.trace and getattr(x, "_trace", None) is not current.trace
    return mark._replace(logits=None) if is_outside else mark


def is_marked(x: Any) -> bool:
    return getattr(x, "_mark", None) is not None and mark_of(x) is not None


def carried(source: Any, result: Any, move: Callable[[Any], Any] | None = None) -> Any:
    """`result`, whose elements are those of `source`. `move` rearranges the logits likewise."""
    if result is not source and (mark := mark_of(source)) and result.dtype.kind in "fV":
        has_logits = move and mark.logits is not None
        marked(result, move(mark.logits) if move and has_logits else None, mark.is_sigmoid)
    return result
