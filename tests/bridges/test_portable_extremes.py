"""The portable path against NumPy and SciPy, at the ends of each dtype and on bad indices."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import scipy.special
import torch
from helpers import assert_equal

import opwright as ow
from opwright.ir import build, ops
from opwright.ir.graph import Graph
from opwright.ir.node import apply, placeholder
from opwright.runtime.array_libraries import library_of
from opwright.runtime.operation import Operation

LIBRARIES = {"jax": jnp.ones, "mlx": mx.ones, "torch": torch.ones}
each_library = pytest.mark.parametrize("library", LIBRARIES)

UNARY = {
    getattr(ops, name.upper()): getattr(np, name)
    for name in (
        *("floor", "round", "sqrt", "exp", "expm1", "exp2", "log", "log1p", "log2"),
        *("sin", "cos", "tanh", "sinh", "cosh"),
    )
} | {ops.ERF: scipy.special.erf}
BINARY = {ops.MAX: np.maximum, ops.MIN: np.minimum, ops.LT: np.less, ops.REM: np.fmod}
ON_FLOATS = {ops.DIV: np.divide, ops.POW: np.power, ops.ATAN2: np.arctan2}


def run(library, nodes_of, *arrays):
    bridge = library_of(LIBRARIES[library](1))
    inputs = [placeholder(x.shape, x.dtype) for x in arrays]
    operation = Operation(Graph(tuple(inputs), tuple(nodes_of(*inputs))))

    def call(*given):
        return bridge.call(operation, given)

    with ow.portable(), jax.enable_x64(True):
        results = (jax.jit(call) if library == "jax" else call)(*map(bridge.from_numpy, arrays))
    return [np.array(bridge.to_numpy(y)) for y in results]


def pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


@each_library
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats(library, dtype):
    info = np.finfo(dtype)
    sizes = [0, info.tiny, 1e-30, 1e-9, 88.5, 89.2, 127.5, 709.5, 710.2, 1e9, info.max, np.inf]
    sizes += [0.5, 1, 2.5, *np.geomspace(1e-3, 1e3, 40)]
    x = np.array([*sizes, *np.negative(sizes), np.nan], dtype)
    a, b = pairs(x)
    binary, rows = BINARY | ON_FLOATS, np.stack([a, b], -1)

    def nodes_of(x, a, b, rows):
        yield from (apply(op, x) for op in UNARY)
        yield from (apply(op, a, b) for op in binary)
        yield from (build.reduce(rows, op, [1]) for op in (ops.MAX, ops.MIN))

    found = run(library, nodes_of, x, a, b, rows)
    with np.errstate(all="ignore"):
        expected = [f(x.astype(float)) for f in UNARY.values()]
        expected += [f(a.astype(float), b.astype(float)) for f in binary.values()]
        expected += [f(rows, 1, keepdims=True) for f in (np.max, np.min)]
        for op, ours, theirs in zip([*UNARY, *binary, max, min], found, expected, strict=True):
            limits = {"rtol": 4 * info.eps, "atol": info.tiny, "err_msg": str(op)}
            np.testing.assert_allclose(ours, theirs.astype(ours.dtype), **limits)


@each_library
@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"])
def test_integers(library, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 1, -7, -3, -1, 0, 1, 3, 7, high // 2 + 1, high - 1, high]
    a, b = pairs(np.array([x for x in values if x >= low], dtype))
    rows = np.stack([a, b], -1)

    def nodes_of(a, b, rows):
        yield from (apply(op, a, b) for op in (*BINARY, ops.DIV))
        yield from (build.reduce(rows, op, [1]) for op in (ops.MAX, ops.MIN))
        yield build.argsort(a, 0)

    with np.errstate(all="ignore"):
        expected = [*(f(a, b) for f in BINARY.values()), (a - np.fmod(a, b)) // b]
    expected += [*(f(rows, 1, keepdims=True) for f in (np.max, np.min)), a.argsort(kind="stable")]
    for ours, theirs in zip(run(library, nodes_of, a, b, rows), expected, strict=True):
        assert_equal(ours, theirs)


@each_library
def test_booleans_scatter_as_or(library):
    given = np.array([True, False, False]), np.array([0, 1, 1]), np.ones(3, bool)
    (found,) = run(library, lambda *x: [build.scatter_add(*x, 0)], *given)
    assert found.tolist() == [True, True, False]


def test_the_most_negative_integer_divides_in_mlx():
    assert ow.floor_divide(mx.array([-128], mx.int8), 3).tolist() == [-43]


def test_a_bad_index_under_mlxs_compile_gives_no_number():
    good, bad = mx.array([0, 2]), mx.array([0, 7])
    take = mx.compile(lambda table, index: ow.take(table, index, 0))
    floats, integers = mx.array([1.0, 2.0, 3.0]), mx.array([5, 6, 2**31 - 1])
    assert np.isnan(take(floats, bad)).all()
    with pytest.raises(RuntimeError, match="LU factorization failed"):
        mx.eval(take(integers, bad))
    assert take(floats, good).tolist() == [1, 3] and take(integers, good).tolist() == [5, 2**31 - 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*", "ignore::torch.jit.TracerWarning")
def test_a_bad_index_raises_in_a_portable_trace_of_pytorch():
    table = torch.arange(3.0)
    with ow.portable():
        take = torch.jit.trace(lambda x, index: ow.take(x, index, 0), (table, torch.tensor([1])))
    assert take(table, torch.tensor([2])).tolist() == [2]
    with pytest.raises(RuntimeError, match="out of"):
        take(table, torch.tensor([7]))
