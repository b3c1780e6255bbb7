"""A bfloat16 convolution as one of half the depth, for a core that multiplies two terms at once.

before:  y = convolve(x, w)
after:   y = convolve(words(x[:, 0::2], x[:, 1::2]), words(w[:, 0::2], w[:, 1::2]))

The words are padded, copied and read through windows as float32 would be. Only the matmul knows.
"""

from opwright.compiler.graph.convolutions.form import FULL_COLUMNS
from opwright.ir import build, dtypes
from opwright.ir.convolution import Role, arrays_of
from opwright.ir.node import Node, bitcast
from opwright.ir.sizes import divides, estimate

_SUMMED_AXES = {Role.OUTPUT: (2, 2), Role.IMAGE: (1, 2), Role.FILTER: (0, 0)}
"""Of the two operands, by what they give: the channels, the outputs or the batch."""


def suits_pairs(node: Node) -> bool:
    """If its operands are in 16 bits. With fewer channels, sums would replace the matmul."""
    is_wide = min(map(estimate, arrays_of(node)[Role.FILTER].shape[1:3])) >= FULL_COLUMNS
    depth = node.inputs[0].shape[_SUMMED_AXES[node.attr.gives][0]]
    return node.inputs[0].dtype != node.dtype and is_wide and divides(2, depth)


def in_pairs(node: Node) -> list[Node]:
    return list(map(_words, node.inputs, _SUMMED_AXES[node.attr.gives]))


def _words(x: Node, axis: int) -> Node:
    """A bfloat16 is the upper half of its float32, whose lower half is 0."""
    halves = (build.slice_axis(x, axis, start, x.shape[axis] // 2, 2) for start in (0, 1))
    even, odd = (bitcast(half, dtypes.int32) for half in halves)
    return bitcast(odd | (even >> 16 & 0xFFFF), dtypes.float32)
