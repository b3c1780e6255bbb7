"""The plain evaluator: one NumPy call for each node. Compiled kernels are tested against it."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opwright.errors import Error
from opwright.ir import dtypes, ops
from opwright.ir.build import Bounds, Transform
from opwright.ir.convolution import Role
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import Loop
from opwright.ir.node import Bundle, Node
from opwright.ir.ops import Op

Array: TypeAlias = NDArray[Any]
Inspector: TypeAlias = Callable[[Graph, Mapping[Node, Any]], None]


def evaluate(
    graph: Graph, arrays: Sequence[Array], inspect: Inspector | None = None
) -> list[Array]:
    """The graph's outputs, followed by the new values of its state.

    `inspect` sees the value of every node, for the graph and for each iteration of its loops.
    """
    values: dict[Node, Any] = dict(zip(graph.inputs, arrays, strict=True))
    with np.errstate(all="ignore"):
        for node in ordered(graph.results):
            inputs = [values[source] for source in node.inputs]
            if node.op in BUNDLES:
                values[node] = BUNDLES[node.op](node, inputs, inspect)
            elif node.op is not ops.INPUT:
                values[node] = evaluate_node(node, *inputs)
        if inspect:
            inspect(graph, values)
    return [values[node] for node in (*graph.outputs, *graph.updates.values())]


def _loop(node: Bundle, operands: list[Array], inspect: Inspector | None) -> list[Array]:
    spec: Loop = node.attr
    carried = operands[: spec.carried]
    stacked = [np.empty(y.shape, y.dtype) for y in node.results[spec.carried :]]
    for index in list(np.ndindex(spec.counts))[:: -1 if spec.reverse else 1]:
        given = [x[(*index, ...)] if spec.is_sliced(n) else x for n, x in enumerate(operands)]
        results = evaluate(spec.body, [*carried, *given[spec.carried :]], inspect)
        carried = results[: spec.carried]
        for whole, part in zip(stacked, results[spec.carried :], strict=True):
            whole[index] = part
    return [*carried, *stacked]


def evaluate_node(node: Node, *inputs: Array) -> Array:
    """One op. A view shares memory with its input wherever NumPy's would."""
    if node.op in ELEMENTWISE:
        return np.asarray(ELEMENTWISE[node.op](*inputs), node.dtype)
    return np.asarray(OTHERS[node.op](node, *inputs), node.dtype)


def out_of_bounds(bounds: Bounds, index: int) -> Error:
    if not bounds.is_index:
        return bounds.error(bounds.what, bounds.origin)
    valid = f"Valid values are {bounds.low} to {bounds.size - 1}."
    return bounds.error(f"{bounds.what} {index} is out of range. {valid}", bounds.origin)


def _mul0(a: Array, b: Array) -> Any:
    return np.where((a == 0) | (b == 0), 0, a * b)


def _divide(a: Array, b: Array) -> Any:
    return a / b if dtypes.is_inexact(a.dtype) else (a - np.fmod(a, b)) // b


def _slice(node: Node, x: Array) -> Any:
    axis, start, step = node.attr
    stop = start + step * node.shape[axis]
    return x[(slice(None),) * axis + (slice(start, stop if stop >= 0 else None, step),)]


def _pad(node: Node, x: Array) -> Array:
    axis, before = node.attr
    widths = [(0, 0)] * x.ndim
    widths[axis] = (before, node.shape[axis] - x.shape[axis] - before)
    return np.pad(x, widths)


def _window(node: Node, x: Array) -> Array:
    axis, taps, stride, dilation = node.attr
    starts = np.arange(node.shape[axis]) * stride
    found = [x.take(starts + tap * dilation, axis) for tap in range(node.shape[taps])]
    return np.concatenate(found, taps)


def _convolve(node: Node, *given: Array) -> Array:
    """One tap at a time, over a padded image."""
    slides, gives = node.attr
    arrays = dict(zip(node.attr.takes, given, strict=True))
    image, filters, output = (arrays.get(x, np.zeros(node.shape, node.dtype)) for x in Role)
    axes = list(zip(slides, image.shape[3:], filters.shape[3:], output.shape[3:], strict=True))
    widths = [(x.before, count * x.stride + taps * x.dilation) for x, _, taps, count in axes]
    padded, whole = np.pad(image, [(0, 0)] * 3 + widths), (slice(None),) * 3
    space = "xyz"[: len(slides)]
    labels = [f"ngc{space}", "goc", f"ngo{space}"]
    formula = ",".join(labels[role] for role in node.attr.takes) + "->" + labels[gives]
    for place in np.ndindex(filters.shape[3:]):
        seen = tuple(
            slice(tap * x.dilation, tap * x.dilation + count * x.stride, x.stride)
            for tap, (x, _, _, count) in zip(place, axes, strict=True)
        )
        views = padded[whole + seen], filters[whole + place], output
        views[gives][...] += np.einsum(formula, *views[:gives], *views[gives + 1 :])
    inside = tuple(slice(x.before, x.before + length) for x, length, _, _ in axes)
    found: Array = (padded[whole + inside], filters, output)[gives]
    return found


def _grouped_matmul(node: Node, a: Array, b: Array, bounds: Array) -> Array:
    groups = [slice(*pair) for pair in pairwise(bounds)]
    if node.attr:
        return np.stack([a[:, rows] @ b[rows] for rows in groups])
    return np.concatenate([a[rows] @ matrix for rows, matrix in zip(groups, b, strict=True)])


def _reduce(node: Node, x: Array) -> Any:
    combine, axes = node.attr
    return ELEMENTWISE[combine].reduce(x, axes, dtype=x.dtype, keepdims=True)


def _check_index(node: Node, index: Array) -> Array:
    bounds: Bounds = node.attr
    bad = (index < bounds.low) | (index >= bounds.size)
    if bad.any():
        raise out_of_bounds(bounds, int(index[bad][0]))
    return np.where(index < 0, index + bounds.size, index)


def _scatter(node: Node, base: Array, index: Array, updates: Array) -> Array:
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[node.attr] = index
    result = base.copy()
    ELEMENTWISE[ops.SCATTERS[node.op]].at(result, tuple(places), updates)
    return result


def _complex(real: Array, imag: Array) -> Array:
    return np.stack([real, imag], -1).view(dtypes.complex_of(real.dtype))[..., 0]


def fourier_transform(transform: Transform, x: Array, out: Array | None = None) -> Any:
    axis, inverse, length, is_real = transform
    routine: Any = ((np.fft.fft, np.fft.ifft), (np.fft.rfft, np.fft.irfft))[is_real][inverse]
    return routine(x, length, axis, "backward" if inverse else "forward", out)


def _fft(node: Node, x: Array) -> Any:
    """Once a graph has been made real, complex values are pairs on a last axis."""
    if x.dtype.kind != "c" and (node.attr.inverse or not node.attr.is_real):
        x = _complex(x[..., 0], x[..., 1])
    y = fourier_transform(node.attr, x)
    return y if y.shape == node.shape else np.stack([y.real, y.imag], -1)


def _record(node: Node, x: Array, *values: Array) -> Array:
    node.attr([values])
    return x


ELEMENTWISE: dict[Op, Any] = {
    ops.ADD: np.add,
    ops.SUB: np.subtract,
    ops.MUL: np.multiply,
    ops.MUL0: _mul0,
    ops.FMA: lambda a, b, c: a * b + c,
    ops.FMA0: lambda a, b, c: _mul0(a, b) + c,
    ops.DIV: _divide,
    ops.REM: np.fmod,
    ops.NEG: np.negative,
    ops.ABS: np.abs,
    ops.MAX: np.maximum,
    ops.MIN: np.minimum,
    ops.FLOOR: np.floor,
    ops.ROUND: np.rint,
    ops.SQRT: np.sqrt,
    ops.POW: np.power,
    ops.EXP: np.exp,
    ops.EXPM1: np.expm1,
    ops.LOG: np.log,
    ops.LOG1P: np.log1p,
    ops.SIN: np.sin,
    ops.COS: np.cos,
    ops.TANH: lambda x: np.tanh(x, dtype=np.float64),  # In float32, NumPy's reaches 1 too late.
    ops.ERF: np.vectorize(math.erf, otypes=[float]),
    ops.EXP2: np.exp2,
    ops.LOG2: np.log2,
    ops.SINH: np.sinh,
    ops.COSH: np.cosh,
    ops.ATAN2: np.arctan2,
    ops.COMPLEX: _complex,
    ops.REAL: np.real,
    ops.IMAG: np.imag,
    ops.LT: np.less,
    ops.LE: np.less_equal,
    ops.EQ: np.equal,
    ops.NE: np.not_equal,
    ops.AND: np.bitwise_and,
    ops.OR: np.bitwise_or,
    ops.XOR: np.bitwise_xor,
    ops.SHL: np.left_shift,
    ops.SHR: np.right_shift,
    ops.WHERE: np.where,
    ops.STOP_GRADIENT: np.asarray,
    ops.ALIAS: np.asarray,
    ops.OVERWRITE: lambda new, old: new,
    ops.REPLACE: lambda new, old: new,
}

OTHERS: dict[Op, Callable[..., Any]] = {
    ops.CONST: lambda node: np.full(node.shape, node.attr, node.dtype),
    ops.ARRAY: lambda node: node.attr.array,
    ops.LIVE: lambda node: node.attr.array.copy(),
    ops.IOTA: lambda node: np.arange(node.size),
    ops.CAST: lambda node, x: x.astype(node.dtype),
    ops.BITCAST: lambda node, x: x.view(node.dtype),
    ops.CHECK_INDEX: _check_index,
    ops.RESHAPE: lambda node, x: x.reshape(node.shape),
    ops.PERMUTE: lambda node, x: x.transpose(node.attr),
    ops.BROADCAST: lambda node, x: np.broadcast_to(x, node.shape),
    ops.SLICE: _slice,
    ops.PAD: _pad,
    ops.CONCAT: lambda node, *pieces: np.concatenate(pieces, node.attr),
    ops.REDUCE: _reduce,
    ops.CUMSUM: lambda node, x: np.cumsum(x, -1, x.dtype),
    ops.MATMUL: lambda node, a, b: a @ b,
    ops.WINDOW: _window,
    ops.CONVOLVE: _convolve,
    ops.GROUPED_MATMUL: _grouped_matmul,
    ops.GATHER: lambda node, table, index: np.take_along_axis(table, index, node.attr),
    **dict.fromkeys(ops.SCATTERS, _scatter),
    ops.ARGSORT: lambda node, x: np.argsort(x, node.attr, kind="stable"),
    ops.FFT: _fft,
    ops.RECORD: _record,
    ops.RESULT: lambda node, results: results[node.attr],
}

BUNDLES: dict[Op, Callable[..., list[Array]]] = {
    ops.LOOP: _loop,
    ops.CUSTOM: lambda node, inputs, inspect: inputs,
}
