"""One value in a graph, and the constructors of elementwise values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from opwright.errors import Origin
from opwright.ir import dtypes, ops
from opwright.ir.dtypes import DType, Scalar
from opwright.ir.ops import Op

Shape: TypeAlias = tuple[int, ...]

_serials = itertools.count()


class Node:
    """An op applied to earlier nodes. Nodes compare by identity and never change their meaning.

    `serial` grows with each node made, so sorting by it puts inputs before their users.
    """

    __slots__ = ("attr", "dtype", "inputs", "op", "origin", "serial", "shape", "size")

    def __init__(
        self,
        op: Op,
        inputs: tuple[Node, ...],
        shape: Shape,
        dtype: DType,
        attr: Any = None,
        origin: Origin | None = None,
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.shape = shape
        self.size = math.prod(shape) if shape else 1
        self.dtype = dtype
        self.attr = attr
        self.origin = origin
        self.serial = next(_serials)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return dtypes.kind(self.dtype) == "f"

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def is_inexact(self) -> bool:
        return dtypes.is_inexact(self.dtype)

    def is_const(self, value: Scalar) -> bool:
        return self.op is ops.CONST and self.attr == value

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        return Node(self.op, tuple(inputs), self.shape, self.dtype, self.attr, self.origin)

    def key(self, inputs: Sequence[Node]) -> Hashable:
        """Equal for nodes that would compute the same value from `inputs`."""
        if self.op is ops.INPUT:
            return self
        if self.op.commutative and inputs[0].serial > inputs[1].serial:
            inputs = inputs[::-1]
        # As text, -0.0 differs from 0.0 and NaN equals itself.
        attr = repr(self.attr) if self.op is ops.CONST else self.attr
        return (self.op, attr, self.shape, self.dtype, *inputs)

    def like(self, value: Operand) -> Node:
        """`value` if it is a node, else a constant with this node's shape and dtype."""
        return value if isinstance(value, Node) else const(value, self.dtype, self.shape)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Operand) -> Node:
        return apply(ops.ADD, self, other)

    def __radd__(self, other: Scalar) -> Node:
        return apply(ops.ADD, other, self)

    def __sub__(self, other: Operand) -> Node:
        return apply(ops.SUB, self, other)

    def __rsub__(self, other: Scalar) -> Node:
        return apply(ops.SUB, other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply(ops.MUL, self, other)

    def __rmul__(self, other: Scalar) -> Node:
        return apply(ops.MUL, other, self)

    def __truediv__(self, other: Operand) -> Node:
        return apply(ops.DIV, self, other)

    def __rtruediv__(self, other: Scalar) -> Node:
        return apply(ops.DIV, other, self)

    def __neg__(self) -> Node:
        return apply(ops.NEG, self)

    def __abs__(self) -> Node:
        return apply(ops.ABS, self)

    def __lt__(self, other: Operand) -> Node:
        return apply(ops.LT, self, other)

    def __le__(self, other: Operand) -> Node:
        return apply(ops.LE, self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply(ops.LT, other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply(ops.LE, other, self)

    def equals(self, other: Operand) -> Node:
        return apply(ops.EQ, self, other)

    def differs(self, other: Operand) -> Node:
        return apply(ops.NE, self, other)

    def __and__(self, other: Operand) -> Node:
        return apply(ops.AND, self, other)

    def __or__(self, other: Operand) -> Node:
        return apply(ops.OR, self, other)

    def __xor__(self, other: Operand) -> Node:
        return apply(ops.XOR, self, other)

    def __lshift__(self, other: Operand) -> Node:
        return apply(ops.SHL, self, other)

    def __rshift__(self, other: Operand) -> Node:
        return apply(ops.SHR, self, other)


Operand: TypeAlias = Node | Scalar


class Bundle(Node):
    """An op with several results. It has no value of its own, and only its `results` use it."""

    __slots__ = ("results",)

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Node],
        forms: Sequence[tuple[Shape, DType]],
        attr: Any,
        origin: Origin | None = None,
    ) -> None:
        super().__init__(op, tuple(inputs), (), dtypes.float32, attr, origin)
        self.results: tuple[Node, ...] = tuple(
            _Result(ops.RESULT, (self,), shape, dtype, n, origin)
            for n, (shape, dtype) in enumerate(forms)
        )

    def with_inputs(self, inputs: Sequence[Node]) -> Bundle:
        forms = [(result.shape, result.dtype) for result in self.results]
        return Bundle(self.op, inputs, forms, self.attr, self.origin)


class _Result(Node):
    __slots__ = ()

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        (bundle,) = inputs
        assert isinstance(bundle, Bundle)
        return bundle.results[int(self.attr)]


def next_serial() -> int:
    """Greater than that of every node made so far."""
    return next(_serials)


def placeholder(shape: Shape, dtype: DType) -> Node:
    return Node(ops.INPUT, (), shape, dtype)


def const(value: Scalar, dtype: DType, shape: Shape = ()) -> Node:
    return Node(ops.CONST, (), shape, dtype, dtypes.as_scalar(value, dtype))


def apply(op: Op, *operands: Operand) -> Node:
    """An elementwise op. Python numbers take the shape and dtype of the node beside them."""
    model = next(operand for operand in operands if isinstance(operand, Node))
    dtype = dtypes.boolean if op in ops.COMPARISONS else model.dtype
    return Node(op, tuple([model.like(operand) for operand in operands]), model.shape, dtype)


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    model = if_true if isinstance(if_true, Node) else if_false
    assert isinstance(model, Node), "one branch must give the dtype"
    inputs = (condition, model.like(if_true), model.like(if_false))
    return Node(ops.WHERE, inputs, model.shape, model.dtype)


def cast(x: Node, dtype: DType) -> Node:
    """A cast to a 16-bit float only renames the value, until that is stored. See `rounded`."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "c":
        real, imag = (cast(part, dtypes.real_of(dtype)) for part in parts(x))
        return make_complex(real, imag if x.is_complex else real.like(0))
    if x.is_complex:
        real, imag = parts(x)
        return real.differs(0) | imag.differs(0) if dtype.kind == "b" else cast(real, dtype)
    return Node(ops.CAST, (x,), x.shape, dtype)


def rounded(x: Node, dtype: DType) -> Node:
    """A cast whose value is exactly what memory of that dtype would hold."""
    if dtype not in dtypes.HALF_FLOATS:
        return cast(x, dtype)
    return Node(ops.CAST, (parts(x)[0],), x.shape, dtype, True)


def make_complex(real: Node, imag: Node) -> Node:
    assert real.dtype == imag.dtype == dtypes.real_of(dtypes.complex_of(real.dtype))
    return Node(ops.COMPLEX, (real, imag), real.shape, dtypes.complex_of(real.dtype))


def parts(x: Node) -> tuple[Node, Node]:
    """The real and the imaginary part of any value."""
    if not x.is_complex:
        return x, x.like(0)
    if x.op is ops.COMPLEX:
        return x.inputs[0], x.inputs[1]
    dtype = dtypes.real_of(x.dtype)
    if x.op is ops.CONST:
        imag = 0 if isinstance(x.attr, int) else x.attr.imag  # A symbolic size stays one.
        return const(x.attr.real, dtype, x.shape), const(imag, dtype, x.shape)
    return Node(ops.REAL, (x,), x.shape, dtype), Node(ops.IMAG, (x,), x.shape, dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    return Node(ops.BITCAST, (x,), x.shape, dtype)
