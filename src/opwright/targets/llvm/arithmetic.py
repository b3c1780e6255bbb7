"""Prints the elementwise core ops as LLVM instructions, on scalars and vectors alike."""

from collections.abc import Sequence

from opwright.compiler.loops import half_casts, ir
from opwright.compiler.schedule.kernel import LDEXP
from opwright.ir import ops
from opwright.ir.dtypes import DType, float16, float32
from opwright.ir.graph import ordered
from opwright.ir.node import Node, placeholder
from opwright.ir.ops import Op
from opwright.ir.rewrite import Rules, rewrite
from opwright.targets.llvm.assembler import (
    I1,
    PTR,
    VOID,
    Function,
    Register,
    Type,
    element_of,
    literal,
)
from opwright.targets.llvm.machine import Machine

# By the kind of the operands: float, signed, unsigned, boolean.
_KINDS = "fiub"
_INSTRUCTIONS = {
    ops.ADD: ("fadd", "add", "add", "or"),
    ops.SUB: ("fsub", "sub", "sub", "xor"),
    ops.MUL: ("fmul", "mul", "mul", "and"),
    ops.DIV: ("fdiv", "sdiv", "udiv", "udiv"),
    ops.REM: ("frem", "srem", "urem", "urem"),
    ir.QUOTIENT: ("udiv",) * 4,
    ir.MODULO: ("urem",) * 4,
    ops.AND: ("and",) * 4,
    ops.OR: ("or",) * 4,
    ops.XOR: ("xor",) * 4,
    ops.SHL: ("shl",) * 4,
    ops.SHR: ("lshr", "ashr", "lshr", "lshr"),
}
_TESTS = {
    ops.LT: ("olt", "slt", "ult", "ult"),
    ops.LE: ("ole", "sle", "ule", "ule"),
    ops.EQ: ("oeq", "eq", "eq", "eq"),
    ops.NE: ("une", "ne", "ne", "ne"),
    ops.MAX: ("ogt", "sgt", "ugt", "ugt"),
    ops.MIN: ("olt", "slt", "ult", "ult"),
}
_INTRINSICS = {ops.FMA: "fma", ops.SQRT: "sqrt", ops.FLOOR: "floor", ops.ROUND: "roundeven"}


def elementwise(f: Function, node: Node | ir.Value, inputs: Sequence[Register]) -> Register:
    op, x = node.op, inputs[0]
    kind = node.inputs[0].dtype.kind
    if op in _INTRINSICS:
        return f.intrinsic(_INTRINSICS[op], *inputs)
    if op is LDEXP:
        return f.call(x.type, f"llvm.ldexp.{x.type.suffix}.{inputs[1].type.suffix}", *inputs)
    if op is ops.WHERE:
        return f.select(*inputs)
    if op is ops.CAST:
        return cast(f, x, node.inputs[0].dtype, node.dtype)
    if op is ops.BITCAST:
        return f.convert("bitcast", x, element_of(node.dtype))
    if op is ops.NEG:
        return f.value(x.type, f"fneg {x}") if kind == "f" else f.sub(literal(0, x.type), x)
    if op is ops.ABS:
        if kind in "ub":
            return x
        return f.intrinsic("fabs", x) if kind == "f" else f.intrinsic("abs", x, literal(0, I1))
    return binary(f, op, node.inputs[0].dtype, x, inputs[1])


def binary(f: Function, op: Op, dtype: DType, a: Register, b: Register) -> Register:
    column = _KINDS.index(dtype.kind)
    if op in ops.COMPARISONS:
        return f.compare(_TESTS[op][column], a, b)
    if op in (ops.MAX, ops.MIN):
        # A failed comparison picks `b`, so only a NaN in `a` needs a second look.
        extreme = f.select(f.compare(_TESTS[op][column], a, b), a, b)
        return f.select(f.compare("uno", a, a), a, extreme) if dtype.kind == "f" else extreme
    if op in (ops.DIV, ops.REM) and dtype.kind != "f":
        return _divide_integers(f, op, dtype, a, b)
    return f.binary(_INSTRUCTIONS[op][column], a, b)


def half_cast_rules(cpu: Machine) -> Rules:
    return half_casts.FOR_BFLOAT16 if cpu.converts_float16 else half_casts.RULES


def from_sixteen_bits(f: Function, bits: Register, dtype: DType, cpu: Machine) -> Register:
    """By the rule that row kernels use."""
    source = placeholder((), dtype)
    nodes = ordered(rewrite([Node(ops.CAST, (source,), (), float32)], half_cast_rules(cpu)))
    values = {source: bits}
    for node in nodes:
        if node.op is ops.CONST:
            values[node] = literal(node.attr, bits.type.of(element_of(node.dtype)))
        elif node is not source:
            values[node] = elementwise(f, node, [values[x] for x in node.inputs])
    return values[nodes[-1]]


def library_call(
    f: Function, name: str, wanted: Register, usual: Register, *arguments: Register
) -> Register:
    """`usual`, except in the `wanted` lanes, where the C library's function is called."""
    kind = usual.type
    result = f.variable(usual)
    with f.when(f.any(wanted), rare=True):
        cells = [f.variable(argument) for argument in arguments]
        f.call(VOID, _lane_by_lane(f, name, kind, len(cells)), *(cell.address for cell in cells))
        result.set(f.select(wanted, cells[0].get(), usual))
    return result.get()


def _lane_by_lane(f: Function, name: str, kind: Type, arity: int) -> str:
    """A helper that applies a C function in place. Out of line, it leaves the hot loop small."""
    helper_name = f"{name}.{kind.suffix}"
    if helper_name not in f.module.functions:
        cells = [Register(PTR, f"%cell{n}") for n in range(arity)]
        helper = f.module.function(helper_name, *cells)
        scalar = Type(kind.element)
        with helper.loop(0, kind.lanes or 1) as lane:
            addresses = [helper.at(cell, kind.element, lane) for cell in cells]
            arguments = [helper.load(scalar, address) for address in addresses]
            c_name = name + "f" * (kind.element == "float")
            helper.store(helper.call(scalar, c_name, *arguments), addresses[0])
    return helper_name


def _divide_integers(f: Function, op: Op, dtype: DType, a: Register, b: Register) -> Register:
    """The hardware traps on a zero divisor, and on the least integer over -1."""
    zero = literal(0, a.type)
    by_zero = f.compare("eq", b, zero)
    by_minus_one = literal(0, by_zero.type)
    if dtype.kind == "i":
        by_minus_one = f.compare("eq", b, literal(-1, a.type))
    safe = f.select(f.binary("or", by_zero, by_minus_one), literal(1, a.type), b)
    result = f.binary(_INSTRUCTIONS[op][_KINDS.index(dtype.kind)], a, safe)
    if op is ops.REM:
        return result
    return f.select(by_zero, zero, f.select(by_minus_one, f.sub(zero, a), result))


def cast(f: Function, x: Register, source: DType, target: DType) -> Register:
    element = element_of(target)
    if source == target:
        return x
    if target.kind == "b":
        return binary(f, ops.NE, source, x, literal(0, x.type))
    if source == float16:
        return f.convert("fpext", f.convert("bitcast", x, "half"), element)
    if target == float16:
        return f.convert("bitcast", f.convert("fptrunc", x, "half"), element)
    if source.kind == "f" and target.kind == "f":
        return f.convert("fpext" if target.itemsize > source.itemsize else "fptrunc", x, element)
    if target.kind == "f":
        return f.convert("sitofp" if source.kind == "i" else "uitofp", x, element)
    if source.kind == "f":
        # Out of range the result is arbitrary, as in NumPy; `freeze` keeps it a number.
        through = "i32" if target.itemsize < 4 else element
        unsigned = target.kind == "u" and through == element
        whole = f.freeze(f.convert("fptoui" if unsigned else "fptosi", x, through))
        return whole if through == element else f.convert("trunc", whole, element)
    if x.type.element == element:
        return x
    if source.kind != "b" and target.itemsize < source.itemsize:
        return f.convert("trunc", x, element)
    return f.convert("sext" if source.kind == "i" else "zext", x, element)
