"""A small writer of Triton source, and the spelling of each elementwise op."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from opwright.compiler.loops import ir
from opwright.compiler.loops.ir import SCALAR, Value
from opwright.compiler.schedule import kernel as k
from opwright.ir import dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.ops import Op

PASSED_AS = {
    dtypes.int32: "i32",
    dtypes.int64: "i64",
    dtypes.float32: "fp32",
    dtypes.float64: "fp64",
}

_OPERATORS = {
    ops.ADD: "+",
    ops.SUB: "-",
    ops.MUL: "*",
    ir.QUOTIENT: "//",
    ir.MODULO: "%",
    ops.SHL: "<<",
    ops.SHR: ">>",
    ops.AND: "&",
    ops.OR: "|",
    ops.XOR: "^",
    ops.LT: "<",
    ops.LE: "<=",
    ops.EQ: "==",
    ops.NE: "!=",
}
_ON_BOOLEANS = {
    **dict.fromkeys((ops.ADD, ops.MAX), "{} | {}"),
    **dict.fromkeys((ops.MUL, ops.MIN), "{} & {}"),
    ops.SUB: "{} ^ {}",
    ops.LT: "{}.to(tl.int32) < {}.to(tl.int32)",
    ops.LE: "{}.to(tl.int32) <= {}.to(tl.int32)",
}
_FUNCTIONS = {ops.FMA: "tl.fma", ops.FLOOR: "tl.floor", ops.WHERE: "tl.where", ops.EXP2: "tl.exp2"}
COMBINERS = {ops.ADD: "add", ops.MAX: "greater", ops.MIN: "lesser"}


class Writer:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth, self._count = 1, 0

    def do(self, statement: str) -> None:
        self._lines.append("    " * self._depth + statement)

    def let(self, expression: str, stem: str = "v") -> str:
        self._count += 1
        self.do(f"{stem}{self._count} = {expression}")
        return f"{stem}{self._count}"

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.do(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def function(self, name: str, parameters: Sequence[str]) -> str:
        return "\n".join([f"def {name}({', '.join(parameters)}):", *self._lines, ""])


def type_of(dtype: DType) -> str:
    return "tl.int1" if dtype == dtypes.boolean else f"tl.{dtype.name}"


def pointer_to(dtype: DType) -> str:
    family = {"f": "fp", "u": "u", "V": "bf"}.get(dtype.kind, "i")
    return f"*{family}{8 * dtype.itemsize}"


def literal(value: float, dtype: DType, shape: str = "()") -> str:
    if dtypes.kind(dtype) != "f":
        return f"tl.full({shape}, {int(value)}, {type_of(dtype)})"
    if dtype not in dtypes.HALF_FLOATS and math.isfinite(value) and repr(float(value)) != "-0.0":
        return f"tl.full({shape}, {float(value)!r}, {type_of(dtype)})"
    bits = np.array(value, dtype).view(f"i{dtype.itemsize}")
    return bitcast(literal(int(bits), bits.dtype, shape), dtype)


def flag(condition: str) -> str:
    """The interpreter would spread a single comparison over a block in its operands' dtype."""
    true, false = (literal(x, dtypes.boolean) for x in (True, False))
    return f"tl.where({condition}, {true}, {false})"


def parameter(name: str, dtype: DType) -> str:
    """One of a dtype that is not in `PASSED_AS` comes as its bits, in an int64."""
    if dtype in PASSED_AS:
        return name
    return (
        f"{name} != 0"
        if dtype.kind == "b"
        else bitcast(f"{name}.to(tl.int{8 * dtype.itemsize})", dtype)
    )


def bitcast(x: str, dtype: DType) -> str:
    return f"{x}.to({type_of(dtype)}, bitcast=True)"


def cast(x: str, source: DType, target: DType) -> str:
    if target == dtypes.boolean:
        return f"{x} != 0"
    if dtypes.bfloat16 in (source, target):
        return f"{'to' if source == dtypes.float32 else 'from'}_bfloat16({x})"
    if source.kind == "f" and target.kind in "iu" and target.itemsize < 4:
        x += ".to(tl.int32)"  # Out of range it then wraps, as in NumPy.
    return f"{x}.to({type_of(target)})"


def elementwise(w: Writer, node: Value, inputs: Sequence[str]) -> str:
    op, dtype, x = node.op, node.inputs[0].dtype, inputs[0]
    if dtype == dtypes.boolean and op in _ON_BOOLEANS:
        return _ON_BOOLEANS[op].format(*inputs)
    if op in _OPERATORS:
        return f" {_OPERATORS[op]} ".join(_with_plain_numbers(node, inputs))
    if op in _FUNCTIONS:
        return f"{_FUNCTIONS[op]}({', '.join(_with_plain_numbers(node, inputs))})"
    if op in (ops.MAX, ops.MIN) and dtype == dtypes.float32:
        return f"tl.{op.name}imum({x}, {inputs[1]}, tl.PropagateNan.ALL)"
    if op in (ops.MAX, ops.MIN):
        takes_first = f"{x} {'>' if op is ops.MAX else '<'} {inputs[1]}"
        is_nan = flag(f"{x} != {x}") if node.inputs[0].axes == SCALAR else f"({x} != {x})"
        keeps_nan = f"({takes_first}) | {is_nan}" if node.is_float else takes_first
        return f"tl.where({keeps_nan}, {x}, {inputs[1]})"
    if op in (ops.MUL0, ops.FMA0):
        # Always guarded: the host would have to wait to learn that a kernel must run again.
        return f"{op.name}({', '.join(inputs)})"
    # Plain `/` and `tl.sqrt` are approximate in float32.
    is_single = dtype == dtypes.float32
    match op:
        case ops.CAST:
            return cast(x, dtype, node.dtype)
        case ops.BITCAST:
            return bitcast(x, node.dtype)
        case ops.NEG:  # Some versions negate as 0 - x, which has no negative zero.
            return f"{x} * {literal(-1, dtype)}" if node.is_float else f"{literal(0, dtype)} - {x}"
        case ops.ABS:
            return x if dtype.kind in "ub" else f"tl.abs({x})"
        case ops.SQRT:
            return f"tl.sqrt_rn({x})" if is_single else f"tl.sqrt({x})"
        case ops.DIV if node.is_float:
            return f"tl.div_rn({x}, {inputs[1]})" if is_single else f"{x} / {inputs[1]}"
        case ops.REM if node.is_float:
            return f"libdevice.fmod({x}, {inputs[1]})"
        case k.LIBRARY:
            wanted, usual, *arguments = inputs
            return f"tl.where({wanted}, libdevice.{node.attr}({', '.join(arguments)}), {usual})"
    assert op in (ops.DIV, ops.REM), f"{op} should have been expanded"
    return _integer_division(w, node, x, inputs[1])


def _with_plain_numbers(node: Value, inputs: Sequence[str]) -> list[str]:
    """Triton takes a bare number for an int32 or a float32, and needs a tensor beside it."""

    def is_plain(x: Value) -> bool:
        is_number = x.op is ops.CONST and x.axes == SCALAR
        if not is_number or x.dtype not in (dtypes.int32, dtypes.int64, dtypes.float32):
            return False
        return bool(1e-30 < abs(x.attr) < 2**31 or repr(x.attr) in ("0", "0.0"))

    if all(x.op is ops.CONST for x in node.inputs[node.op is ops.WHERE :]):
        return list(inputs)
    pairs = zip(node.inputs, inputs, strict=True)
    return [
        repr((float if x.is_float else int)(x.attr)) if is_plain(x) else name for x, name in pairs
    ]


def _integer_division(w: Writer, node: Value, a: str, b: str) -> str:
    """A zero divisor gives 0, and the least integer over -1 wraps."""
    sign, divisor = "//" if node.op is ops.DIV else "%", node.inputs[1]
    if divisor.op is ops.CONST and divisor.attr > 0:
        return f"{a} {sign} {b}"
    zero, one = (literal(n, node.dtype) for n in (0, 1))
    is_odd = w.let(f"({b} == 0) | ({b} == -1)" if node.dtype.kind == "i" else f"{b} == 0")
    usual = w.let(f"{a} {sign} tl.where({is_odd}, {one}, {b})")
    return f"tl.where({is_odd}, {f'{a} * {b}' if node.op is ops.DIV else zero}, {usual})"


def reduced(w: Writer, combine: Op, dtype: DType, x: str, axis: int) -> str:
    """The axis stays, with length 1."""

    def reduce(values: str) -> str:
        return w.let(f"tl.reduce({values}, {axis}, {COMBINERS[combine]}, keep_dims=True)")

    if dtype.itemsize < 4:
        return w.let(cast(reduce(f"{x}.to(tl.int32)"), dtypes.int32, dtype))
    if combine is ops.ADD or dtype.kind != "f":
        return reduce(x)
    return w.let(f"{'greatest' if combine is ops.MAX else 'least'}({x}, {axis})")
