"""Convolutions as matmuls whose left operand is the windows."""

import math

from opwright.compiler.graph.convolutions.form import (
    BATCH,
    CHANNEL,
    GROUP,
    OUTPUT,
    Form,
    arranged,
    restored,
)
from opwright.compiler.graph.operands import prologue
from opwright.ir import build, ops
from opwright.ir.node import Node
from opwright.ir.strides import largest_divisor

_MOST_PIXELS = 1 << 14
"""In one sum, which would otherwise lose digits, and leave most processors idle."""


def mixed_channels(form: Form, x: Node, filters: Node) -> Node:
    matrices = build.reshape(filters, filters.shape[:3])
    pixels = build.reshape(x, (*x.shape[:3], math.prod(x.shape[3:])))
    y = form.matmul(build.broadcast(matrices, (x.shape[0], *matrices.shape)), pixels)
    return build.reshape(y, (*y.shape[:3], *x.shape[3:]))


def _right(form: Form, matrices: Node) -> Node:
    return matrices if form.pads_first else prologue(matrices)


def multiplied(form: Form, windows: Node, filters: Node, *, skips_padding: bool = False) -> Node:
    filters = build.reshape(filters, (1, *filters.shape, *form.units))
    pixels = [BATCH, *form.positions]
    left = prologue(arranged(windows, [GROUP], pixels, form.depth), skips_padding=skips_padding)
    right = build.transpose_matrices(arranged(filters, [GROUP], [OUTPUT], form.depth))
    shape = (windows.shape[0], *filters.shape[1:3], *windows.shape[-len(form.units) :])
    found = form.matmul(left, _right(form, right))
    return restored(found, shape, [1], [0, *range(3, len(shape))], [2])


def filter_by_products(form: Form, windows: Node, y: Node) -> Node:
    """Images share a product until that is as deep as it is tall. The products are added."""
    batch, rows = y.shape[0], math.prod(windows.shape[axis] for axis in form.depth)
    pixels = math.prod(y.shape[CHANNEL:])
    each = next((n for n in range(1, batch) if batch % n == 0 and n * pixels >= rows), batch)

    axis = form.positions[0]
    height, wanted = y.shape[axis], pixels // max(rows, _MOST_PIXELS)
    bands = largest_divisor(height, wanted)

    def matrices(x: Node, *runs: list[int]) -> Node:
        """On the axes (block, band, group, *runs)."""
        rest = (*x.shape[1:axis], bands, height // bands, *x.shape[axis + 1 :])
        moved = ([n + 1 + (n >= axis) for n in run] for run in ([GROUP], *runs))
        return arranged(build.reshape(x, (batch // each, each, *rest)), [0], [axis + 1], *moved)

    inner = [BATCH, *form.positions]
    left, right = matrices(windows, form.depth, inner), matrices(y, inner, [OUTPUT])
    total = build.reduce(form.matmul(prologue(left), _right(form, right)), ops.ADD, [0, 1])
    shape = (1, *y.shape[1:3], *windows.shape[CHANNEL : -len(form.units)], *form.units)
    return restored(total, shape, [GROUP], form.depth, [OUTPUT])
