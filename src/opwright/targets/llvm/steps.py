"""Turns each launch into a step of the driver's table: machine code, arguments and tasks."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.loops.passes import lower
from opwright.compiler.loops.schedule import Binding
from opwright.compiler.loops.staging import BAND_ROWS
from opwright.compiler.loops.vectors import streamed_slots
from opwright.compiler.schedule.kernel import Launch, Pointer, start_of
from opwright.compiler.schedule.memory import aligned
from opwright.compiler.schedule.statements import Product, View
from opwright.ir import ops
from opwright.ir.dtypes import DType, Scalar, widened
from opwright.targets.llvm import abi, cache, matmul_kernel, tiling
from opwright.targets.llvm.machine import Machine, host
from opwright.targets.llvm.target import Llvm
from opwright.targets.llvm.tiling import Outline

Locate = Callable[[Pointer], tuple[int, int]]
"""Gives a pointer's base number and offset in bytes."""


class DriverStep(NamedTuple):
    words: tuple[int, ...]
    """A `%Step` of `driver.ll`."""
    scratch_bytes: int
    shared: bool
    owned: tuple[Any, ...]
    """Whatever the words point into."""
    aligned_bases: frozenset[int] = frozenset()
    """Those that must start on a cache line."""


def source(launch: Launch, target: Llvm) -> str:
    """The LLVM IR that a launch runs."""
    binding = Binding(retries=True, streamed=streamed_slots(launch, target.core))
    text = target.source(lower(launch, target.traits, binding).function).text
    if launch.product is None:
        return text
    routine = _matmul_source(target.machine, launch.product.left.buffer.dtype)
    return routine if launch.stores_product_only else f"{routine}\n; The epilogue\n{text}"


def kernel_step(
    launch: Launch, locate: Locate, guarded: bool, cores: int, streams: bool
) -> DriverStep:
    if launch.product:
        return _product_step(launch, launch.product, locate, guarded, cores)
    target = Llvm()
    streamed = streamed_slots(launch, target.core) if streams else frozenset()
    code = _compile(launch, target, Binding(retries=not guarded, streamed=streamed))
    outline: Outline = code.note
    args = _row_arguments(launch, locate)
    tiles = tiling.tile_rows(launch, outline, target.traits, cores)
    *segments, last = launch.kernel.column_lengths
    vectors = math.ceil(tiles.block_columns / outline.lanes)
    if segments:
        assert last.op is ops.CONST
        vectors = launch.width // last.attr * math.ceil(last.attr / outline.lanes)
    words = (code[abi.ENTRY], args.ctypes.data, *tiles)
    bases = frozenset(locate(launch.pointers[slot])[0] for slot in streamed)
    return DriverStep(
        words, aligned(vectors * outline.cell_bytes), tiles.shared, (code, args), bases
    )


def _compile(launch: Launch, target: Llvm, binding: Binding) -> cache.MachineCode:
    def write() -> tuple[str, Outline]:
        function, schedule, sweeps, cell_bytes, *_ = lower(launch, target.traits, binding)
        instructions = sum(sweeps.cost(node) for sweep in sweeps.rounds for node in sweep.nodes)
        together = BAND_ROWS if sweeps.staged else 1
        return target.source(function).text, Outline(
            schedule.columns, instructions, cell_bytes, together
        )

    return cache.machine_code((launch.kernel.text, binding.retries, binding.streamed), write)


def _row_arguments(launch: Launch, locate: Locate) -> NDArray[np.int64]:
    slots = [word for pointer in launch.pointers for word in locate(pointer)]
    return np.array([*slots, *(_as_word(*param) for param in launch.params), 0], np.int64)


def _as_word(value: Scalar, dtype: DType) -> int:
    return int.from_bytes(dtype.type(value).tobytes(), "little", signed=True)


@lru_cache
def _matmul_source(machine: Machine, dtype: DType) -> str:
    return matmul_kernel.write_matmul_kernel(matmul_kernel.register_tile(machine, dtype), dtype)


def _product_step(
    launch: Launch, product: Product, locate: Locate, guarded: bool, cores: int
) -> DriverStep:
    dtype = product.left.buffer.dtype
    itemsize = widened(dtype).itemsize
    routine = cache.machine_code(("matmul", dtype), lambda: _matmul_source(host(), dtype))
    tiles = tiling.tile_product(
        launch, product, matmul_kernel.register_tile(host(), dtype), itemsize, cores
    )
    slab = tiling.slab_depth(product)
    band_start = slab * tiles.block_columns
    result_start = band_start + matmul_kernel.BAND_ROWS * (slab + matmul_kernel.ROW_PADDING)
    offsets = np.stack([_batch_offsets(product, x) for x in (product.left, product.right)], axis=-1)
    epilogue_args = _row_arguments(launch, locate)
    if launch.stores_product_only:
        epilogue, stride, result_rows = None, product.columns, 0
    else:
        epilogue = _compile(launch, Llvm(), Binding(retries=not guarded))
        stride, result_rows = tiles.block_columns + matmul_kernel.ROW_PADDING, tiles.chunk_rows
    pointers = map(start_of, (product.left, product.right))
    left, right = product.left.layout.strides, product.right.layout.strides
    arguments = matmul_kernel.Arguments(
        rows=product.rows,
        depth=product.depth,
        left_row_stride=left[-2],
        left_depth_stride=left[-1],
        right_depth_stride=right[-2],
        right_column_stride=right[-1],
        result_stride=stride,
        slab=slab,
        band_start=band_start,
        result_start=result_start,
        batch_offsets=offsets.ctypes.data,
        epilogue=epilogue[abi.ENTRY] if epilogue else 0,
        epilogue_args=epilogue_args.ctypes.data,
    )
    slots = [word for pointer in (*pointers, launch.pointers[0]) for word in locate(pointer)]
    args = np.array([*slots, *arguments], np.int64)
    scratch_bytes = aligned((result_start + result_rows * stride) * itemsize)
    words = (routine[abi.ENTRY], args.ctypes.data, *tiles)
    return DriverStep(
        words, scratch_bytes, tiles.shared, (routine, epilogue, args, offsets, epilogue_args)
    )


def _batch_offsets(product: Product, operand: View) -> NDArray[np.int64]:
    offsets = np.zeros((), np.int64)
    for length, stride in zip(product.batch, operand.layout.strides, strict=False):
        offsets = offsets[..., None] + np.arange(length, dtype=np.int64) * stride
    return offsets.ravel()
