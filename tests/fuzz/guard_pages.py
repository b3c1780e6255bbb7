"""Memory that touches a page which nobody may read or write, so that a stray access crashes."""

import ctypes
import functools
import math
import mmap

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opwright.compiler.loops import status
from opwright.compiler.schedule.planner import make_plan
from opwright.runtime.operation import Operation
from opwright.targets.llvm import abi, program, tables
from opwright.targets.llvm.target import Llvm

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def fenced_bytes(size, rng):
    """They touch the fence at one end or the other. As floats they are NaN until written."""
    page = mmap.PAGESIZE
    room = -(-size // page) * page
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    whole[:] = 0xFF
    for fence in (0, page + room):
        assert _protect(whole.ctypes.data + fence, page, 0) == 0
    start = page + (room - size) * (rng.random() < 0.7)
    return whole[start : start + size]


def fenced_copy(array, rng):
    """With the same strides."""
    if not array.size:
        return array
    low, high = byte_bounds(array)
    memory = fenced_bytes(high - low, rng)
    copy = np.ndarray(array.shape, array.dtype, memory, array.ctypes.data - low, array.strides)
    copy[...] = array
    return copy


def fence_everything(monkeypatch, rng):
    """Results, temporaries, constants and the end of scratch. A loop's arena is one block."""

    def empty(shape, dtype):
        array = fenced_bytes(math.prod(shape) * dtype.itemsize, rng).view(dtype).reshape(shape)
        return array, array.ctypes.data

    def reserve(workspace, size):
        workspace.words = fenced_bytes(max(size, 64), rng).view(np.int64)
        workspace.words[: status.REFUSED_VALUES] = 0
        workspace.size, workspace.address = size, workspace.words.ctypes.data
        workspace.identity = object()

    usual_locate, usual_run = tables._locate, program.Program.run
    blocks, outermost = {}, []

    def locate(plan, pointer):
        base, offset = usual_locate(plan, pointer)
        buffer = pointer.buffer
        is_constant = buffer.constant is not None and not buffer.constant.flags.writeable
        if not (is_constant or (base == abi.ARENA_BASE and any(x is plan for x in outermost))):
            return base, offset
        if buffer not in blocks and is_constant:
            blocks[buffer] = fenced_copy(buffer.constant, rng)
        elif buffer not in blocks:
            blocks[buffer] = fenced_bytes(buffer.bytes, rng)
        offset = pointer.offset * buffer.dtype.itemsize
        return abi.ABSOLUTE_BASE, blocks[buffer].ctypes.data + offset

    @functools.cache
    def program_of(operation, strides):
        """Not the operation's own, which other tests share."""
        outermost.append(make_plan(operation.graph, strides, Llvm().traits))
        return program.Program(outermost[-1])

    def run(self, *arguments):
        program._idle.clear()  # A new workspace grows to just what this program asks for.
        usual_run(self, *arguments)

    for user in ("opwright.bridges.numpy", "opwright.frontend.tensor.tape"):
        monkeypatch.setattr(f"{user}.empty", empty)
    monkeypatch.setattr(program, "_idle", [])
    monkeypatch.setattr(program._Workspace, "reserve", reserve)
    monkeypatch.setattr(program.Program, "run", run)
    monkeypatch.setattr(Operation, "program", program_of)
    monkeypatch.setattr(tables, "_locate", locate)
