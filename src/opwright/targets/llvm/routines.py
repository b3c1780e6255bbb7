"""The steps of sorts and Fourier transforms. For most, the driver calls back into NumPy."""

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.schedule.memory import aligned
from opwright.compiler.schedule.plan import Routine
from opwright.ir import dtypes, ops
from opwright.ir.build import Transform
from opwright.ir.node import Node
from opwright.targets.llvm import abi, cache, fourier_kernel, team, tiling
from opwright.targets.llvm.allocator import array_at
from opwright.targets.llvm.assembler import Type, element_of
from opwright.targets.llvm.machine import host
from opwright.targets.llvm.steps import DriverStep, Locate
from opwright.targets.reference.evaluator import fourier_transform

_WORD = ctypes.c_int64
_CALL_BACK = ctypes.CFUNCTYPE(None, ctypes.POINTER(_WORD), _WORD, _WORD, ctypes.POINTER(_WORD))
_WORK_PER_ELEMENT = 0.5
"""Far less than the truth, since each task also pays for a call into Python."""
_ELEMENTS_AT_ONCE = 1 << 16
_FEWEST_TRANSFORMS = 8
"""Our kernel has one in each lane. With fewer, NumPy is quicker."""

failures: list[BaseException] = []
"""An exception cannot pass through native code, so it waits here."""


def _argsort(node: Node, rows: NDArray[Any], out: NDArray[Any]) -> None:
    if rows.dtype != dtypes.float32 or rows.shape[1] >= 1 << 31:
        out[...] = np.argsort(rows, 1, kind="stable")
        return
    # With its position beside it each key is unique, so NumPy's vectorised sort is stable too.
    bits = np.where(np.isnan(rows), np.float32(np.nan), rows + np.float32(0)).view(np.int32)
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32
    keys |= np.arange(rows.shape[1])[:, None]
    keys.sort(1)
    np.bitwise_and(keys, 0xFFFFFFFF, out=out)


def _fft(node: Node, rows: NDArray[Any], out: NDArray[Any]) -> None:
    transform: Transform = node.attr
    complex_dtype = dtypes.complex_of(node.dtype)
    if transform.inverse or not transform.is_real:
        rows = rows.view(complex_dtype)
    if not (transform.inverse and transform.is_real):
        out = out.view(complex_dtype)
    fourier_transform(transform._replace(axis=1), rows, out)


def routine_step(action: Routine, locate: Locate, cores: int) -> DriverStep:
    node, pointers = action.call.node, action.pointers
    routine: Callable[..., None] = _fft if node.op is ops.FFT else _argsort
    axis = node.attr[0] if node.op is ops.FFT else node.attr
    shapes = [
        (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
        for x in (*node.inputs, node)
    ]
    places = [
        (*locate(x), shape, x.buffer.dtype) for x, shape in zip(pointers, shapes, strict=True)
    ]
    rows = shapes[0][0]
    # A transform along the last axis has nothing inside it but a complex number's two parts.
    are_rows = node.op is ops.FFT and max(inner for _, _, inner in shapes) == 2
    if are_rows and rows >= _FEWEST_TRANSFORMS and (points := fourier_kernel.points_of(node.attr)):
        slots = [word for pointer in pointers for word in locate(pointer)]
        return _fourier_step(node, points, rows, slots, cores)
    at_once = max(1, _ELEMENTS_AT_ONCE * rows // node.size)

    def run(bases: Any, first: int, end: int, done: Any) -> None:
        try:
            arrays = [
                array_at(bases[n] + offset, shape, dtype) for n, offset, shape, dtype in places
            ]
            with np.errstate(all="ignore"):
                for start in range(first, end, at_once):
                    routine(node, *(x[start : min(start + at_once, end)] for x in arrays))
            done[0] = 1
        except BaseException as error:
            failures.append(error)

    function = _CALL_BACK(run)
    args = np.array([ctypes.cast(function, ctypes.c_void_p).value], np.int64)
    tiles = tiling.tile_whole_rows(rows, node.size * _WORK_PER_ELEMENT, cores)
    # Signals are then handled before each call, where ctypes cannot swallow what they raise.
    tiles = tiles._replace(task_work=tiling.LONGEST_TASK)
    words = (team.call_back_kernel(), args.ctypes.data, *tiles)
    return DriverStep(words, 0, tiles.shared, (args, function))


def _fourier_step(node: Node, points: int, rows: int, slots: list[int], cores: int) -> DriverStep:
    transform: Transform = node.attr
    lanes = host().vector_bytes // node.dtype.itemsize
    vector = Type(element_of(node.dtype), lanes)
    write = partial(fourier_kernel.write_fourier_kernel, vector)
    kernel = cache.machine_code(("fourier", vector), write)
    tables = fourier_kernel.tables(transform, points, node.dtype)
    # Turning reads and writes whole squares, so there is room for one past the last point.
    buffer_bytes = aligned((2 * points + 2 + lanes) * host().vector_bytes)
    arguments = fourier_kernel.Arguments(
        points,
        transform.is_real,
        transform.inverse,
        node.inputs[0].size // rows,
        node.size // rows,
        buffer_bytes,
        *(table.ctypes.data for table in tables),
    )
    args = np.array([*slots, *arguments], np.int64)
    tiles = tiling.tile_whole_rows(rows, node.size * points.bit_length() / lanes, cores, lanes)
    words = (kernel[abi.ENTRY], args.ctypes.data, *tiles)
    return DriverStep(words, 2 * buffer_bytes, tiles.shared, (kernel, args, tables))
