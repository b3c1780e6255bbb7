"""Memory for results. Large blocks are reused, because fresh pages cost more than a kernel."""

import itertools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.memory import ALIGNMENT
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.ir.strides import Strides
from opwright.targets.cpu.recording import observer

POOLED_FROM = 1 << 16
_MOST_IDLE_BYTES = 1 << 30
_MOST_IDLE_BLOCKS = 256

# Arrays that start at the same place in a page compete for the same cache sets, and make loads
# wait for unrelated stores. So each new block starts a little further along.
_PAGE = 4096
_shifts = itertools.cycle(range(9 * ALIGNMENT, _PAGE, 9 * ALIGNMENT))

# Oldest first. Only single dictionary operations touch it, so it needs no lock; one could
# deadlock, as a block may come back from the garbage collector at any moment.
_idle: dict[int, NDArray[np.uint8]] = {}


def aligned_bytes(size: int, alignment: int = ALIGNMENT) -> NDArray[np.uint8]:
    block = np.empty(size + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def empty(shape: Shape, dtype: DType) -> NDArray[Any]:
    size = math.prod(shape) * dtype.itemsize
    owner = np.empty(shape, dtype) if size < POOLED_FROM else _Lease(_take(size), shape, dtype)
    if observer.recording:
        observer.recording.allocated(owner, size)
    return np.asarray(owner).view(dtype) if isinstance(owner, _Lease) else owner


def array_at(
    address: int, shape: Shape, dtype: DType, strides: Strides | None = None
) -> NDArray[Any]:
    """Memory that someone else keeps alive, as an array."""
    if not math.prod(shape):
        return np.empty(shape, dtype)
    interface = _interface(address, shape, dtype)
    interface["strides"] = tuple(step * dtype.itemsize for step in strides) if strides else None
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def _interface(address: int, shape: Shape, dtype: DType) -> dict[str, Any]:
    """NumPy has no code for bfloat16, so the array must then be viewed as its dtype."""
    return {"version": 3, "data": (address, False), "shape": shape, "typestr": dtype.str}


def _take(size: int) -> NDArray[np.uint8]:
    idle = list(_idle.copy().items())
    for key, block in reversed(idle):
        if block.size == size and (taken := _idle.pop(key, None)) is not None:
            return taken
    shift = next(_shifts)
    return aligned_bytes(shift + size, _PAGE)[shift:]


class _Lease:
    """The owner of an array's memory, which goes back to the pool with the array's last view."""

    def __init__(self, block: NDArray[np.uint8], shape: Shape, dtype: DType) -> None:
        self.block = block
        self.__array_interface__ = _interface(block.ctypes.data, shape, dtype)

    def __del__(self, idle: dict[int, NDArray[np.uint8]] = _idle) -> None:
        idle[id(self.block)] = self.block
        blocks = idle.copy()
        total = sum([block.size for block in blocks.values()])
        for key, block in blocks.items():
            if total <= _MOST_IDLE_BYTES and len(idle) <= _MOST_IDLE_BLOCKS:
                break
            idle.pop(key, None)
            total -= block.size
