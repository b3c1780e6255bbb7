"""Accesses that together cover a stretch of memory, as whole vectors and shuffles.

before:  load x[3 i];  load x[3 i + 1];  load x[3 i + 2]      masked, or gathers
after:   v = load x[3 i ...];  three shuffles of v
"""

from collections import defaultdict
from collections.abc import Sequence

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import Instruction, Value
from opwright.ir import dtypes, ops
from opwright.targets.llvm.assembler import Function, Register, literal


def interleaved_groups(body: Sequence[Instruction]) -> dict[Value, list[Value]]:
    """For each load or store that is in such a group, all of its members by address."""
    found = defaultdict[tuple[object, ...], list[Value]](list)
    for x in body:
        if isinstance(x, Value) and x.op in (ir.LOAD, ir.STORE) and _is_spaced(x):
            found[x.op, x.attr.memory, x.inputs[0], x.inputs[2].attr].append(x)
    groups = [sorted(x, key=lambda x: x.attr.displacement) for x in found.values()]
    return {
        x: group
        for group in groups
        if [x.attr.displacement for x in group] == list(range(group[0].inputs[2].attr))
        for x in group
    }


def _is_spaced(access: Value) -> bool:
    offset, _, stride, mask, *_ = access.inputs
    is_plain = mask.is_const(True) and not access.attr.combine and access.dtype != dtypes.boolean
    is_row = access.axes[1] and not access.axes[0] and offset.axes == ir.SCALAR
    return bool(is_plain and is_row and stride.op is ops.CONST and stride.attr > 1)


def component(f: Function, whole: Register, position: int, count: int) -> Register:
    return f.shuffle(whole, whole, range(position, whole.type.lanes, count))


def interleaved(f: Function, components: Sequence[Register]) -> Register:
    """The inverse of `component`."""
    lanes, parts = components[0].type.lanes, list(components)
    while len(parts) > 1:
        parts += [literal(0, parts[0].type)] * (len(parts) % 2)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [f.shuffle(a, b, range(2 * a.type.lanes)) for a, b in pairs]
    order = [n * lanes + lane for lane in range(lanes) for n in range(len(components))]
    return f.shuffle(parts[0], parts[0], order)
