"""Checks a function of the loop IR: scopes, axes and dtypes."""

from collections.abc import Sequence

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import SCALAR, AxisKind, For, Function, Instruction, Value
from opwright.compiler.schedule.kernel import LDEXP, LIBRARY
from opwright.ir import dtypes, ops


def verify(function: Function) -> None:
    """Raises AssertionError at the first instruction that breaks a rule."""
    _verify_body(function.body, {*function.memories, *function.arguments}, is_outermost=True)


def _verify_body(body: Sequence[Instruction], known: set[object], is_outermost: bool) -> None:
    for instruction in body:
        if isinstance(instruction, Value):
            _require_known(instruction.inputs, known, instruction.op.name)
            problem = _problem(instruction, known)
            assert not problem, f"{instruction.op} {problem}"
            known.add(instruction.attr if instruction.op is ir.ALLOCATE else instruction)
        else:
            _verify_block(instruction, known, is_outermost)


def _require_known(values: Sequence[Value], known: set[object], user: str) -> None:
    for value in values:
        assert value.op is ops.CONST or value in known, f"{user} uses a {value.op} out of scope"


def _verify_block(block: For | ir.If, known: set[object], is_outermost: bool) -> None:
    inside = known | {carry.inside for carry in block.carries}
    if isinstance(block, For):
        name, kind, bounds = block.axis.name, block.axis.kind, (block.start, block.axis.extent)
        inside.add(block.position)
        assert block.step > 0 and bounds[0].dtype == bounds[1].dtype, f"{name} has unlike bounds"
        assert kind is not AxisKind.VECTOR, f"{name} is an axis of tiles, and not of a loop"
        if kind is AxisKind.GRID:
            is_plain = bounds[0].is_const(0) and block.step == 1 and not block.carries
            assert is_outermost and is_plain, f"the grid {name} is nested, strided or carries"
        if kind is AxisKind.UNROLLED:
            assert all(x.op is ops.CONST for x in bounds), f"{name} cannot be unrolled"
        if kind is AxisKind.REDUCE:
            stores = (x for x in ir.all_values(block.body) if x.op is ir.STORE)
            assert all(x.attr.memory.is_local for x in stores), f"the reduction {name} stores"
        heads: Sequence[Value] = bounds
    else:
        name, heads = "an if", [block.condition]
    assert all(x.axes == SCALAR for x in heads), f"{name} is controlled by a tile"
    _require_known([*heads, *(carry.initial for carry in block.carries)], known, name)
    _verify_body(block.body, inside, is_outermost=False)
    for carry in block.carries:
        _require_known([carry.following], inside, name)
        assert len({(x.axes, x.dtype) for x in carry}) == 1, f"{name} changes the type of a carry"
        known.add(carry.final)


def _problem(value: Value, known: set[object]) -> str | None:
    op, inputs = value.op, value.inputs
    if any(
        x and (x.kind is not AxisKind.VECTOR or ir.length_of(x).bit_count() != 1)
        for x in value.axes
    ):
        return "needs vector axes whose lengths are powers of two"
    if op is ir.CARRIED or (op is ir.POSITION and value.axes == SCALAR):
        return "is used outside its block"
    if op is ir.ARGUMENT:
        return None if value.attr in known else "is not declared"
    if op is ir.DOT:
        a, b, total = inputs
        fits = (a.axes[1], a.axes[0], b.axes[1]) == (b.axes[0], *total.axes)
        is_typed = a.dtype == b.dtype and dtypes.widened(a.dtype) == total.dtype
        return (
            None
            if fits and is_typed and None not in a.axes + b.axes
            else "needs (m, k), (k, n) and (m, n)"
        )
    if op in (ir.REDUCE, ir.SCAN, ir.LAST):
        axis, monoid = (value.attr, None) if op is ir.LAST else value.attr
        if monoid and [x.dtype for x in inputs] != [x.dtype for x in monoid.results]:
            return "does not fit its monoid"
        return None if all(axis in x.axes for x in inputs) else f"needs tiles along {axis.name}"
    if op is not ir.TRANSPOSE and any(
        axis not in (None, own)
        for x in inputs
        for axis, own in zip(x.axes, value.axes, strict=True)
    ):
        return "mixes different axes"
    if isinstance(value.attr, ir.Access):
        return _problem_of_access(value, known)
    return _problem_of_dtypes(value)


def _problem_of_access(value: Value, known: set[object]) -> str | None:
    offset, *rest = value.inputs
    if value.attr.memory not in known:
        return f"of {value.attr.memory.name}, which is not declared"
    if offset.dtype.kind != "i" or any(
        x.axes != SCALAR or x.dtype != offset.dtype for x in rest[:2]
    ):
        return "needs an integer offset, and scalar strides of its dtype"
    if value.attr.combine not in (None, ops.ADD) and value.is_float:
        return "can only add to a float"
    wanted = (dtypes.boolean, value.attr.memory.dtype)
    is_typed = all(x.dtype == dtype for x, dtype in zip(rest[2:], wanted, strict=False))
    return None if is_typed else "has a mask or a value of the wrong dtype"


def _problem_of_dtypes(value: Value) -> str | None:
    op, given = value.op, [x.dtype for x in value.inputs]
    if op in ops.COMPARISONS:
        fits = given[0] == given[1] and value.dtype == dtypes.boolean
    elif op in (ops.WHERE, LIBRARY):
        fits = given[0] == dtypes.boolean and set(given[1:]) == {value.dtype}
    elif op is ops.BITCAST:
        fits = given[0].itemsize == value.dtype.itemsize
    else:
        fits = op in (ops.CAST, LDEXP) or not op.elementwise or set(given) == {value.dtype}
    return None if fits else f"of {', '.join(map(str, given))} cannot give {value.dtype}"
