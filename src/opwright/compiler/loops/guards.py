"""Gives `mul0` its meaning, at almost no cost when it is not needed.

Guarding every product would slow a backward kernel by half. So a kernel first runs with plain
products and watches for NaN. Only if one appears is the guarded form compiled and run instead.
The guard acts only where the plain product is NaN, so the two agree bit for bit elsewhere.
"""

from opwright.compiler.schedule import kernel as k
from opwright.compiler.schedule.kernel import Kernel
from opwright.ir import ops
from opwright.ir.dtypes import HALF_FLOATS
from opwright.ir.node import Node, apply, where
from opwright.ir.rewrite import Rules, rewrite

_PLAIN = {ops.MUL0: ops.MUL, ops.FMA0: ops.FMA}
_OPTIMISTIC = Rules()
_GUARDED = Rules()


@_OPTIMISTIC.on(*_PLAIN)
def plain_product(node: Node) -> Node:
    return apply(_PLAIN[node.op], *node.inputs)


@_GUARDED.on(*_PLAIN)
def guarded_product(node: Node) -> Node:
    a, b, *addend = node.inputs
    product = a * b
    absorbed = product.differs(product) & (a.equals(0) | b.equals(0))
    if addend:
        return where(absorbed, addend[0], apply(ops.FMA, a, b, addend[0]))
    return where(absorbed, 0, product)


def guarded(kernel: Kernel) -> Kernel:
    return kernel.rewritten(_GUARDED)


def optimistic(kernel: Kernel) -> Kernel:
    """Plain products, and a `WATCH` wherever a NaN of theirs could leave the kernel or vanish."""
    if not _OPTIMISTIC.may_match(kernel.nodes):
        return kernel
    suspect: set[Node] = set()
    original, effects = set(kernel.effects), []
    for node in kernel.nodes:
        tainted = [source for source in node.inputs if source in suspect]
        if node in original:
            effects.append(node)
            # A sum keeps any NaN that it meets, so one look at the end is enough.
            tainted = [node] if tainted and node.op is k.REDUCE_COLUMN else tainted
        elif node.op in _PLAIN or (tainted and node.is_float and node.dtype not in HALF_FLOATS):
            suspect.add(node)
            continue
        effects += [Node(k.WATCH, (value,), (), value.dtype) for value in tainted]
    return kernel.with_effects(list(dict.fromkeys(rewrite(effects, _OPTIMISTIC))))
