"""Winograd's F(2x2, 3x3): 16 products give four outputs of a 3x3 convolution, in place of 36.

    before:  y0 = d0 g0 + d1 g1 + d2 g2;   y1 = d1 g0 + d2 g1 + d3 g2
    after:   m = (d0 - d2, d1 + d2, d2 - d1, d1 - d3) * (g0, (g0 + g2 ± g1) / 2, g2)
             y0 = m0 + m1 + m2;   y1 = m1 - m2 - m3

That is done along both axes, and the sum over the channels makes each `m` a matmul. Larger tiles
would save more, but round several times worse, and let a pixel reach outputs outside its window.

The differences turn an infinity into NaN. And a weight of zero no longer hides its pixel exactly,
which a masked or pruned filter counts on. In both cases the direct convolution gives the result.
"""

import math
from collections.abc import Callable, Sequence

from opwright.compiler.graph.convolutions.form import framed
from opwright.compiler.graph.operands import copied
from opwright.ir import build, dtypes, loops, ops
from opwright.ir.convolution import Role, arrays_of, convolve
from opwright.ir.graph import Graph
from opwright.ir.loops import TileLoop
from opwright.ir.node import Node, Shape, cast, const, placeholder
from opwright.ir.sizes import estimate
from opwright.ir.strides import largest_divisor

Grid = list[list[Node]]

_FEWEST_CHANNELS = 32
_FILTER_COST = 2000
"""Of transforming one filter, in multiplications. Its time goes to moving memory."""
_LEAST_SAVING = 1 << 25
"""In multiplications. Less would not repay the time that the transforms take to compile."""
_LONGEST_SUM = 96
"""The transforms magnify a sum's rounding. With 256 terms, it was 2.5 times that of PyTorch."""
_FEWEST_TILES = 128
"""In a block. Each block packs the filters again, so it also has two for each channel."""


def suits_winograd(node: Node) -> bool:
    image, filters, output = (arrays_of(node)[role] for role in Role)
    if filters.shape[3:] != (3, 3) or filters.shape[0] != 1 or not node.is_float:
        return False
    for slide, given, made in zip(node.attr.slides, image.shape[3:], output.shape[3:], strict=True):
        after = made + 2 - given - slide.before
        if slide[:2] != (1, 1) or not (0 <= slide.before <= 2 and 0 <= after <= 2):
            return False
    tiled = image if node.attr.gives == Role.IMAGE else output
    batch, _, _, *space = map(estimate, tiled.shape)
    saving = batch * (9 * math.prod(space) - 16 * math.prod(_tiles_over(space))) - _FILTER_COST
    channels = [*map(estimate, filters.shape[1:3])]
    return bool(min(channels) >= _FEWEST_CHANNELS and saving * math.prod(channels) >= _LEAST_SAVING)


def by_winograd(node: Node) -> Node:
    """An image or an output lies with its channels last."""
    (slides, gives), arrays = node.attr, arrays_of(node)
    befores = {Role.IMAGE: [x.before for x in slides], Role.OUTPUT: [2 - x.before for x in slides]}
    # Each array is padded for the tiles of the other. Both gradients then share one copy.
    spaces = {Role.IMAGE: arrays[Role.OUTPUT].shape[3:], Role.OUTPUT: arrays[Role.IMAGE].shape[3:]}
    padded = {x: _padded(arrays[x], befores[x], spaces[x]) for x in befores if x != gives}
    given = {x: _interior(y, befores[x], arrays[x].shape) for x, y in padded.items()}
    if gives == Role.FILTER:
        found = _filter_gradient(padded[Role.IMAGE], padded[Role.OUTPUT], befores[Role.OUTPUT])
        is_sound = _is_finite(found)
    else:
        given[Role.FILTER], taps = arrays[Role.FILTER], _taps_of(arrays[Role.FILTER])
        (source,), is_dense = padded.values(), _is_dense(taps)
        found, sums = _convolved(source, taps, gives, is_dense)
        is_sound = is_dense & _is_finite(sums)

    def direct(a: Node, b: Node) -> Node:
        y = convolve(dict(zip(node.attr.takes, (a, b), strict=True)), slides, node.shape[3:])
        return y if gives == Role.FILTER else _framed_like(_channels_last(y), found)

    operands = [given[role] for role in node.attr.takes]
    found = loops.replaced_if(is_sound.equals(False), found, direct, operands)
    return found if gives == Role.FILTER else _interior(found, (0, 0), node.shape)


# The transforms along one axis. The gradient of the filter takes the transposes of the last two.


def _of_image(d0: Node, d1: Node, d2: Node, d3: Node) -> list[Node]:
    return [d0 - d2, d1 + d2, d2 - d1, d1 - d3]


def _of_filter(g0: Node, g1: Node, g2: Node) -> list[Node]:
    return [g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2]


def _to_output(m0: Node, m1: Node, m2: Node, m3: Node) -> list[Node]:
    return [m0 + m1 + m2, m1 - m2 - m3]


def _to_filter(m0: Node, m1: Node, m2: Node, m3: Node) -> list[Node]:
    return [m0 + (m1 + m2) * 0.5, (m1 - m2) * 0.5, (m1 + m2) * 0.5 + m3]


def _of_output(y0: Node, y1: Node) -> list[Node]:
    return [y0, y0 + y1, y0 - y1, -y1]


def _on_both_axes(transform: Callable[..., list[Node]], grid: Grid) -> Grid:
    for _ in range(2):
        grid = [list(column) for column in zip(*(transform(*row) for row in grid), strict=True)]
    return grid


# The products


def _convolved(padded: Node, taps: Node, gives: Role, runs: Node) -> tuple[Node, Node]:
    """With some sums of the result. A transposed convolution is a plain one with flipped taps."""
    grid = _grid(taps, 3, 1)
    if gives == Role.IMAGE:
        grid = [row[::-1] for row in grid[::-1]]
    filters = _stacked(_on_both_axes(_of_filter, grid))
    if gives == Role.IMAGE:
        filters = copied(build.transpose_matrices(filters))

    def block(x: Node, filters: Node) -> list[Node]:
        tiles = _on_both_axes(_of_image, _grid(x, 4, 2))
        (images, down, across, _), outputs = tiles[0][0].shape, filters.shape[-1]
        products = build.matmul(_stacked(tiles), filters, _LONGEST_SUM)
        parts = _on_both_axes(
            _to_output, _unstacked(products, (images, down, 1, across, 1, outputs))
        )
        total = parts[0][0] + parts[0][1] + parts[1][0] + parts[1][1]
        y = build.concat([build.concat(row, 4) for row in parts], 2)
        return [y, build.reduce(total, ops.ADD, [0, 1, 3])]

    blocks = _in_blocks(padded, _cuts(padded, filters.shape[1:], _FEWEST_TILES), 2)
    y, sums = _each_block(block, [blocks], [filters], runs)
    batch, height, width, _ = padded.shape
    return build.reshape(y, (batch, height - 2, width - 2, filters.shape[-1])), sums


def _filter_gradient(padded: Node, output: Node, befores: Sequence[int]) -> Node:
    def block(x: Node, y: Node) -> list[Node]:
        left = copied(_stacked(_on_both_axes(_of_output, _grid(y, 2, 2))))
        right = _stacked(_on_both_axes(_of_image, _grid(x, 4, 2)))
        return [build.matmul(build.transpose_matrices(left), right, _LONGEST_SUM)]

    for axis, before in enumerate(befores, 1):
        output = framed(output, axis, before, padded.shape[axis] - 2)
    outputs, channels = output.shape[-1], padded.shape[-1]
    cuts = _cuts(padded, (outputs, channels), 2 * _FEWEST_TILES)  # Each also stores a whole term.
    blocks = [_in_blocks(padded, cuts, 2), _in_blocks(output, cuts, 0)]
    (terms,) = _each_block(block, blocks, [], const(True, dtypes.boolean))
    total = build.reshape(build.reduce(terms, ops.ADD, [0, 1]), terms.shape[2:])
    grid = _on_both_axes(_to_filter, _unstacked(total, (1, outputs * channels)))
    taps = copied(build.concat([x for row in grid for x in row], 0))
    return build.reshape(copied(build.transpose_matrices(taps)), (1, outputs, channels, 3, 3))


def _is_finite(x: Node) -> Node:
    return build.reshape(build.reduce(abs(x) < math.inf, ops.MIN, range(x.ndim)), ())


def _is_dense(taps: Node) -> Node:
    """A few zeros come by chance. One masked tap of one filter has more."""
    zeros = build.reduce(cast(taps.equals(0), dtypes.int32), ops.ADD, range(taps.ndim))
    return build.reshape(zeros, ()) < _FEWEST_CHANNELS


# Layouts. Arrays are (images, height, width, channels), so that vectors run along the channels.


def _tiles_over(space: Sequence[int]) -> list[int]:
    return [(n + 1) // 2 for n in space]


def _channels_last(x: Node) -> Node:
    return build.permute(build.reshape(x, (x.shape[0], *x.shape[2:])), [0, 2, 3, 1])


def _padded(x: Node, befores: Sequence[int], space: Shape) -> Node:
    """By `concat`, since a kernel that transposes cannot also mask."""
    x = _channels_last(x)
    for axis, (before, tiles) in enumerate(zip(befores, _tiles_over(space), strict=True), 1):
        after = 2 * tiles + 2 - before - x.shape[axis]
        x = build.concat(
            [build.zeros_along(x, axis, before), x, build.zeros_along(x, axis, after)], axis
        )
    return x


def _framed_like(x: Node, model: Node) -> Node:
    return framed(framed(x, 1, 0, model.shape[1]), 2, 0, model.shape[2])


def _interior(padded: Node, befores: Sequence[int], shape: Shape) -> Node:
    """On a convolution's axes again."""
    for axis, before in enumerate(befores, 1):
        padded = build.slice_axis(padded, axis, before, shape[2 + axis])
    return build.reshape(build.permute(padded, [0, 3, 1, 2]), shape)


def _taps_of(filters: Node) -> Node:
    """As (channels, 3, 3, outputs)."""
    return copied(build.permute(build.reshape(filters, filters.shape[1:]), [1, 2, 3, 0]))


def _grid(x: Node, side: int, step: int) -> Grid:
    """For each place in a tile, its value in every tile."""
    down, across = ((n - side) // step + 1 for n in x.shape[1:3])
    rows = (build.slice_axis(x, 1, n, down, step) for n in range(side))
    return [[build.slice_axis(row, 2, n, across, step) for n in range(side)] for row in rows]


def _stacked(grid: Grid) -> Node:
    parts = [x for row in grid for x in row]
    shape = (1, math.prod(parts[0].shape[:-1]), parts[0].shape[-1])
    return build.concat([build.reshape(x, shape) for x in parts], 0)


def _unstacked(x: Node, shape: Shape) -> Grid:
    parts = [build.reshape(build.slice_axis(x, 0, n, 1), shape) for n in range(16)]
    return [parts[n : n + 4] for n in range(0, 16, 4)]


# Blocks, whose transforms stay in a core's own cache


def _cuts(padded: Node, channels: Shape, fewest: int) -> tuple[int, int]:
    """The images in a block, and the rows of tiles that it has of each."""
    batch, height, width, _ = padded.shape
    down, across = height // 2 - 1, estimate(width) // 2 - 1
    most = 3 * max(fewest, 2 * max(map(estimate, channels))) // 2
    rows = largest_divisor(down, most // across)
    if rows < down and 6 * rows * across >= most:
        return 1, rows
    return largest_divisor(batch, most // (estimate(down) * across)), down


def _in_blocks(x: Node, cuts: tuple[int, int], overlap: int) -> Node:
    """As (blocks of images, bands, images, rows, width, channels)."""
    (images, tiles), (batch, height, *rest) = cuts, x.shape
    x = build.reshape(x, (batch // images, images, height, 1, *rest))
    bands = build.Window(2, 3, 2 * tiles, 1)
    x = build.window(x, bands, (height - overlap) // (2 * tiles), 2 * tiles + overlap)
    return build.permute(x, [0, 2, 1, 3, 4, 5])


def _each_block(
    body: Callable[..., list[Node]], blocks: list[Node], fixed: list[Node], runs: Node
) -> Sequence[Node]:
    """The results are undefined unless it `runs`."""
    operands = [*blocks, *(build.reshape(x, (1, 1, *x.shape)) for x in (*fixed, runs))]
    inputs = [placeholder(x.shape[2:], x.dtype) for x in operands]
    graph, spans = Graph((*inputs,), (*body(*inputs[:-1]),)), [x.shape[:2] for x in operands]
    return (
        TileLoop(graph, 0, len(inputs), spans[0], spans=(*spans,), skips=True)
        .over(operands)
        .results
    )
