"""Guesses whether a wide value has a mask. A wrong guess costs time, and changes no result."""

import math
from collections.abc import Sequence

from opwright.ir import ops
from opwright.ir.node import Node
from opwright.ir.sizes import magnitude

_PRODUCTS = (ops.MUL, ops.MUL0, ops.FMA, ops.FMA0)
_FILL = -1000


def is_masked(exits: Sequence[Node], wide: set[Node], free: set[Node], anchor: Node) -> bool:
    """Whether a mask lies before every exit. Otherwise looking for hidden tiles would be waste."""
    masked: set[Node] = set()
    shared = range(math.prod(sorted(map(magnitude, anchor.shape))[-2:]), magnitude(anchor.size))
    for node in sorted(wide, key=lambda x: x.serial):
        sources = [x for x in node.inputs if x in wide]
        factors = node.inputs[:2] if node.op in _PRODUCTS else ()
        selectors = node.inputs[:1] if node.op is ops.WHERE else factors
        offsets = node.inputs[len(factors) :] if node.op in (ops.ADD, ops.SUB, *_PRODUCTS) else ()
        if any(_is_mask(x, free, shared, x in selectors) for x in {*selectors, *offsets} - wide):
            masked.add(node)
        addends = [x for x in sources if x not in selectors]
        has_product = not masked.isdisjoint(factors) or not set(sources).intersection(factors)
        if sources and has_product and masked.issuperset(addends):
            masked.add(node)
    return all(not masked.isdisjoint(x.inputs) for x in exits)


def _is_mask(x: Node, free: set[Node], shared: range, selects: bool) -> bool:
    """It is no random draw, and comes from booleans, a fill value or a matrix that heads share."""
    sources = [x]
    for y in sources:
        sources += [z for z in y.inputs if y in free and z not in sources]
    return not any(y.op is ops.SHR for y in sources) and any(
        (y.dtype.kind == "b" if selects else _fills(y))
        or (y not in free and magnitude(y.size) in shared)
        for y in sources
    )


def _fills(x: Node) -> bool:
    constants = (y.attr for y in x.inputs if y.op is ops.CONST and y.is_float)
    return x.op in (ops.WHERE, *_PRODUCTS) and any(value <= _FILL for value in constants)
