"""Abstract interpretation of core ops: the values that an array holds whatever the inputs are.

top_k(x)      -inf somewhere in each row
top_k(x) * y  an infinity or NaN somewhere in each row
top_k(x) @ w  an infinity or NaN everywhere
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from operator import mul
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.ir import ops
from opwright.ir.convolution import Role
from opwright.ir.graph import ordered
from opwright.ir.node import Node, Shape
from opwright.targets.reference.evaluator import evaluate_node

_NOT_FINITE = np.array([-math.inf, math.inf, math.nan])
_ANY = np.array([*_NOT_FINITE, -1, 0, 1])
_JUDGED_BY_ANY = frozenset(
    {ops.ADD, ops.SUB, ops.MUL, ops.FMA, ops.DIV, ops.MAX, ops.MIN, ops.WHERE}
)
"""If these give nothing finite for any of `_ANY`, they give nothing finite for any number."""
_MOST_VALUES = 8


class Certainty(NamedTuple):
    """Each line along `axes` has an element that is one of `values`. With no axes, all are."""

    values: NDArray[Any]
    axes: frozenset[int] = frozenset()
    place: Hashable = None
    """Equal for two arrays that have those elements at the same positions."""
    is_summed: bool = False
    """Whether they come from a sum, and so are no mask that someone meant."""

    @property
    def is_bad(self) -> bool:
        return not np.isfinite(self.values).any()

    @property
    def is_all_bad(self) -> bool:
        return self.is_bad and not self.axes

    @property
    def is_mask(self) -> bool:
        """Whether it may be infinities that stand, on purpose, in some places only."""
        return bool(self.axes) and not self.is_summed and not np.isnan(self.values).all()


def certainties(roots: Sequence[Node], given: Mapping[Node, Certainty]) -> list[Certainty | None]:
    found: dict[Node, Certainty | None] = dict(given)
    for node in ordered(roots, stop=given):
        if node not in found:
            inputs = [found[x] for x in node.inputs]
            is_plain = node.op not in (ops.LOOP, ops.CUSTOM) and node.size and not node.is_complex
            found[node] = _derived(node, inputs) if is_plain else None
    return [found[x] for x in roots]


def _derived(node: Node, inputs: list[Certainty | None]) -> Certainty | None:
    if node.op is ops.CONST:
        return Certainty(np.array([node.attr], node.dtype))
    known = [(n, x) for n, x in enumerate(inputs) if x]
    if node.op.elementwise:
        options = [_elementwise(node, inputs, x) for _, x in known]
    elif node.op is ops.CONCAT and all(x and x.is_all_bad for x in inputs):
        return Certainty(_NOT_FINITE)
    else:
        options = [_moved(node, n, x) or _summed(node, n, x) for n, x in known]
    return min(filter(None, options), key=lambda x: (not x.is_bad, len(x.axes)), default=None)


def _elementwise(node: Node, inputs: list[Certainty | None], at: Certainty) -> Certainty | None:
    """What the result holds at the positions that `at` speaks of."""
    here = [x if x and (not x.axes or x.place == at.place) else None for x in inputs]
    unknown = [y for x, y in zip(here, node.inputs, strict=True) if not x]
    if node.op is ops.CHECK_INDEX or (
        unknown and not (node.is_float and node.op in _JUDGED_BY_ANY)
    ):
        return None
    with np.errstate(all="ignore"):
        pairs = zip(here, node.inputs, strict=True)
        operands = [(x.values if x else _ANY).astype(y.dtype) for x, y in pairs]
        results = evaluate_node(node, *map(np.ravel, np.meshgrid(*operands)))
        found = at._replace(values=np.unique(results.astype(float) if node.is_float else results))
    is_certain = found.is_bad if unknown else len(found.values) <= _MOST_VALUES
    return found if is_certain else None


def _moved(node: Node, position: int, x: Certainty) -> Certainty | None:
    before, axes = node.inputs[position].shape, x.axes
    match node.op:
        case ops.PERMUTE:
            axes = frozenset(n for n, source in enumerate(node.attr) if source in axes)
        case ops.RESHAPE:
            axes = _reshaped(axes, before, node.shape)
        case ops.SLICE if node.attr[0] not in axes:
            pass
        case ops.PAD | ops.CONCAT:
            axes |= {node.attr[0] if node.op is ops.PAD else node.attr}
        case ops.BROADCAST:
            pass
        case ops.RECORD if position == 0:
            return x
        case _:
            return None
    offset = [y.shape for y in node.inputs[:position]]
    return x._replace(axes=axes, place=hash((x.place, node.op, node.attr, node.shape, *offset)))


def _reshaped(axes: frozenset[int], before: Shape, after: Shape) -> frozenset[int]:
    """Each new axis, unless it only splits or joins old ones that are not among `axes`."""
    old, new = (list(accumulate(x, mul, initial=1)) for x in (before, after))
    # Element counts at which both orders can be cut, with no line of `axes` cut through.
    spans = [
        (
            max(n for n in new if old[axis] % n == 0),
            min(n for n in new if n % old[axis + 1] == 0),
        )
        for axis in axes
    ]
    return frozenset(
        n
        for n, (start, stop) in enumerate(pairwise(new))
        if start < stop and any(low <= start and stop <= high for low, high in spans)
    )


def _summed(node: Node, position: int, x: Certainty) -> Certainty | None:
    """A sum is not finite if one of its terms is not, and nor is a product."""
    if not x.is_bad:
        return None
    if node.op is ops.REDUCE and (node.attr[0] is ops.ADD or np.isnan(x.values).all()):
        axes = x.axes - set(node.attr[1])
    elif node.op is ops.MATMUL:
        axes = x.axes - {node.ndim - 1 - position}
    elif node.op is ops.CONVOLVE and position == 0 and _reads_every_channel(node) and x.axes <= {2}:
        axes = frozenset()
    else:
        return None
    return Certainty(_NOT_FINITE, axes, object(), is_summed=True)


def _reads_every_channel(node: Node) -> bool:
    """Whether each output of a convolution has a tap on the image, and not just on its padding."""
    if node.attr.gives != Role.OUTPUT:
        return False
    image, taps = (x.shape[3:] for x in node.inputs)
    return all(
        slide.dilation == 1
        and slide.before < count
        and (n - 1) * slide.stride < slide.before + length
        for slide, length, count, n in zip(
            node.attr.slides, image, taps, node.shape[3:], strict=True
        )
    )
