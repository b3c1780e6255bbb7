"""Bit casts, 8-bit floats, scatters that keep an extreme, and special functions at their edges."""

import itertools
import math

import jax.numpy as jnp
import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch

import opwright as ow

NUMBERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
NUMBERS += ["float16", ml_dtypes.bfloat16, "float32", "float64"]
FORMATS = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"]
EDGES = [0.0, -0.0, 1e-45, 1e-39, 1.0, -1.5, 3.4e38, math.inf, -math.inf, math.nan]


def exactly(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def wholly_fused(function):
    return ow.from_torch(function, fullgraph=True)


@pytest.mark.parametrize("source", NUMBERS)
def test_a_bit_cast_is_numpys_view(source):
    x = np.random.default_rng(0).integers(0, 256, (3, 40), np.uint8).view(source)
    found = ow.primitive(lambda x: [ow.bitcast(x, dtype) for dtype in NUMBERS])(x)
    for y, dtype in zip(found, NUMBERS, strict=True):
        assert (y.dtype, y.shape, y.tobytes()) == (dtype, x.view(dtype).shape, x.tobytes())


def test_a_bit_cast_sees_a_16_bit_value_as_it_would_be_stored():
    x = np.linspace(-3, 3, 50).astype("float16")
    found = ow.primitive(lambda x: ow.bitcast(x * x, "int16"))(x)
    np.testing.assert_array_equal(found, (x * x).view("int16"))


@pytest.mark.parametrize("convert", [torch.tensor, jnp.asarray])
def test_other_libraries_run_both_as_their_own_ops(convert):
    def both(x):
        index = ow.arange(6) % 2
        return ow.bitcast(x, "int16"), ow.scatter_reduce(x[:2], index, x, reduce="min")

    x = np.array([3, -1, 2, -7.5, 9, 4], "f")
    with ow.portable():
        bits, least = ow.primitive(both)(convert(x))
    assert (bits.tolist(), least.tolist()) == (x.view("int16").tolist(), [2, -7.5])


@pytest.mark.parametrize("name", FORMATS)
def test_rounding_to_eight_bits(name):
    x = np.arange(1 << 16, dtype="uint16").view("float16").astype("f")
    dtype = getattr(ml_dtypes, f"float8_{name}")
    greatest = float(ml_dtypes.finfo(dtype).max)
    with np.errstate(invalid="ignore"):
        expected = x.clip(-greatest, greatest).astype(dtype).astype("f")
    np.testing.assert_array_equal(ow.round_float8(x, name), expected)


@pytest.mark.parametrize("name", FORMATS)
def test_pytorchs_casts_to_eight_bits_round_values_and_gradients(name):
    dtype = getattr(torch, f"float8_{name}")
    values = torch.cat([torch.tensor(EDGES), torch.linspace(-9, 12, 90).exp()])

    def outcome(compile_with):
        x = values.clone().requires_grad_()
        small, y = compile_with(lambda x: ((q := x.to(dtype).view(10, 10).T), q.float() * 1.1))(x)
        (slope,) = torch.autograd.grad(y, x, torch.linspace(0, 3, 100).view(10, 10))
        assert (small.dtype, small.stride()) == (dtype, (1, 10))
        return small.float(), y, y.signbit() | y.isnan(), slope

    exactly(outcome(wholly_fused), outcome(lambda function: function))


def test_other_ops_on_eight_bits_are_left_to_pytorch():
    def code(x):
        small = (x * 2).to(torch.float8_e5m2)
        return small.view(torch.uint8) + 1, torch.cat([small, small]).float() + 1

    x = torch.randn(9)
    exactly(ow.from_torch(code)(x), code(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pytorchs_ops_on_bits(dtype):
    def code(a, b):
        return a.nextafter(b), *a.frexp(), a.signbit(), b.copysign(a), a.view(torch.uint8)

    limits = torch.finfo(dtype)
    edges = [*EDGES, limits.max, -limits.max / 3, limits.tiny, limits.tiny / 3]
    a, b = torch.tensor(list(itertools.product(edges, edges)), dtype=dtype).T.contiguous()
    exactly(wholly_fused(code)(a, b), code(a, b))


@pytest.mark.parametrize("dtype", [*NUMBERS, "bool"])
@pytest.mark.parametrize(("how", "combine"), [("max", np.maximum), ("min", np.minimum)])
def test_a_scatter_keeps_the_extreme_of_any_dtype(dtype, how, combine):
    random = np.random.default_rng(0)
    raw = random.integers(0, 2 if dtype == "bool" else 256, (300, 24), np.uint8).view(dtype)
    x, index, updates = raw[:100], random.integers(0, 100, 200), raw[100:]
    expected = x.copy()
    with np.errstate(invalid="ignore"):
        combine.at(expected, index, updates)
        found = ow.scatter_reduce(x, index, updates, reduce=how)
        assert ((found == expected) | ((found != found) & (expected != expected))).all()


@pytest.mark.parametrize("include_self", [True, False])
def test_ties_in_a_scatter_share_the_gradient_as_in_pytorch(include_self):
    def code(x, new):
        index = torch.tensor([0, 0, 1, 1, 2])
        return x.scatter_reduce(0, index, new, "amax", include_self=include_self)

    def gradients(function):
        given = [torch.tensor(x, requires_grad=True) for x in ([0.0, 0, 5, 1], [0.0, -1, 2, 2, 3])]
        return torch.autograd.grad(function(*given), given, torch.tensor([1.0, 2, 3, 4]))

    exactly(gradients(wholly_fused(code)), gradients(code))


def test_topk_gives_positions_with_ties_in_their_order():
    x = np.array([[1, 5, 5, 0], [2, 2, 2, 3]], "f")
    assert ow.topk(x, 2)[1].tolist() == [[1, 2], [3, 0]]
    assert [y.tolist() for y in ow.topk(x, 1, 0, largest=False)] == [[[1, 2, 2, 0]], [[0, 1, 1, 0]]]


def within_ulps(found, exact, points, count):
    with mpmath.workdps(60):
        expected = np.array([float(exact(mpmath.mpf(float(x)))) for x in points])
    np.testing.assert_allclose(found, expected, rtol=count * np.finfo(points.dtype).eps)


@pytest.mark.parametrize(("dtype", "ulps"), [("float32", 1), ("float64", 64)])
def test_inverse_error_function_and_polygamma(dtype, ulps):
    near_one = 1 - np.geomspace(np.finfo(dtype).eps, 0.9, 40)
    x = np.concatenate([near_one, -np.geomspace(1e-30, 0.5, 40)]).astype(dtype)
    within_ulps(ow.erfinv(x), mpmath.erfinv, x, ulps)
    edges = ow.erfinv(np.array([0, 1, -1, 2, np.nan], dtype))
    np.testing.assert_array_equal(edges, [0, np.inf, -np.inf, np.nan, np.nan])
    x = np.concatenate([np.geomspace(1e-2, 1e3, 30), [-0.3, -7.75, -100.2]]).astype(dtype)
    for order in (1, 2, 7):
        within_ulps(ow.polygamma(order, x), lambda x, n=order: mpmath.psi(n, x), x, ulps)


def test_normal_quantiles_far_in_the_tail():
    p = torch.tensor([0, 1e-300, 1e-20, 0.3, 0.5, 1 - 1e-12, 1, 1.1], dtype=torch.float64)
    found = wholly_fused(torch.special.ndtri)(p)
    torch.testing.assert_close(found, torch.special.ndtri(p), rtol=1e-13, atol=0, equal_nan=True)


def test_a_bad_index_raises_even_if_nothing_reads_its_result():
    unread = ow.primitive(lambda x, index: (ow.take(x, index), x + 1)[1])
    with pytest.raises(IndexError, match="7 is out of range"):
        unread(np.ones(3, "f"), np.array([7]))
