"""The schedule for a group of threads: the tile that it holds, from the registers that needs."""

import math

from opwright.compiler.loops.order import in_order_of_need
from opwright.compiler.loops.schedule import Schedule
from opwright.compiler.loops.variation import BY_COLUMN, BY_ROW, STRIDED, Variation
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel, Launch
from opwright.compiler.schedule.statements import Product
from opwright.compiler.traits import ThreadGroup
from opwright.ir import ops
from opwright.ir.node import Node

_REGISTER_FILE = 1 << 16
_USUAL_REGISTERS, _MOST_REGISTERS = 64, 160
"""For the values of a thread's elements. It has 255, and needs the rest for addresses and masks."""
_SECTOR_ROWS, _SECTOR_COLUMNS = 8, 32
_TOLERATED_PADDING = 1.15
_TILES_PER_SUM = 32
_SMALL_TILE, _HALF_SLAB = 64 * 64, 64
_SHORTEST_DOT = 16


def _ceil2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _floor2(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def _footprint(kernel: Kernel, variation: Variation) -> int:
    """The most registers that one element's values need at once. Stores and sums come last."""
    order = in_order_of_need([x for effect in kernel.effects for x in effect.inputs], ())
    last_use = {source: node for node in (*order, *kernel.effects) for source in node.inputs}

    def words(node: Node) -> int:
        return -(-node.dtype.itemsize // 4) if variation.flags[node] & BY_COLUMN else 0

    peak = live = sum(words(x) for x in kernel.effects if x.op is k.REDUCE_COLUMN)
    for node in order:
        live += words(node)
        peak = max(peak, live)
        live -= sum(words(x) for x in set(node.inputs) if last_use[x] is node)
    # A GPU's compiler issues all loads together, if it has the registers.
    peak = max(peak, sum(words(x) for x in order if x.op in (k.LOAD, k.PRODUCT)))
    return max(peak, 1)


def row_schedule(
    launch: Launch, kernel: Kernel, variation: Variation, group: ThreadGroup, chunk_rows: int
) -> Schedule:
    """It ignores the number of rows, so that a new batch size compiles nothing."""
    registers = _footprint(kernel, variation)
    tile = group.threads * min(_floor2(_USUAL_REGISTERS // registers), group.elements)
    most_rows = (chunk_rows if launch.group_rows else tile) if kernel.row_lengths else 1
    if any(node.op in (k.REDUCE_ROW, ops.CUMSUM) for node in kernel.nodes):
        columns = _ceil2(launch.width)
        if (
            most_rows > 1
            and tile < _SECTOR_ROWS * columns
            and _reads_across_rows(kernel, variation)
        ):
            columns = min(columns, max(2 * tile // _SECTOR_ROWS, _SECTOR_COLUMNS))
            return _holding(_SECTOR_ROWS, columns, 2 * group.threads)._replace(
                sweeps=True, sum_block=_TILES_PER_SUM
            )
        if threads := _threads_to_hold(columns, tile, registers, group):
            return _holding(min(tile // columns, most_rows), columns, threads)
        return _holding(1, 2 * tile, 2 * group.threads)._replace(
            sweeps=True, sum_block=_TILES_PER_SUM
        )
    is_fixed = all(length.op is ops.CONST for length in kernel.column_lengths)
    columns = _snug_columns(launch.width, tile) if is_fixed else tile
    if most_rows > 1 and (launch.group_rows or _reads_across_rows(kernel, variation)):
        columns = min(columns, max(_SECTOR_COLUMNS, tile // most_rows))
    return _holding(min(tile // columns, most_rows), columns, group.threads)


def _holding(rows: int, columns: int, threads: int) -> Schedule:
    rows, across = max(rows, 1), min(columns, threads)
    return Schedule(rows, columns, (min(rows, threads // across), across), sweeps=False)


def _threads_to_hold(columns: int, tile: int, registers: int, group: ThreadGroup) -> int | None:
    """As many as leave each its usual share of the row, or fewer if the register file is short."""
    threads = min(max(group.threads * columns // tile, group.threads), group.most_threads)
    while threads >= group.threads:
        allowed = min(_MOST_REGISTERS, _REGISTER_FILE // threads * _MOST_REGISTERS // 256)
        if math.ceil(columns / threads) <= min(allowed // registers, group.most_elements):
            return threads
        threads //= 2
    return None if columns > 2 * tile else min(columns, 2 * group.threads)


def _snug_columns(width: int, tile: int) -> int:
    columns = min(_ceil2(width), tile)
    while columns > _SECTOR_COLUMNS and -(-width // columns) * columns > _TOLERATED_PADDING * width:
        columns //= 2
    return columns


def _reads_across_rows(kernel: Kernel, variation: Variation) -> bool:
    """As a transpose does. A square tile then uses whole cache lines in both directions."""
    accesses = (x for x in kernel.nodes if x.op in STRIDED)
    strides = (x.inputs[1] for x in accesses if variation.flags[x.inputs[0]] & BY_ROW)
    return any(x.op is not ops.CONST or abs(x.attr) >= _SECTOR_COLUMNS for x in strides)


def product_schedule(
    product: Product, kernel: Kernel, variation: Variation, group: ThreadGroup, programs: int
) -> Schedule:
    """A larger tile rereads its operands less, but needs registers and leaves fewer programs."""
    itemsize = product.left.buffer.dtype.itemsize
    itemsize = itemsize if group.multiplies_half_floats else max(itemsize, 4)
    # Other values come and go as the compiler takes a few elements at a time.
    whole = (x for x in kernel.nodes if x.op in (k.LOAD, k.PRODUCT))
    words = sum(-(-x.dtype.itemsize // 4) for x in whole if variation.flags[x] & BY_ROW)
    fitting = _floor2(_MOST_REGISTERS // (words + 1))
    tile = 2 * group.threads * min(fitting, 64 if itemsize == 2 else 16)
    if itemsize == 2 and any(product.prologues):  # Their addresses need registers too.
        tile //= 4 if product.skips_padding else 2
    outputs = math.prod((*product.batch, product.rows, product.columns))
    while tile > _SMALL_TILE and outputs < programs * tile:
        tile //= 2
    columns = min(max(_ceil2(product.columns), _SHORTEST_DOT), _floor2(math.isqrt(tile)))
    rows = min(tile // columns, 128)
    threads = min(2 * group.threads, rows * columns // 2)
    if itemsize == 2 and rows * columns <= _SMALL_TILE and not any(product.prologues):
        threads = min(threads, group.threads)
    across = min(columns, _SHORTEST_DOT, threads)
    depth = _HALF_SLAB if itemsize == 2 else _SHORTEST_DOT
    depth //= 2 if itemsize == 2 and any(product.prologues) else 1
    return Schedule(rows, columns, (threads // across, across), depth, sweeps=False)
