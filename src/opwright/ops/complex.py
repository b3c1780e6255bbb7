"""Complex arithmetic, spelled out on real and imaginary parts."""

import math

from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import ops
from opwright.ir.node import Node, apply, make_complex, parts, where
from opwright.ops.checks import method
from opwright.runtime.context import recordable


@primitive
def _part(x: Array, which: int) -> Array:
    return wrap(parts(node_of(x))[which])


def _marked(part: Array) -> Array:
    part._has_copied_view = True
    return part


@method
@recordable
def real(x: Array) -> Array:
    return _marked(_part(x, 0)) if x.dtype.kind == "c" else x


@method
@recordable
def imag(x: Array) -> Array:
    return _marked(_part(x, 1))


@method
@primitive
def conj(x: Array) -> Array:
    """The complex conjugate."""
    node = node_of(x)
    return wrap(make_complex(parts(node)[0], -parts(node)[1]) if node.is_complex else node)


def times(a: Node, b: Node) -> Node:
    """The product of two values of any one dtype."""
    if not a.is_complex:
        return a * b
    (p, q), (r, s) = parts(a), parts(b)
    if q.is_const(0):
        return make_complex(p * r, p * s)
    return (
        make_complex(p * r, q * r) if s.is_const(0) else make_complex(p * r - q * s, p * s + q * r)
    )


def over(a: Node, b: Node) -> Node:
    if not a.is_complex:
        return a / b
    (p, q), (r, s) = parts(a), parts(b)
    if s.is_const(0):
        return make_complex(p / r, q / r)
    scale = _scale(r, s)
    r, s = r / scale, s / scale
    size = r * r + s * s
    return make_complex((p * r + q * s) / size / scale, (q * r - p * s) / size / scale)


def magnitude(z: Node) -> Node:
    if not z.is_complex:
        return abs(z)
    scale = _scale(*parts(z))
    p, q = (part / scale for part in parts(z))
    return apply(ops.SQRT, p * p + q * q) * scale


def _scale(p: Node, q: Node) -> Node:
    """Dividing by this keeps the squares from overflowing or vanishing."""
    larger = apply(ops.STOP_GRADIENT, apply(ops.MAX, abs(p), abs(q)))
    return where((larger > 0) & (larger < math.inf), larger, 1)


def exponential(z: Node) -> Node:
    if not z.is_complex:
        return apply(ops.EXP, z)
    p, q = parts(z)
    size = apply(ops.EXP, p)
    return make_complex(size * apply(ops.COS, q), size * apply(ops.SIN, q))


def same(a: Node, b: Node) -> Node:
    if not a.is_complex:
        return a.equals(b)
    (p, q), (r, s) = parts(a), parts(b)
    return p.equals(r) & q.equals(s)
