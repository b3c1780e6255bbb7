"""Memory for results. Large blocks are reused, because fresh pages cost more than a kernel."""

import ctypes
import itertools
import math
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.compiler.schedule.memory import ALIGNMENT
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.ir.strides import Strides, check_size
from opwright.targets.recording import observer

POOLED_FROM = 1 << 16
_MOST_IDLE_BYTES = 1 << 30
_MOST_SIZES = 64
_SIZE_BITS = 4
"""A block's size has so many significant bits. What rounding adds is never touched."""

# Arrays that start at the same place in a page compete for the same cache sets, and make loads
# wait for unrelated stores. So each new block starts a little further along.
_PAGE = 4096
_shifts = itertools.cycle(range(9 * ALIGNMENT, _PAGE, 9 * ALIGNMENT))

_read_pointer = ctypes.c_void_p.from_address

_Block = tuple[NDArray[np.uint8], int]
"""Memory, and its address."""


def aligned_bytes(size: int, alignment: int = ALIGNMENT) -> NDArray[np.uint8]:
    check_size(size)
    block = np.empty(size + alignment, np.uint8)
    start = -block.ctypes.data % alignment
    return block[start : start + size]


def address_of(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, in a fifth of the time: the first field of NumPy's C structure."""
    return _read_pointer(id(array) + object.__basicsize__).value or 0


def empty(shape: Shape, dtype: DType) -> tuple[NDArray[Any], int]:
    """An array, and its address."""
    size = math.prod(shape) * dtype.itemsize
    owner: Any
    if size < POOLED_FROM:
        array = owner = np.empty(shape, dtype)
        address = address_of(array)
    else:
        owner = _Lease(_pool.take(size), shape, dtype)
        array, address = np.asarray(owner), owner.block[1]
    if observer.recording:
        observer.recording.allocated(owner, size)
    return array if array.dtype is dtype else array.view(dtype), address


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


class _Pool:
    """Only single list and dictionary operations touch it, so it needs no lock.

    One could deadlock, as a block may come back from the garbage collector at any moment.
    """

    def __init__(self) -> None:
        self.idle: dict[int, list[_Block]] = {}
        """By size, with the one that was freed longest ago first."""
        self.owned_bytes = 0
        """Idle or lent."""

    def take(self, size: int) -> _Block:
        """A block of up to twice that size will do, so that ever new lengths reuse blocks too."""
        step = 1 << max(size.bit_length() - _SIZE_BITS, 0)
        size = -(-size // step) * step
        for larger in range(size, 2 * size + 1, step):
            if blocks := self.idle.get(larger):
                try:
                    return blocks.pop()
                except IndexError:  # Another thread took the last.
                    continue
        shift = next(_shifts)
        memory = aligned_bytes(shift + size, _PAGE)[shift:]
        self.owned_bytes += size
        return memory, memory.ctypes.data

    def give_back(self, block: _Block) -> None:
        size = block[0].size
        self.idle[size] = blocks = self.idle.pop(size, None) or []
        blocks.append(block)
        if self.owned_bytes > _MOST_IDLE_BYTES or len(self.idle) > _MOST_SIZES:
            self._trim()

    def _trim(self) -> None:
        idle = self.idle.copy()
        excess = sum([size * len(blocks) for size, blocks in idle.items()]) - _MOST_IDLE_BYTES
        for size, blocks in idle.items():
            is_crowded = len(self.idle) > _MOST_SIZES
            if excess <= 0 and not is_crowded:
                return
            while blocks and (excess > 0 or is_crowded):
                del blocks[:1]
                excess, self.owned_bytes = excess - size, self.owned_bytes - size
            if not blocks:
                self.idle.pop(size, None)


_pool = _Pool()


class _Lease:
    """The owner of an array's memory, which goes back to the pool with the array's last view."""

    __slots__ = ("__array_interface__", "__weakref__", "block")

    def __init__(self, block: _Block, shape: Shape, dtype: DType) -> None:
        self.block = block
        self.__array_interface__ = _interface(block[1], shape, dtype)

    def __del__(self, pool: _Pool = _pool) -> None:
        pool.give_back(self.block)
