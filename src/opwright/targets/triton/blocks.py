"""Chooses the block of rows and columns that one program holds, from the registers it needs."""

import math
from collections.abc import Container, Iterable
from typing import NamedTuple

from opwright.compiler.loops.variation import BY_COLUMN, BY_ROW, STRIDED, classify
from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel, Launch
from opwright.ir import ops
from opwright.ir.node import Node

_WARP = 32
_USUAL_THREADS, _MOST_THREADS = 128, 512
_REGISTER_FILE = 1 << 16
_USUAL_REGISTERS, _MOST_REGISTERS = 64, 160
"""For the values of a thread's elements. It has 255, and needs the rest for addresses and masks."""
_MOST_ELEMENTS = 8
"""For each thread, unless a row has to fit. They make two loads of 16 bytes."""
_SECTOR_COLUMNS = 32
_TOLERATED_PADDING = 1.15


class Block(NamedTuple):
    rows: int
    columns: int
    warps: int
    loops: bool = False
    """It goes along its rows once for each round of reductions, since they do not fit."""


def _ceil2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _floor2(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def in_order_of_need(goals: Iterable[Node], given: Container[Node]) -> list[Node]:
    """What it takes to compute `goals`, each value just before its first use."""
    order: dict[Node, None] = {}
    stack = list(goals)[::-1]
    while stack:
        node = stack[-1]
        if node in given or node in order:
            stack.pop()
        elif missing := [x for x in node.inputs if x not in order and x not in given]:
            stack += reversed(missing)
        else:
            order[stack.pop()] = None
    return list(order)


def footprint(kernel: Kernel) -> int:
    """The most registers that one element's values need at once. Stores and sums come last."""
    varies, _ = classify(kernel)
    order = in_order_of_need([x for effect in kernel.effects for x in effect.inputs], ())
    last_use = {source: node for node in (*order, *kernel.effects) for source in node.inputs}

    def words(node: Node) -> int:
        return -(-node.dtype.itemsize // 4) if varies[node] & BY_COLUMN else 0

    peak = live = sum(words(x) for x in kernel.effects if x.op is k.REDUCE_COLUMN)
    for node in order:
        live += words(node)
        peak = max(peak, live)
        live -= sum(words(x) for x in set(node.inputs) if last_use[x] is node)
    # The compiler issues all loads together, if it has the registers.
    peak = max(peak, sum(words(x) for x in order if x.op in (k.LOAD, k.PRODUCT)))
    return max(peak, 1)


def holds_rows(kernel: Kernel) -> bool:
    return any(node.op in (k.REDUCE_ROW, ops.CUMSUM) for node in kernel.nodes)


def row_block(launch: Launch, kernel: Kernel, chunk_rows: int) -> Block:
    """It ignores the number of rows, so that a new batch size compiles nothing."""
    registers = footprint(kernel)
    tile = _USUAL_THREADS * min(_floor2(_USUAL_REGISTERS // registers), _MOST_ELEMENTS)
    most_rows = (chunk_rows if launch.group_rows else tile) if kernel.row_lengths else 1
    is_fixed = all(length.op is ops.CONST for length in kernel.column_lengths)
    if holds_rows(kernel):
        columns = _ceil2(launch.width)
        if threads := _threads_to_hold(columns, tile, registers):
            return _block(min(tile // columns, most_rows), columns, threads)
        return _block(1, 2 * tile, 2 * _USUAL_THREADS)._replace(loops=True)
    columns = _snug_columns(launch.width, tile) if is_fixed else tile
    if most_rows > 1 and (launch.group_rows or _reads_across_rows(kernel)):
        columns = min(columns, max(_SECTOR_COLUMNS, tile // most_rows))
    return _block(min(tile // columns, most_rows), columns, _USUAL_THREADS)


def _block(rows: int, columns: int, threads: int) -> Block:
    rows = max(rows, 1)
    return Block(rows, columns, math.ceil(min(threads, rows * columns) / _WARP))


def _threads_to_hold(columns: int, tile: int, registers: int) -> int | None:
    """As many as leave each its usual share of the row, or fewer if the register file is short."""
    threads = min(max(_USUAL_THREADS * columns // tile, _USUAL_THREADS), _MOST_THREADS)
    while threads >= _USUAL_THREADS:
        allowed = min(_MOST_REGISTERS, _REGISTER_FILE // threads * _MOST_REGISTERS // 256)
        if math.ceil(columns / threads) * registers <= allowed:
            return threads
        threads //= 2
    return None if columns > 2 * tile else min(columns, 2 * _USUAL_THREADS)


def _snug_columns(width: int, tile: int) -> int:
    columns = min(_ceil2(width), tile)
    while columns > _SECTOR_COLUMNS and -(-width // columns) * columns > _TOLERATED_PADDING * width:
        columns //= 2
    return columns


def _reads_across_rows(kernel: Kernel) -> bool:
    """As a transpose does. A square block then uses whole cache lines in both directions."""
    varies, _ = classify(kernel)
    accesses = (x for x in kernel.nodes if x.op in STRIDED and varies[x.inputs[0]] & BY_ROW)
    return any(
        x.inputs[1].op is not ops.CONST or abs(x.inputs[1].attr) >= _SECTOR_COLUMNS
        for x in accesses
    )


def product_block(launch: Launch, kernel: Kernel) -> Block:
    """As large as the epilogue's registers allow: a larger block rereads its operands less."""
    assert launch.product
    is_narrow = launch.product.left.buffer.dtype.itemsize == 2
    threads = 2 * _USUAL_THREADS
    tile = threads * min(_floor2(_MOST_REGISTERS // footprint(kernel)), 32 if is_narrow else 16)
    columns = min(max(_ceil2(launch.width), 16), _floor2(math.isqrt(tile)))
    rows = min(tile // columns, 128)
    return Block(rows, columns, min(threads, rows * columns // 2) // _WARP)
