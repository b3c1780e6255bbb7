"""Cuts a launch into tasks for the threads. No choice here changes a result."""

import math
from typing import NamedTuple

from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.schedule.statements import Product
from opwright.compiler.traits import Traits
from opwright.ir.dtypes import widened
from opwright.targets.llvm.machine import caches
from opwright.targets.llvm.micro_kernel import Tile

# Work is counted in vector instructions. Handing a step to other threads costs about a thousand.
_TASK_WORK = 8_000
_TASKS_PER_CORE = 8
LONGEST_TASK = 1 << 27
"""Some tens of milliseconds. Ctrl-C is noticed between tasks."""
_WORK_TO_START = 30
_COLUMN_MULTIPLE = 64
_SCRATCH_SHARE = 1 / 4
"""Of the second-level cache, like the next."""

_DEEPEST_SLAB = 256
_PANEL_SHARE = 3 / 8
"""For the packed slab of the right operand."""
_LEAST_PANEL_BYTES = 384 << 10
"""With less, reading the left operand again for each block costs more than a small cache saves."""
_MOST_BLOCK_ROWS = 1536
_FEWEST_BLOCK_ROWS = 384
"""For a product so narrow that its block of the result then stays in cache from slab to slab."""


class Outline(NamedTuple):
    """What it takes to cut a kernel into tasks."""

    lanes: int
    instructions: int
    """For each vector of columns."""
    cell_bytes: int
    rows_together: int


class Tiling(NamedTuple):
    """Words 2 to 10 of `%Step` in `driver.ll`."""

    tasks: int
    group_rows: int
    chunk_rows: int
    chunks: int
    blocks: int
    block_columns: int
    columns: int
    shared: bool
    task_work: int


def _task_work(work: float, tasks: int) -> int:
    return min(int(work / tasks) + _WORK_TO_START, LONGEST_TASK)


def _tiling(
    launch: Launch, group_rows: int, chunk_rows: int, columns: int, wanted: int, work: float
) -> Tiling:
    chunks, blocks = math.ceil(group_rows / chunk_rows), math.ceil(launch.width / columns)
    tasks = launch.rows // group_rows * chunks * blocks
    shared = tasks > 1 and wanted > 1
    cut = (group_rows, chunk_rows, chunks, blocks, columns, launch.width)
    return Tiling(tasks, *cut, shared, _task_work(work, tasks))


def _part(length: int, parts: int, multiple: int = 1) -> int:
    return math.ceil(length / (parts * multiple)) * multiple


def _tasks_for_threads(work: float, per_core: int, cores: int) -> int:
    return max(1, min(int(work / _TASK_WORK), per_core * cores)) if cores > 1 else 1


def _tasks_wanted(work: float, cores: int) -> int:
    return max(_tasks_for_threads(work, _TASKS_PER_CORE, cores), int(work / LONGEST_TASK))


def tile_whole_rows(rows: int, work: float, cores: int, together: int = 1) -> Tiling:
    """For the iterations of a loop, or the rows that a library routine takes."""
    chunk_rows = _part(rows, _tasks_wanted(work, cores), together)
    chunks = math.ceil(rows / chunk_rows)
    return Tiling(chunks, rows, chunk_rows, chunks, 1, 1, 1, chunks > 1, _task_work(work, chunks))


def tile_rows(launch: Launch, outline: Outline, traits: Traits, cores: int) -> Tiling:
    lanes, instructions, cell_bytes, rows_together = outline
    work = launch.rows * math.ceil(launch.width / lanes) * instructions + launch.bytes / 16
    wanted = _tasks_wanted(work, cores)
    if launch.group_rows:
        group_rows, chunk_rows = (
            launch.group_rows,
            traits.chunk_rows(launch.group_rows, launch.width),
        )
    else:
        group_rows = launch.rows
        chunk_rows = _part(group_rows, wanted, launch.rows_in_order or rows_together)
    columns = launch.width
    if launch.splits_columns:
        row_tasks = launch.rows // group_rows * math.ceil(group_rows / chunk_rows)
        for_scratch = math.ceil(launch.width / lanes * cell_bytes / (_SCRATCH_SHARE * caches().own))
        for_threads = wanted // row_tasks if row_tasks < 2 * cores else 1
        columns = _part(launch.width, max(1, for_threads, for_scratch), _COLUMN_MULTIPLE)
    return _tiling(launch, group_rows, chunk_rows, columns, wanted, work)


def slab_depth(product: Product, terms: int) -> int:
    """In steps of the micro-kernel. This fixes the order of summation, so no cache decides it."""
    steps, deepest = math.ceil(product.depth / terms), product.longest_sum or _DEEPEST_SLAB
    return _part(steps, math.ceil(steps / deepest), 16)


def tile_product(launch: Launch, product: Product, tile: Tile, slab: int, cores: int) -> Tiling:
    """Every task packs its own columns, so it should have as many rows as there are to give."""
    batch, itemsize = math.prod(product.batch), widened(product.left.buffer.dtype).itemsize
    work = batch * product.rows * product.depth * math.ceil(product.columns / tile.lanes)
    wanted = _tasks_for_threads(work, 1, cores)
    panel_bytes = slab * itemsize * tile.columns
    widest = int(max(_PANEL_SHARE * caches().own, _LEAST_PANEL_BYTES) / panel_bytes)
    panels = math.ceil(product.columns / tile.columns)
    blocks = math.ceil(panels / widest)
    is_narrow = _FEWEST_BLOCK_ROWS * product.columns * itemsize <= _PANEL_SHARE * caches().own
    chunks = math.ceil(product.rows / (_FEWEST_BLOCK_ROWS if is_narrow else _MOST_BLOCK_ROWS))
    while (tasks := batch * chunks * blocks) < 4 * wanted and tasks % wanted:
        if product.rows / chunks >= product.columns / blocks or panels % (blocks + 1):
            chunks += 1
        else:
            blocks += 1
    chunk_rows = _part(product.rows, chunks, tile.rows)
    columns = _part(product.columns, blocks, max(tile.columns, _COLUMN_MULTIPLE))
    if chunks == blocks == 1:
        together = _part(batch, _tasks_wanted(work, cores))
        return _tiling(launch, launch.rows, together * product.rows, columns, wanted, work)
    return _tiling(launch, product.rows, chunk_rows, columns, wanted, work)
