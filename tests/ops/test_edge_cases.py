"""Small inputs of the kinds that have broken other tensor compilers."""

import mmap

import numpy as np
import pytest
from helpers import assert_close, assert_equal, f32, gradient, normal

import opwright as ow

NAN, INF = np.nan, np.inf


def test_vector_tails():
    x = np.arange(60, 41, -1, dtype=np.float32)
    assert (ow.min(x), ow.argmin(x), ow.max(-x)) == (42, 18, -42)
    summary = ow.primitive(lambda x: (x.min(), x.argmin(), (-x).max(), x.sum(), x + 1))
    for length in range(1, 68):
        # NaN on both sides shows a read past either end.
        x = f32(NAN, *range(100, 100 - length, -1), NAN)[1:-1]
        expected = (x[-1], length - 1, -x[-1], x.sum(), x + 1)
        for found, right in zip(summary(x), expected, strict=True):
            assert_equal(found, right)


def test_nan_passes_through():
    a, b = f32(NAN, 2, -3), f32(1, NAN, 4)
    assert_equal(ow.maximum(a, b), [NAN, NAN, 4])
    assert_equal(ow.minimum(a, b), [NAN, NAN, -3])
    assert_equal(ow.relu(a), [NAN, 2, 0])
    assert_equal(ow.clip(a, -1, 1), [NAN, 1, -1])
    for place in range(40):
        x = normal(40, 40)
        x[place, place] = NAN
        for axis in (0, 1):
            assert_equal(ow.max(x, axis), x.max(axis))
        assert ow.argmax(x[place]) == place


def test_overflow_inside_a_function():
    x = f32(-60, -12, 12, 60)
    assert_close(ow.gelu(x, "tanh"), [0, 0, 12, 60])
    assert_close(gradient(lambda x: ow.gelu(x, "tanh"), x), [0, 0, 1, 1])
    assert_equal(ow.tanh(f32(-200, 200)), [-1, 1])
    assert_close(ow.softmax(f32(1e30, -INF, 1e30)), [0.5, 0, 0.5])
    assert_equal(ow.logsumexp(f32(-INF, -INF)), -INF)


def test_relative_accuracy_near_zero():
    expected = [3.3851375e-9, -4.5135167e-6, 2.2567583e-4]
    np.testing.assert_allclose(ow.erf(f32(3e-9, -4e-6, 2e-4)), expected, rtol=2e-7)


@pytest.mark.parametrize("sigmoid", [ow.sigmoid, lambda x: 1 / (1 + ow.exp(-x))])
@pytest.mark.parametrize("compiled", [lambda f: f, ow.jit])
def test_zero_times_infinity_in_the_chain_rule(sigmoid, compiled):
    x = f32(-120, 0, 120)
    first = ow.grad(lambda x: ow.primitive(sigmoid)(x).sum())
    assert_close(compiled(first)(x), [0, 0.25, 0])
    assert_close(compiled(ow.grad(lambda x: first(x).sum()))(x), [0, 0, 0])


def test_unselected_branch():
    def branchy(x):
        return ow.where(x > 0, ow.sqrt(x), 2 * x)

    x = f32(-4, 0, 9)
    assert_equal(branchy(x), [-8, 0, 3])
    assert_close(gradient(branchy, x), [2, 2, 1 / 6])


@pytest.mark.parametrize("hidden_by", ["column sum", "row sum", "matmul", "comparison", "update"])
def test_a_guarded_product_is_right_wherever_it_goes(hidden_by):
    x, w = np.abs(normal(130, 20)) + 1, np.ones(20, np.float32)
    x[77, 19] = -1
    slope = np.where(x > 0, 0.5 * np.sqrt(np.abs(x)), 0)

    def root(x, w):
        return ow.where(x > 0, ow.sqrt(x * w), 0)

    def by_element(x):
        return ow.grad(lambda w: root(x, w).sum())(ow.ones_like(x))

    if hidden_by == "column sum":
        assert_close(gradient(root, x, w, argnums=1), slope.sum(0))
    elif hidden_by == "row sum":
        assert_close(
            gradient(root, x, np.ones((130, 1), np.float32), argnums=1)[:, 0], slope.sum(1)
        )
    elif hidden_by == "matmul":
        assert_close(ow.jit(lambda x: by_element(x @ np.eye(20, dtype=np.float32)))(x), slope)
    elif hidden_by == "comparison":
        assert ow.jit(lambda x: by_element(x) >= 0)(x).all()
    else:
        total = ow.ones(x.shape)
        ow.jit(lambda x: total.copy_(total + by_element(x)))(x)
        assert_close(total, 1 + slope)


def test_a_real_nan_still_reaches_the_gradient():
    assert_equal(gradient(ow.sqrt, f32(-1, 0, 4)), [NAN, INF, 0.25])


def test_a_value_rounds_the_same_wherever_it_is_computed():
    x = np.full((2, 40), -1e10, np.float32)
    assert not ow.primitive(lambda x: x * 0.3 - ow.max(x * 0.3))(x).any()
    assert not ow.primitive(lambda x: x * 0.3 - ow.max(ow.stop_gradient(x) * 0.3))(x).any()
    # The backward kernel recomputes the product, and subtracts the maximum that was saved.
    slope = gradient(lambda x: ow.softmax(x * 0.3)[:, 0], x)
    assert_close(slope[0], 0.3 * (np.eye(40)[0] - 1 / 40) / 40)
    a, b = normal(2, 50)
    assert not ow.primitive(lambda a, b, c, d: a * b - c * d)(a, b, b, a).any()


def test_fully_masked_attention_row():
    q, k, v = f32(1, 1)[:, None], f32(0, 1, 2)[:, None], f32(10, 20, 60)[:, None]
    mask = np.array([[True, True, False], [False] * 3])

    def attend(q, k, v):
        return ow.attention(q, k, v, mask, scale=1.0)

    dq, dv = gradient(attend, q, k, v, argnums=(0, 2))
    assert_close(attend(q, k, v)[:, 0], [17.310586, 0])
    assert_close(dq[:, 0], [1.9661193, 0])
    assert_close(dv[:, 0], [0.26894142, 0.73105858, 0])


def test_cancellation():
    assert_close(ow.layer_norm(f32(30000, 30001, 30005)), [-0.92581911, -0.46290955, 1.3887287])


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((10**6,), 0), ((10**6, 2), 0), ((2, 10**6), 1), ((1000, 1000), None), ((16, 250_000), 1)],
)
def test_long_sums(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(ow.sum(x, axis), x.sum(axis, dtype=np.float64), rtol=2e-6)


def test_offsets_past_two_to_the_31():
    memory = mmap.mmap(-1, 2_400_000_002)
    view = np.ndarray((4, 2), np.uint8, memory, strides=(800_000_000, 1))
    view[3, 1] = 7
    assert_equal(ow.add(view, 1), [[1, 1], [1, 1], [1, 1], [1, 8]])
    assert_equal(ow.add(view.T, 1), [[1, 1, 1, 1], [1, 1, 1, 8]])
    assert_equal(ow.take(view, np.array([3]), 0), [[0, 7]])


def test_integer_division():
    a, b = np.array([-11, 11, -11, -12]), np.array([4, -4, -4, 4])
    assert_equal(ow.floor_divide(a, b), [-3, -3, 2, -3])
    assert_equal(ow.remainder(a, b), [1, -1, -3, 0])
    a, b = np.array([5, -5, -(2**63)]), np.array([0, 0, -1])
    assert_equal(ow.floor_divide(a, b), [0, 0, -(2**63)])
    assert_equal(ow.remainder(a, b), [0, 0, 0])
    assert_equal(ow.floor_divide(a, 0), [0, 0, 0])


def test_any_strides_byte_order_and_alignment():
    square = ow.primitive(lambda x: x**2 + 1)
    x = np.arange(12, dtype=np.float32).reshape(3, 4)[::-1, 3::-2]
    packed = np.zeros((3, 2), [("flag", "u1"), ("value", "f4")])
    packed["value"] = x
    for array in (x, x.astype(">f4"), packed["value"], x.view(np.recarray)):
        assert_equal(square(array), [[122, 82], [50, 26], [10, 2]])


@pytest.mark.parametrize("compiled", [lambda f: f, ow.jit])
def test_aliasing(compiled):
    def shift(x):
        x[1:] += x[:-1]

    def add(into, source):
        into += source

    for update in (compiled(shift), lambda x: compiled(add)(x[1:], x[:-1])):
        x = ow.tensor([1.0, 2, 4, 8, 16])
        update(x)
        assert_equal(x, [1, 3, 6, 12, 24])


def test_the_incoming_gradient_is_shared():
    a, r = (ow.tensor([3.0, 4], requires_grad=True) for _ in range(2))
    incoming = ow.tensor([1.0, 2])
    (ow.rms_norm(a, eps=0.0) + r).backward(incoming)
    assert_close(a.grad, [-0.090509668, 0.067882251])
    r.grad *= 2
    assert_equal(r.grad, [2, 4])
    assert_equal(incoming, [1, 2])


def test_empty_tensors():
    affine = ow.primitive(lambda x, w, b: x @ w + b)
    assert_equal(affine(normal(2, 0), normal(0, 3), f32(1, 2, 3)), [[1, 2, 3]] * 2)
    x, w = normal(0, 4), normal(4, 3)
    assert ow.matmul(x, w).shape == (0, 3)
    assert_equal(gradient(ow.matmul, x, w, argnums=1), np.zeros((4, 3)))
    assert ow.softmax(normal(3, 0)).shape == (3, 0)
    assert ow.embedding(np.zeros(0, int), w).shape == (0, 3)


def test_repeated_indices():
    table = ow.zeros((4, 2), requires_grad=True)
    ow.embedding(np.array([2, 0, 2, 2]), table).backward(np.arange(1, 9).reshape(4, 2))
    assert_equal(table.grad, [[3, 4], [0, 0], [13, 16], [0, 0]])
    assert_equal(ow.scatter_add(f32(0, 0), np.zeros(100, int), f32(1)), [100, 0])


def test_ignored_labels():
    logits, labels = f32([1, 1], [0, 2], [3, 0]), np.array([-100, 1, 1])
    assert_close(ow.cross_entropy(logits, labels, reduction="none"), [0, 0.12692801, 3.0485874])
    assert_close(ow.cross_entropy(logits, labels), 1.5877577)
    value, slope = ow.value_and_grad(ow.cross_entropy)(logits, np.full(3, -100))
    assert value == 0 and not slope.any()


def test_ties():
    x = f32(5, 2, 5, 5)
    assert_close(gradient(ow.max, x), [1 / 3, 0, 1 / 3, 1 / 3])
    assert ow.argmax(x) == 0


@pytest.mark.parametrize(
    "compiled", [ow.primitive, ow.jit, ow.checkpoint, lambda f: ow.jit(ow.checkpoint(f))]
)
def test_random_numbers_under_recomputation(compiled):
    ow.seed(0)
    op, masks = compiled(lambda x: ow.dropout(x, 0.25) ** 2), []
    for _ in range(2):
        x = ow.full(64, 3.0, requires_grad=True)
        y = op(x)
        y.sum().backward()
        assert set(y.tolist()) == {0, 16}
        assert_close(x.grad, 2 * y / 3)
        masks.append(y.tolist())
    assert masks[0] != masks[1]


def test_a_changing_float_compiles_once():
    w, seen = ow.ones(()), []

    @ow.jit
    def step(lr):
        w.copy_(w - lr * ow.minimum(2 * w, 3 * lr))

    for lr in (0.5, 0.25, 0.1, 0.05):
        step(lr)
        seen.append(w.item())
    assert_close(seen, [0.25, 0.125, 0.1, 0.0925])
    assert [len(x.traces) for x in step._traces.values()] == [1]


def test_a_very_deep_graph():
    @ow.primitive
    def deep(x):
        for _ in range(3000):
            x = x * 0.999 + 0.001
        return x

    x = np.array([0.0, 2.0])
    assert_close(deep(x), 1 + (x - 1) * 0.999**3000, 1e-12)
    assert_close(gradient(deep, x), [0.999**3000] * 2, 1e-12)
