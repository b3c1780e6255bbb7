"""Turns each launch into a step of the driver's table: machine code, arguments and tasks."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.loops.passes import lower
from opwright.compiler.loops.schedule import Binding
from opwright.compiler.loops.staging import BAND_ROWS
from opwright.compiler.loops.vectors import row_class, streamed_slots
from opwright.compiler.schedule.indexing import Index
from opwright.compiler.schedule.kernel import Launch, Pointer
from opwright.compiler.schedule.memory import aligned
from opwright.compiler.schedule.statements import READ, Buffer, Product
from opwright.ir.dtypes import DType, Scalar, int64, widened
from opwright.ir.node import Shape
from opwright.ir.strides import Strides
from opwright.targets.llvm import abi, cache, matmul_kernel, micro_kernel, tiling
from opwright.targets.llvm.machine import Machine, host
from opwright.targets.llvm.matmul_kernel import Variant
from opwright.targets.llvm.micro_kernel import Side, register_tile
from opwright.targets.llvm.target import Llvm, on_host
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
    routine = _matmul_source(target.machine, _variant(launch.product))
    return routine if launch.stores_product_only else f"{routine}\n; The epilogue\n{text}"


def kernel_step(
    launch: Launch, locate: Locate, guarded: bool, cores: int, streams: bool
) -> DriverStep:
    if launch.product:
        return _product_step(launch, launch.product, locate, guarded, cores)
    target = on_host()
    streamed = streamed_slots(launch, target.core) if streams else frozenset()
    code = _compile(launch, target, Binding(retries=not guarded, streamed=streamed))
    outline: Outline = code.note
    args = _row_arguments(launch, locate)
    tiles = tiling.tile_rows(launch, outline, target.traits, cores)
    *segments, last = launch.column_lengths(launch.kernel)
    vectors = math.ceil(tiles.block_columns / outline.lanes)
    if segments:
        vectors = math.prod(segments) * math.ceil(last / outline.lanes)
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

    key = launch.kernel.text, row_class(launch, target.core), binding.retries, binding.streamed
    return cache.machine_code(key, write)


def _row_arguments(launch: Launch, locate: Locate) -> NDArray[np.int64]:
    slots = [word for pointer in launch.pointers for word in locate(pointer)]
    return np.array([*slots, *(_as_word(*param) for param in launch.params), 0], np.int64)


def _as_word(value: Scalar, dtype: DType) -> int:
    if dtype is int64 and type(value) is int:
        return value
    return int.from_bytes(dtype.type(value).tobytes(), "little", signed=True)


def _indexed(product: Product) -> tuple[Side, Buffer, Index] | None:
    """The operand whose prologue only reads an array, in a way that the micro-kernel can."""
    left, right = product.prologues
    prologue = left or right
    if not prologue or prologue.value.op is not READ or len(prologue.reads) > 1 or product.bounds:
        return None
    buffer, at = prologue.reads[0]
    if not at or product.is_transposed(int(not left)):
        return None
    if left:
        return "left", buffer, at
    is_contiguous = _axes_between(at, 1, product.columns).tolist() == [1, product.columns, 1]
    return ("right", buffer, at) if is_contiguous else None


def _variant(product: Product) -> Variant:
    indexed, *_ = _indexed(product) or (None,)
    left, right = product.prologues
    prologues = bool(left) and indexed != "left", bool(right) and indexed != "right"
    assert not product.skips_padding or left or indexed
    stored = product.left.buffer.dtype
    in_pairs = product.is_paired or (host().multiplies_pairs and stored.name == "bfloat16")
    variant = Variant(stored, indexed, prologues, None, product.skips_padding, in_pairs)
    return (
        variant._replace(groups="depth" if product.batch else "rows") if product.bounds else variant
    )


@lru_cache
def _matmul_source(machine: Machine, variant: Variant) -> str:
    return matmul_kernel.write_matmul_kernel(machine, variant)


def _product_step(
    launch: Launch, product: Product, locate: Locate, guarded: bool, cores: int
) -> DriverStep:
    variant = _variant(product)
    itemsize, padding = widened(variant.stored).itemsize, matmul_kernel.ROW_PADDING
    routine = cache.machine_code(("matmul", *variant), lambda: _matmul_source(host(), variant))
    tile = register_tile(host(), variant.stored, variant.in_pairs)
    slab = tiling.slab_depth(product, variant.terms)
    tiles = tiling.tile_product(launch, product, tile, slab, cores)
    band_start = slab * tiles.block_columns
    staging_start = band_start + micro_kernel.BAND_ROWS * (slab + padding)
    staged = (slab * variant.terms + padding) * (matmul_kernel.STAGED_COLUMNS + padding)
    result_start = staging_start + staged * any(product.prologues)
    kernels = [
        _compile(replace(launch, kernel=x), on_host(), Binding()) if x and runs else None
        for x, runs in zip(launch.prologues, variant.prologues, strict=True)
    ]
    if launch.stores_product_only:
        epilogue, stride, result_rows = None, product.columns, 0
    else:
        epilogue = _compile(launch, on_host(), Binding(retries=not guarded))
        stride, result_rows = tiles.block_columns + padding, tiles.chunk_rows
    pointers = launch.named_pointers()
    axes, offsets = [np.zeros(1, np.int64)] * 2, _batch_offsets(product)
    left, right = (view.layout.strides for view in product.operands)
    if indexed := _indexed(product):
        side, buffer, at = indexed
        pointers[side], matrix = Pointer(buffer, at.offset), product.depth * product.columns
        if side == "left":
            ends = (product.depth, product.left.buffer.size), (1, product.depth)
            axes = [_axes_between(at, *pair) for pair in ends]
        else:
            starts = np.arange(len(offsets) // 2) * matrix
            moves = sum((x.scale * (starts // x.place % x.radix) for x in at.terms), 0 * starts)
            axes[1], right = _axes_between(at, product.columns, matrix), (0, 1)
            offsets = np.stack([offsets[::2], moves], 1).ravel()
    kernel_args = _row_arguments(launch, locate)
    entries = [x[abi.ENTRY] if x else 0 for x in (*kernels, epilogue)]
    arguments = matmul_kernel.Arguments(
        rows=product.rows,
        depth=product.depth,
        groups=product.groups,
        left_row_stride=left[-2],
        left_depth_stride=left[-1],
        right_depth_stride=right[-2],
        right_column_stride=right[-1],
        result_stride=stride,
        slab=slab,
        band_start=band_start,
        staging_start=staging_start,
        result_start=result_start,
        batch_offsets=offsets.ctypes.data,
        row_axes=axes[0].ctypes.data,
        depth_axes=axes[1].ctypes.data,
        left_prologue=entries[0],
        right_prologue=entries[1],
        epilogue=entries[2],
        kernel_args=kernel_args.ctypes.data,
    )
    names = ("left", "right", "s0", "bounds")
    slots = [word for name in names for word in locate(pointers.get(name, pointers["s0"]))]
    args = np.array([*slots, *arguments], np.int64)
    scratch_bytes = aligned((result_start + result_rows * stride) * itemsize)
    owned = (routine, *kernels, epilogue, args, offsets, *axes, kernel_args)
    return DriverStep(
        (routine[abi.ENTRY], args.ctypes.data, *tiles), scratch_bytes, tiles.shared, owned
    )


def _axes_between(index: Index, low: int, high: int) -> NDArray[np.int64]:
    """Those of `index` between two places, for `packing.write_offsets`."""
    cuts = [low, *sorted(x for x in index.cuts() if low < x < high), high]
    axes = [(outer // inner, index.stride_at(inner)) for inner, outer in pairwise(cuts)]
    return np.array([len(axes), *(x for axis in axes for x in axis)], np.int64)


def _batch_offsets(product: Product) -> NDArray[np.int64]:
    """A grouped matmul has a pair for each group, and an operand with no batch axis stays."""
    left, right = ((*x.layout.strides[:-2], 0) for x in product.operands)
    return _offsets((product.groups,) if product.bounds else product.batch, left, right)


@lru_cache(32)
def _offsets(batch: Shape, left: Strides, right: Strides) -> NDArray[np.int64]:
    """A model's layers share these."""
    found = np.zeros(2, np.int64)
    for length, *strides in zip(batch, left, right, strict=False):
        found = found[..., None, :] + np.outer(np.arange(length, dtype=np.int64), strides)
    return found.ravel()
