"""Moves a loop's invariant loads before it, which a GPU's compiler cannot prove safe."""

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import For, Value


def hoist_loads(body: list[ir.Instruction]) -> None:
    """Out of the loop with which `body` ends. That must store to no memory that it loads."""
    loop = body.pop()
    assert isinstance(loop, For)
    varying = {loop.position, *(carry.inside for carry in loop.carries)}
    values = [x for x in loop.body if isinstance(x, Value)]
    for value in values:
        if not varying.isdisjoint(value.inputs):
            varying.add(value)
    moved = {x for x in values if x.op is ir.LOAD and x not in varying}
    for value in reversed(values):
        moved.update(value.inputs if value in moved else ())
    body += [*(x for x in values if x in moved), loop]
    loop.body[:] = [x for x in loop.body if x not in moved]
