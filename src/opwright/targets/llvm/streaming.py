"""Chooses the stores that bypass the caches.

An ordinary store first reads the line that it overwrites. If a kernel moves more than the caches
hold, its result will be gone from them before anything uses it, and that read is wasted.
"""

import math

from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Launch
from opwright.ir import ops
from opwright.ir.node import Node
from opwright.targets.llvm.machine import LINE_BYTES, Machine, caches

_CACHE_SHARE = 1 / 2
"""Of the last level, which other cores and programs use too."""
_MOST_PARTIAL_LINES = 4
"""A core gathers only a few lines at once. One that it has to send half full is very slow."""


def streamed_slots(launch: Launch, machine: Machine) -> frozenset[int]:
    """Their vectors are aligned if their buffers are."""
    kernel = launch.kernel
    if launch.bytes < _CACHE_SHARE * caches().shared or kernel.overwrites or not machine.is_x86:
        return frozenset()
    stores = [node for node in kernel.effects if node.op is k.STORE and node.inputs[1].is_const(1)]
    fills_lines = all(x.dtype.itemsize * machine.vector_bytes >= 4 * LINE_BYTES for x in stores)
    if not fills_lines and len(stores) > _MOST_PARTIAL_LINES:
        return frozenset()
    return frozenset(x.attr for x in stores if x.dtype.itemsize > 2 and _starts_lines(x, launch))


def _starts_lines(store: Node, launch: Launch) -> bool:
    """Whether every row starts on a cache line."""
    strides = [launch.pointers[store.attr].offset]
    for term in _terms(store.inputs[0]):
        scaled = term.op is ops.MUL and term.inputs[1].op is k.PARAM
        strides.append(int(launch.params[term.inputs[1].attr][0]) if scaled else 1)
    return math.gcd(*strides) * store.dtype.itemsize % LINE_BYTES == 0


def _terms(total: Node) -> list[Node]:
    if total.op is ops.ADD:
        return [term for part in total.inputs for term in _terms(part)]
    return [] if total.is_const(0) else [total]
