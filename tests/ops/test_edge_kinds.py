"""The kinds of fault in `test_edge_cases.py`, across the rest of the library."""

import numpy as np
import pytest
import torch
from cases import elementwise
from helpers import assert_close, assert_equal, f32, gradient, normal

import opwright as ow

NAN, INF = np.nan, np.inf
EXTREMES = f32(-3e38, -1e20, -200, -1e-40, 0, 1e-40, 200, 1e20, 3e38)


def test_every_tail_at_every_short_stride():
    op = ow.primitive(lambda x: (x + 1, ow.stack([x, -x, x], -1), ow.flip(ow.cumsum(x))))
    for step in (-4, -1, 2, 3):
        for length in range(1, 36):
            memory = np.full(abs(step) * (length + 2), NAN, np.float32)
            x = memory[::step][1:-1]
            x[:] = range(length)
            for found, right in zip(
                op(x), (x + 1, np.stack([x, -x, x], -1), x.cumsum()[::-1]), strict=True
            ):
                assert_equal(found, right)


@pytest.mark.parametrize("width", [9, 17, 33])
@pytest.mark.parametrize("dtype", [ow.bfloat16, ow.float16, ow.int32, ow.int8, ow.bool], ids=str)
def test_a_narrowed_tail_of_one_element_leaves_its_neighbour_alone(dtype, width):
    @ow.jit
    def fill(target, x):
        target[...] = ow.where(x > 3, x, x.max(-1, keepdims=True) - x).astype(dtype)

    x = np.arange(5 * width).reshape(5, -1) % 7
    x = x if dtype.kind in "ib" else x.astype(np.float32)
    memory = np.ones(x.size + 8, dtype)
    fill(memory[: x.size].reshape(x.shape), x)
    assert_equal(memory[: x.size], np.where(x > 3, x, 6 - x).astype(dtype).ravel())
    assert_equal(memory[x.size :], np.ones(8, dtype))


@pytest.mark.parametrize(
    "op",
    [
        *(case.op for case in elementwise.CASES if len(case.shapes) == 1 and case.ours is case.op),
        *(ow.leaky_relu, ow.softplus, ow.sigmoid, ow.silu, ow.gelu, ow.tan, ow.arcsin, ow.arccos),
        *(ow.prod, ow.norm, ow.var, ow.logsumexp, ow.cumsum, ow.cumprod, ow.sort, ow.softmax),
        lambda x: ow.top_k(x, 1),
        lambda x: ow.arctan2(1, x) + ow.arctan2(x, INF) * 0,
        lambda x: ow.max_pool2d(x.reshape(1, 2, 2), 2),
        lambda x: ow.hinge_loss(x, x * 0 + 1),
        lambda x: ow.binary_cross_entropy(x, np.ones(4)),
        lambda x: ow.attention(*[x.reshape(2, 2)] * 3),
    ],
)
def test_nan_passes_through(op):
    result = op(f32(0.5, NAN, 0.25, 0.75))
    assert result.dtype == bool or np.isnan(result).any()


def test_nan_sorts_last_and_signed_zeros_tie():
    for dtype in (np.float32, np.float64, ow.bfloat16):
        x = np.array([-NAN, 0.0, INF, -0.0, NAN, -INF, 0.0], dtype)
        assert ow.argsort(x).tolist() == [5, 1, 3, 6, 2, 0, 4]
        assert ow.argsort(x, descending=True).tolist() == [0, 4, 2, 1, 3, 6, 5]
    assert ow.searchsorted(f32(1, INF, NAN), f32(NAN, INF, 2)).tolist() == [2, 1, 1]


@pytest.mark.parametrize(
    "function",
    [
        *(ow.softplus, ow.sigmoid, ow.silu, ow.gelu, ow.leaky_relu, ow.tanh, ow.erf, ow.arctan),
        lambda x: ow.gelu(x, "tanh"),
        lambda x: ow.binary_cross_entropy_with_logits(x, ow.full(9, 0.25), reduction="none"),
        lambda x: ow.focal_loss(x, x < 0, gamma=0.5, reduction="none"),
        lambda x: ow.focal_loss(
            ow.stack([x, x * 0], 1), np.zeros(9, int), gamma=0.5, reduction="none"
        ),
        lambda x: ow.binary_cross_entropy(ow.sigmoid(x), x < 0, reduction="none"),
    ],
)
def test_nothing_overflows_inside_a_function_or_its_derivatives(function):
    first = gradient(function, EXTREMES)
    second = gradient(ow.grad(lambda x: function(x).sum()), EXTREMES)
    assert np.isfinite([ow.primitive(function)(EXTREMES), first, second]).all()


def test_small_values_and_slopes_keep_their_digits():
    x = f32(3e-9, -4e-6, 2e-4)
    for name in ("sinh", "tan", "arcsin", "arctan"):
        np.testing.assert_allclose(getattr(ow, name)(x), getattr(np, name)(x.astype(float)), 3e-7)
    np.testing.assert_allclose(gradient(ow.cosh, x), np.sinh(x.astype(float)), 3e-7)
    np.testing.assert_allclose(ow.softplus(f32(-40)), np.exp(-40.0), 3e-7)
    whole = np.arange(-149, 128, dtype=np.float32)
    assert_equal(ow.log2(ow.exp2(whole)), whole)


def test_zero_times_infinity():
    assert_equal(ow.grad(ow.norm)(f32(0, 0)), [0, 0])
    assert_equal(ow.grad(lambda x: ow.norm(x, 3))(f32(0, 0)), [0, 0])
    assert_equal(ow.grad(ow.std)(f32(2, 2)), [0, 0])
    assert_equal(ow.grad(ow.prod)(f32(2, 0, 5)), [0, 10, 0])
    assert_equal(ow.hessian(ow.prod)(f32(0, 0, 5)), [[0, 5, 0], [5, 0, 0], [0, 0, 0]])
    assert_equal(gradient(ow.cumprod, f32(2, 0, 5)), [1, 12, 0])
    assert_equal(ow.grad(ow.contrastive_loss)(f32(1, 2), f32(1, 2), np.array(0)), [0, 0])
    assert_equal(gradient(lambda x: ow.arctan2(x, x), f32(0)), [0])
    assert_equal(gradient(lambda x: ow.gate_by_metric(ow.log(x), x, 0.0, 1.0), f32(0, -1)), [1, 1])
    assert ow.cross_entropy(f32([0, -INF]), f32([1, 0])) == 0


def test_cancellation_in_every_norm():
    x, expected = f32(30000, 30001, 30005), np.array([-0.92581911, -0.46290955, 1.3887287])
    assert_close(ow.group_norm(x[None], 1)[0], expected)
    assert_close(ow.batch_norm(x[:, None], training=True)[:, 0], expected)


def test_long_sums_in_every_contraction():
    x = np.full(1_000_000, 0.1, np.float32)
    ones = np.ones_like(x)
    for total in (ow.dot(x, ones), ow.einsum("i,i", x, ones), ow.norm(x, 1), ow.cumsum(x)[-1]):
        assert total == pytest.approx(100_000, rel=1e-6)
    first = np.zeros(len(x), int)
    for total in (
        ow.scatter_add(f32(0), first, x),
        ow.sparse([first, first], x, (1, 1)) @ ones[:1],
        ow.matmul(x[None], np.ones((len(x), 2), np.float32))[0, 0],
    ):
        assert total.item() == pytest.approx(100_000, rel=5e-6)


def test_empty_tensors():
    none = np.ones((0, 4), np.float32)
    for op in (
        ow.sort,
        ow.fft,
        ow.softmax,
        lambda x: ow.top_k(x, 2),
        lambda x: ow.cumsum(x, 1),
        lambda x: ow.cumprod(x, 0),
    ):
        assert op(none).shape == (0, 4)
        assert gradient(lambda x, op=op: abs(op(x)), none).shape == (0, 4)
    assert_equal(ow.einsum("ij,ik->jk", none, none), np.zeros((4, 4)))
    assert_equal(ow.attention(normal(2, 4), none, none), np.zeros((2, 4)))
    assert ow.attention(none, normal(2, 4), normal(2, 4), causal=True).shape == (0, 4)
    assert ow.roll(none, 1, 0).shape == ow.chunked(ow.exp, size=2)(none).shape == (0, 4)
    assert (
        ow.jacobian(ow.exp)(none).shape == ow.jit(ow.jacobian(ow.exp))(none).shape == (0, 4, 0, 4)
    )
    assert ow.searchsorted(f32(), f32(1)).tolist() == [0]


@pytest.mark.parametrize("compiled", [lambda f: f, ow.jit])
def test_assignment_with_repeats_overlap_and_bad_indices(compiled):
    @compiled
    def write(x, at, values):
        x[at] = values

    x = ow.tensor([1.0, 2, 4, 8])
    write(x, np.array([1, 2, 3]), x[:3])
    assert x.tolist() == [1, 1, 2, 4]
    with pytest.raises(IndexError, match="index 4"):
        write(x, np.array([0, 4, 1]), x[1:] * 9)
    write(x, x > 1.5, 0.0)
    assert x.tolist() == [1, 1, 0, 0]

    def last_wins(values):
        y = ow.zeros(3)
        y[[2, 0, -1, 2]] = values
        return (y * y).sum()

    assert compiled(ow.grad(last_wins))(f32(1, 2, 3, 4)).tolist() == [0, 4, 0, 8]


@pytest.mark.parametrize(("length", "k"), [(128, 1), (1000, 3), (1000, 7), (5003, 20)])
def test_top_k_of_long_rows_keeps_what_a_stable_sort_would(length, k):
    x = np.random.default_rng(k).integers(0, length // 3, (6, length)).astype(np.float32)
    x[1], x[2], x[3, -2:], x[4, ::400] = 1, -INF, INF, np.nan
    order = np.argsort(np.where(np.isnan(x), -INF, -x), kind="stable")[:, :k]
    kept = np.zeros_like(x)
    np.put_along_axis(kept, order, 1, 1)
    assert_equal(ow.top_k(x, k), np.where(kept, x, -INF))
    assert_equal(gradient(lambda x: ow.top_k(x.T, k, 0), x), kept)


def test_top_k_keeps_exactly_k_of_tied_values():
    x = f32([5, 2, 5, 5], [1, 1, 1, 1])
    assert_equal(ow.top_k(x, 2), [[5, -INF, 5, -INF], [1, 1, -INF, -INF]])
    assert_equal(gradient(lambda x: ow.top_k(x, 2), x), [[1, 0, 1, 0], [1, 1, 0, 0]])
    assert_equal(ow.top_k(x, 0), x - INF)
    assert_equal(ow.top_k(x, 2, 0), x)


def test_integer_powers():
    base, exponent = np.int32([[0], [1], [-1], [2], [-3]]), np.int32([0, 1, 5, 20, 129, -1, -2])
    assert_equal(ow.power(base, exponent), torch.tensor(base) ** torch.tensor(exponent))


@pytest.mark.parametrize("make", [np.array, ow.tensor, torch.tensor])
def test_batch_norm_moves_its_running_statistics_as_pytorch_does(make):
    x = normal(5, 3, 4)
    ours, theirs = ([way(f32(1, 2, 3)), way(f32(4, 5, 6))] for way in (make, torch.tensor))
    ow.batch_norm(make(x), *ours, training=True, momentum=0.3)
    torch.nn.functional.batch_norm(torch.tensor(x), *theirs, training=True, momentum=0.3)
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b)


def test_a_certain_wrong_answer_still_gets_a_gradient():
    p, target = f32(0, 1, 0, 1), f32(1, 0, 0, 1)
    assert_close(ow.grad(ow.binary_cross_entropy)(p, target) / 2.5e11, [-1, 1, 0, 0])


def test_constants_that_are_all_or_mostly_zeros():
    x = ow.tensor(normal(64, 64), requires_grad=True)
    ow.primitive(lambda x: x @ np.zeros((64, 2), np.float32))(x).sum().backward()
    assert not x.grad.any()
    shuffle = np.roll(np.eye(64, dtype=np.float32), 5, 0)
    both_sides = ow.primitive(lambda x: ow.einsum("ij,jk,kl->il", shuffle, x, shuffle.T))
    assert_equal(both_sides(x), shuffle @ x.numpy() @ shuffle.T)


def test_lists_of_tensors_and_arrays_of_widths():
    x = ow.tensor([5.0, 7.0])
    x[:] = [x[[x.argmax(), x.argmin()]][0], x[0]]
    assert x.tolist() == [7, 5]
    assert ow.pad(x, np.array([[1, 0]])).tolist() == [0, 7, 5]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-7), (np.float64, 2e-13)])
@pytest.mark.parametrize("name", ["arcsinh", "arccosh", "arctanh", "erfc", "lgamma", "digamma"])
def test_special_functions_over_their_whole_range(name, dtype, tolerance):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 601), np.linspace(0, 27, 217)])
    x = np.concatenate([sizes, -sizes[sizes < 100], [INF, NAN]]).astype(dtype)
    expected = getattr(torch, name)(torch.tensor(x).double()).numpy().astype(dtype)
    if name == "digamma":
        x, expected = x[x != 0], expected[x != 0]  # Its sign there follows that of the zero.
    floor = 2e-13 if "gamma" in name else np.finfo(dtype).tiny
    np.testing.assert_allclose(getattr(ow, name)(x), expected, tolerance, floor)
