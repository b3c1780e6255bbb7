"""A convolution as transforms around one matmul for each place in a tile.

The last two axes are transformed, and the matmuls sum over the channels. The taps along a third
axis join the channels, and so do the pixels within a stride.

The differences turn an infinity into NaN. And a weight of zero no longer hides its pixel exactly,
which a masked or pruned filter counts on. In both cases the direct convolution gives the result.
"""

import math

from opwright.compiler.graph.convolutions.form import framed
from opwright.compiler.graph.convolutions.winograd import tiles
from opwright.compiler.graph.convolutions.winograd.transforms import FOR_TAPS, on_both_axes
from opwright.compiler.graph.operands import copied, prologue
from opwright.ir import build, dtypes, loops, ops
from opwright.ir.convolution import Role, arrays_of, convolve, multiplications
from opwright.ir.node import Node, cast, const
from opwright.ir.sizes import estimate

_FEWEST_CHANNELS = 16
_MOVE_COST = 20
"""Of transforming one number of a tile, in multiplications."""
_FILTER_COST = 125
"""The same for a filter, whose time goes to moving memory."""
_LEAST_SAVING = 1 << 25
"""In multiplications. Less would not repay the time that the transforms take to compile."""
_SHORT_SUMS = build.Precision(longest_sum=96)
"""The transforms magnify a sum's rounding. With 256 terms, it was 2.5 times that of PyTorch."""
_FEWEST_TILES = 128
"""In a block. Each block packs the filters again, so it also has two for each channel."""
_FEWEST_RUNS = 8
"""Of blocks that add to one sum of the filter's gradient. Threads share the runs."""


def suits_winograd(node: Node) -> bool:
    image, filters, output = (arrays_of(node)[role] for role in Role)
    slides, taps = node.attr.slides, filters.shape[3:]
    if len(taps) not in (2, 3) or filters.shape[0] != 1 or not node.is_float:
        return False
    stride = slides[-1].stride
    is_square = (
        taps[-2] == taps[-1] and [x.stride for x in slides] == [1, stride, stride][-len(taps) :]
    )
    if not is_square or taps[-1] not in [stride * n for n in FOR_TAPS]:
        return False
    for slide, count, given, made in zip(
        slides, taps, image.shape[3:], output.shape[3:], strict=True
    ):
        after = (made - 1) * slide.stride + count - given - slide.before
        if slide.dilation > 1 or not all(
            0 <= n <= count - slide.stride for n in (slide.before, after)
        ):
            return False
    return min(map(estimate, filters.shape[1:3])) >= _FEWEST_CHANNELS and _Winograd(node).pays()


def by_winograd(node: Node) -> Node:
    """An image or an output lies with its channels last."""
    return _Winograd(node).result()


class _Winograd:
    def __init__(self, node: Node) -> None:
        self.node, self.gives, self.arrays = node, node.attr.gives, arrays_of(node)
        image, filters, output = (self.arrays[role].shape for role in Role)
        self.stride = stride = node.attr.slides[-1].stride
        self.depth, self.taps = (1, *filters[3:])[-3], filters[-1] // stride
        self.transforms = FOR_TAPS[self.taps]
        self.outputs, self.channels = filters[1], stride * stride * filters[2]

        front, *sides = [0, *(x.before for x in node.attr.slides)][-3:]
        self.skipped = [0, *(n % stride for n in sides)]
        """Of the pixels that the image's tiles have."""
        self.befores = {
            Role.IMAGE: [front, *sides],
            Role.OUTPUT: [self.depth - 1 - front, *(self.taps - 1 - n // stride for n in sides)],
        }
        pixels = [n + x for n, x in zip(image[-2:], self.skipped[1:], strict=True)]
        self.tiles = {
            Role.IMAGE: [(output[0], *output[3:])[-3], *((n + 1) // 2 for n in output[-2:])],
            Role.OUTPUT: [(image[0], *image[3:])[-3], *(-(-n // (2 * stride)) for n in pixels)],
        }
        """How many are read from each array, along its planes, height and width."""

    def pays(self) -> bool:
        source = Role.OUTPUT if self.gives == Role.IMAGE else Role.IMAGE
        volumes = self.arrays[source].shape[0] if self.node.ndim == 6 else 1
        count, places = estimate(volumes * math.prod(self.tiles[source])), (self.taps + 1) ** 2
        weights = places * self.depth * estimate(self.channels * self.outputs)
        saving = estimate(multiplications(self.node)) - count * weights
        moves = count * places * estimate(self.channels + self.outputs)
        return bool(saving >= max(_MOVE_COST * moves, _FILTER_COST * weights + _LEAST_SAVING))

    def result(self) -> Node:
        node, gives = self.node, self.gives
        padded = {role: self._padded(role) for role in self.befores if role != gives}
        given = {
            role: tiles.interior(x, self.befores[role], self.arrays[role].shape)
            for role, x in padded.items()
        }
        if gives == Role.FILTER:
            found = self._filter_gradient(padded[Role.IMAGE], padded[Role.OUTPUT])
            is_sound = _is_finite(found)
        else:
            given[Role.FILTER], taps = self.arrays[Role.FILTER], self._taps()
            ((source, x),), is_dense = padded.items(), _is_dense(taps)
            found, sums = self._convolved(source, x, self._filters(taps), is_dense)
            is_sound = is_dense & _is_finite(sums)
        skipped = self.skipped if gives == Role.IMAGE else [0, 0, 0]

        def direct(old: Node, *two: Node) -> list[Node]:
            y = convolve(
                dict(zip(node.attr.takes, two, strict=True)), node.attr.slides, node.shape[3:]
            )
            if gives != Role.FILTER:
                y = tiles.as_volumes(y)
                for axis, before in enumerate(skipped, 1):
                    y = framed(y, axis, -before, old.shape[axis])
            return [y]

        operands = [found, *(given[role] for role in node.attr.takes)]
        (found,) = loops.fallback(is_sound.equals(False), direct, operands, carried=1)
        return found if gives == Role.FILTER else tiles.interior(found, skipped, node.shape)

    def _stride_of(self, role: Role) -> int:
        return self.stride if role == Role.IMAGE else 1

    def _padded(self, role: Role) -> Node:
        """For the tiles of the other array. Both gradients then share one copy."""
        planes, *space = self.tiles[role]
        lengths = [self._stride_of(role) * (2 * n + self.taps - 1) for n in space]
        x = tiles.as_volumes(self.arrays[role])
        return tiles.padded(x, self.befores[role], [planes + self.depth - 1, *lengths])

    def _block(self, role: Role, fewest: int) -> tuple[int, int]:
        most = 3 * max(fewest, 2 * min(map(estimate, (self.channels, self.outputs)))) // 2
        return tiles.block_for(self.tiles[role], most, is_deep=self.depth > 1)

    def _in_blocks(self, role: Role, x: Node, planes: int, rows: int) -> Node:
        stride = self._stride_of(role)
        overlaps = self.depth - 1, stride * (self.taps - 1)
        return tiles.in_blocks(x, (planes, 2 * stride * rows), overlaps)

    def _transformed(self, role: Role, block: Node) -> Node:
        grid = tiles.grid(tiles.folded(block, self._stride_of(role)), self.taps + 1, 2)
        return tiles.stacked(on_both_axes(self.transforms.of_image, grid), self.depth)

    def _taps(self) -> Node:
        """As (depth * channels, taps, taps, outputs)."""
        filters, along = self.arrays[Role.FILTER], (self.taps, self.stride)
        x = build.reshape(filters, (self.outputs, filters.size // self.outputs))
        x = copied(build.transpose_matrices(x))
        x = build.reshape(x, (filters.shape[2], self.depth, *along, *along, self.outputs))
        x = build.permute(x, [1, 3, 5, 0, 2, 4, 6])
        return build.reshape(x, (self.depth * self.channels, self.taps, self.taps, self.outputs))

    def _filters(self, taps: Node) -> Node:
        """The right operands. A transposed convolution is a plain one with flipped taps."""
        grid = tiles.grid(taps, self.taps, 1)
        if self.gives == Role.OUTPUT:
            return tiles.stacked(on_both_axes(self.transforms.of_filter, grid))
        grid = [row[::-1] for row in grid[::-1]]
        x = tiles.stacked(on_both_axes(self.transforms.of_filter, grid))
        x = build.flip(build.reshape(x, (x.shape[0], self.depth, self.channels, self.outputs)), 1)
        x = copied(build.transpose_matrices(x))
        return build.reshape(x, (x.shape[0], self.depth * self.outputs, self.channels))

    def _convolved(self, source: Role, x: Node, filters: Node, runs: Node) -> tuple[Node, Node]:
        """With some sums of the result. Both are undefined unless it `runs`."""
        planes, rows = self._block(source, _FEWEST_TILES)
        shape = (planes, rows, self.tiles[source][2], filters.shape[-1])

        def block(x: Node, filters: Node) -> list[Node]:
            x = self._transformed(source, x)
            products = build.matmul(prologue(x) if self.depth > 1 else x, filters, _SHORT_SUMS)
            grid, stride = tiles.unstacked(products, shape), self._stride_of(self.gives)
            grid = [[tiles.spread(x, stride) for x in row] for row in grid]
            parts = on_both_axes(self.transforms.to_output, grid)
            total = parts[0][0] + parts[0][1] + parts[1][0] + parts[1][1]
            sums = build.reshape(build.reduce(total, ops.ADD, range(6)), total.shape[-1:])
            return [tiles.joined(parts), sums]

        shared = build.reshape(filters, (1, 1, 1, *filters.shape))
        blocks, orders = self._in_blocks(source, x, planes, rows), (tiles.BLOCK_ORDER, (0, 1, 2, 3))
        y, sums = loops.each_block(runs, block, [blocks, shared], 3, stackings=orders)
        return tiles.from_blocks(y), sums

    def _filter_gradient(self, image: Node, output: Node) -> Node:
        is_deep = self.depth > 1

        def block(total: Node, x: Node, y: Node) -> list[Node]:
            grid = on_both_axes(self.transforms.of_output, tiles.grid(y, 2, 2))
            x, y = self._transformed(Role.IMAGE, x), tiles.stacked(grid)
            # The image's tiles are read in place. Those of several planes can be only on the left.
            if is_deep:
                pair = prologue(build.transpose_matrices(x)), y
            else:
                pair = build.transpose_matrices(copied(y)), prologue(x)
            return [total + build.matmul(*pair, _SHORT_SUMS)]

        depth, down, across = self.tiles[Role.IMAGE]
        stretches = zip(self.befores[Role.OUTPUT], (depth, 2 * down, 2 * across), strict=True)
        for axis, stretch in enumerate(stretches, 1):
            output = framed(output, axis, *stretch)
        planes, rows = self._block(Role.IMAGE, 2 * _FEWEST_TILES)  # Each also adds a whole term.
        blocks = [
            self._in_blocks(Role.IMAGE, image, planes, rows),
            tiles.in_blocks(output, (planes, 2 * rows), (0, 0)),
        ]
        blocks = [tiles.in_runs(x, _FEWEST_RUNS) for x in blocks]
        sides = (self.outputs, self.depth * self.channels)
        term = ((self.taps + 1) ** 2, *(sides[::-1] if is_deep else sides))
        zeros = const(0, image.dtype, (*blocks[0].shape[:3], 1, *term))
        (sums,) = loops.each_block(const(True, dtypes.boolean), block, [zeros, *blocks], 4, 1)
        total = build.reshape(build.reduce(sums, ops.ADD, range(4)), term)
        total = copied(build.transpose_matrices(total)) if is_deep else total
        channels = self.node.shape[2]
        shape = (self.outputs, self.depth, 1, self.stride, 1, self.stride, channels)
        parts = on_both_axes(self.transforms.to_filter, tiles.unstacked(total, shape))
        taps = [build.concat([build.move_axis(x, 0, 5) for x in row], 3) for row in parts]
        x = copied(build.concat(taps, 1))
        x = build.reshape(x, (math.prod(x.shape[:5]), self.outputs * channels))
        return build.reshape(copied(build.transpose_matrices(x)), self.node.shape)


def _is_finite(x: Node) -> Node:
    return build.reshape(build.reduce(abs(x) < math.inf, ops.MIN, range(x.ndim)), ())


def _is_dense(taps: Node) -> Node:
    """A few zeros come by chance. One masked tap of one filter has more."""
    zeros = build.reduce(cast(taps.equals(0), dtypes.int32), ops.ADD, range(taps.ndim))
    return build.reshape(zeros, ()) < _FEWEST_CHANNELS
