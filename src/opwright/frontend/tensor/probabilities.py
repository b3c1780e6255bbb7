"""The mark on a tensor that a softmax or sigmoid layer gave, so that no loss squashes it again."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from opwright.runtime.context import current


class Mark(NamedTuple):
    logits: Any
    """In the tensor's shape, and exact where it has underflowed. None if they were left behind."""
    is_sigmoid: bool
    """Whether the logits are log-odds. Otherwise they are the logarithms of the probabilities."""
    is_altered: bool
    """By a write or by arithmetic. It may hold probabilities or logits now."""
    stamp: Any
    """The tensor's count of writes, or its node in a trace, when it was marked."""


class Kind(NamedTuple):
    """What a trace or a file keeps of a mark."""

    is_sigmoid: bool
    is_altered: bool


def _stamp(x: Any) -> Any:
    if getattr(x, "_array", None) is not None:
        return x._version.count
    return getattr(x if getattr(x, "_viewed", None) is None else x._viewed, "_node", None)


def marked(x: Any, logits: Any = None, is_sigmoid: bool = False, is_altered: bool = False) -> Any:
    """`x` itself. Another library's array cannot hold a mark."""
    if hasattr(type(x), "_mark"):
        x._mark = Mark(logits, is_sigmoid, is_altered, _stamp(x))
    return x


def unmarked(x: Any) -> Any:
    if getattr(x, "_mark", None):
        x._mark = None
    return x


def mark_of(x: Any) -> Mark | None:
    mark: Mark | None = getattr(x, "_mark", None)
    if mark is None:
        return None
    if mark.stamp != _stamp(x):
        return mark._replace(logits=None, is_altered=True)
    # A program must not capture the logits of the one tensor that it happened to be traced with.
    is_outside = current.trace and getattr(x, "_trace", None) is not current.trace
    return mark._replace(logits=None) if is_outside else mark


def kind_of(x: Any) -> Kind | None:
    """None for a plain array."""
    mark = getattr(x, "_mark", None) and mark_of(x)
    return Kind(mark.is_sigmoid, mark.is_altered) if mark else None


def marked_as(kind: Kind | None, x: Any) -> Any:
    return marked(x, None, *kind) if kind else x


def has_marks(args: Iterable[Any]) -> bool:
    """Whether an argument is marked, or is a list with a marked tensor."""
    for x in args:
        if has_marks(x) if type(x) in (list, tuple) else getattr(x, "_mark", None):
            return True
    return False


def note_write(value: Any, target: Any) -> None:
    """What has probabilities written into it may hold them now, and so may its base."""
    if (mark := mark_of(value)) and target.dtype.kind in "fV":
        for x in (target, target._base):
            marked(x, None, mark.is_sigmoid, True)


def carried(source: Any, result: Any, move: Callable[[Any], Any] | None = None) -> Any:
    """`result`, whose elements are those of `source`. `move` rearranges the logits likewise."""
    if result is not source and (mark := mark_of(source)) and result.dtype.kind in "fV":
        logits = move(mark.logits) if move and mark.logits is not None else None
        marked(result, logits, mark.is_sigmoid, mark.is_altered)
    return result
