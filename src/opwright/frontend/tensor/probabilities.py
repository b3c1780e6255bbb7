"""The mark on a tensor that a softmax or sigmoid layer gave, so that no loss squashes it again."""

from collections.abc import Callable, Iterable
from functools import reduce
from itertools import takewhile
from typing import Any, NamedTuple

from opwright.ir import ops
from opwright.ir.node import Node, Shape
from opwright.ir.sizes import same
from opwright.ir.strides import reshape_groups
from opwright.runtime.context import current

Axes = tuple[int, ...]
"""Counted from the end, so that broadcasting keeps them."""


class Mark(NamedTuple):
    logits: Any
    """In the tensor's shape, and exact where it has underflowed. None if they were left behind."""
    is_sigmoid: bool
    """Whether the logits are log-odds. Otherwise they are the logarithms of the probabilities."""
    is_altered: bool
    """By a write or by arithmetic. It may hold probabilities or logits now."""
    classes: Axes
    """Where one layer's outputs lie. A weighted sum along any other axis is a mixture."""
    stamp: Any
    """The tensor's count of writes, or its node in a trace, when it was marked."""


class Kind(NamedTuple):
    """What a trace or a file keeps of a mark."""

    is_sigmoid: bool
    is_altered: bool
    classes: Axes = (-1,)


def _stamp(x: Any) -> Any:
    if getattr(x, "_array", None) is not None:
        return x._version.count
    return getattr(x if getattr(x, "_viewed", None) is None else x._viewed, "_node", None)


def marked(
    x: Any,
    logits: Any = None,
    is_sigmoid: bool = False,
    is_altered: bool = False,
    classes: Iterable[int] = (-1,),
) -> Any:
    """`x` itself. Another library's array cannot hold a mark."""
    if hasattr(type(x), "_mark"):
        x._mark = Mark(logits, is_sigmoid, is_altered, tuple(sorted(set(classes))), _stamp(x))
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
    return Kind(mark.is_sigmoid, mark.is_altered, mark.classes) if mark else None


def marked_as(kind: Kind | None, x: Any) -> Any:
    return marked(x, None, *kind) if kind else x


def has_marks(args: Iterable[Any]) -> bool:
    """Whether an argument is marked, or is a list with a marked tensor."""
    for x in args:
        if lists_marks(x) if type(x) in (list, tuple) else getattr(x, "_mark", None):
            return True
    return False


def lists_marks(x: Any) -> bool:
    """Whether it is a list with a marked tensor. A long list of numbers is passed over quickly."""
    return type(x) in (list, tuple) and not {int, float}.issuperset(map(type, x)) and has_marks(x)


def note_write(value: Any, target: Any) -> None:
    """What has probabilities written into it may hold them now, and so may its base."""
    if (mark := mark_of(value)) and target.dtype.kind in "fV":
        for x in (target, target if target._base is None else target._base):
            marked(x, None, mark.is_sigmoid, True, classes_in(x.shape, value))


def carried(
    source: Any,
    result: Any,
    move: Callable[[Any], Any] | None = None,
    classes: Axes | None = None,
) -> Any:
    """`result`, whose elements are those of `source`. `move` rearranges the logits likewise."""
    if result is not source and (mark := mark_of(source)) and result.dtype.kind in "fV":
        logits = move(mark.logits) if move and mark.logits is not None else None
        classes = classes_in(result.shape, source) if classes is None else classes
        marked(result, logits, mark.is_sigmoid, mark.is_altered, classes)
    return result


def classes_in(shape: Shape, source: Any) -> Axes:
    """The class axes of `source`, going by lengths alone. One that may be either of two is lost."""
    found = []
    for axis in source._mark.classes:
        places = {axis, source.ndim + axis - len(shape)}
        fitting = [n for n in places if -len(shape) <= n < 0 and same(shape[n], source.shape[axis])]
        found += [] if len(fitting) > 1 else fitting or [axis]
    return tuple(axis for axis in found if axis >= -len(shape))


def classes_after(views: Iterable[Node], source: Any) -> Axes:
    return reduce(_through, views, source._mark.classes)


def _through(classes: Axes, view: Node) -> Axes:
    old = view.inputs[0].shape
    if view.op is ops.PERMUTE:
        return tuple(view.attr.index(len(old) + axis) - view.ndim for axis in classes)
    if view.op is not ops.RESHAPE or not view.size:
        return classes
    groups = reshape_groups(old, view.shape)
    # Classes that were merged with other axes are the innermost, when those are split off again.
    found = [
        news[-1] - view.ndim for olds, news in groups if any(n - len(old) in classes for n in olds)
    ]
    # An axis of length 1 is in no group. It stays last unless another such axis joins it.
    if -1 in classes and _last_units(old) >= _last_units(view.shape) > 0:
        found.append(-1)
    return tuple(found)


def _last_units(shape: Shape) -> int:
    return len(list(takewhile(lambda length: same(length, 1), reversed(shape))))
