"""What can be counted: kernels, bytes moved, arena size and compiles."""

import numpy as np
import pytest
from helpers import assert_close, normal

import opwright as ow
from opwright.clifford import fused_gelu_sgp_norm_3d

ROWS, WIDTH = 1024, 256
MATRIX = 4 * ROWS * WIDTH


def zeros(*shape):
    return np.zeros(shape, np.float32)


def assert_one_sweep_each_way(op, *args, forward, backward):
    """`forward` and `backward` are the bytes that must be moved, in units of MATRIX."""
    kernels = ow.explain(op, *args, backward=True).kernels
    for phase, least in (("forward", forward * MATRIX), ("backward", backward * MATRIX)):
        sweep, *small = sorted((k.bytes for k in kernels if k.phase == phase), reverse=True)
        assert least <= sweep <= 1.05 * least, phase
        assert sum(small) <= 0.03 * least, phase


@ow.primitive
def snake(x, alpha, *, eps=1e-9):
    return x + ow.sin(alpha * x) ** 2 / (alpha + eps)


def test_the_3d_product_is_one_sweep_each_way():
    x = zeros(8, ROWS, WIDTH)
    assert_one_sweep_each_way(
        fused_gelu_sgp_norm_3d, x, x.copy(), zeros(WIDTH, 20), forward=24, backward=40
    )


@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (16, ROWS // 16, WIDTH)])
def test_layer_norm_softmax_and_snake_are_one_sweep_each_way(shape):
    x, w = zeros(*shape), zeros(WIDTH)
    assert_one_sweep_each_way(ow.layer_norm, x, w, w, forward=2, backward=3)
    assert_one_sweep_each_way(ow.fused_add_norm, x, x, w, w, forward=3, backward=5)
    assert_one_sweep_each_way(ow.softmax, x, forward=2, backward=3)
    assert_one_sweep_each_way(snake, x, w, forward=2, backward=3)


def by_unstack(x):
    a, b, c, d = ow.unstack(x)
    gate, scale = ow.sigmoid(a), ow.rsqrt(ow.mean(a * a + b * b + c * c + d * d, -1, keepdims=True))
    return ow.stack([part * gate * scale for part in (a, b, c, d)])


def by_split(x):
    parts = ow.split(x, 4)
    scale = ow.rsqrt(ow.mean(sum(part * part for part in parts), -1, keepdims=True))
    return ow.concat(parts) * ow.sigmoid(parts[0]) * scale


def by_slices(x):
    scale = ow.rsqrt(ow.mean(x[0] ** 2 + (x[1:3] ** 2).sum(0) + x[-1] ** 2, -1, keepdims=True))
    return ow.concat([x[:1] * ow.sigmoid(x[:1]), x[1:] * ow.sigmoid(x[0])]) * scale


def by_a_small_sum(x):
    return x * ow.sigmoid(x[:1]) * ow.rsqrt(ow.mean((x * x).sum(0), -1, keepdims=True))


def by_one_mean(x):
    return x * ow.sigmoid(x[0]) * ow.rsqrt(4 * ow.mean(x * x, (0, 2), keepdims=True))


@pytest.mark.parametrize("spelling", [by_unstack, by_split, by_slices, by_a_small_sum, by_one_mean])
def test_every_spelling_of_a_short_axis_fuses(spelling):
    op = ow.primitive(spelling)
    assert_one_sweep_each_way(op, zeros(4, ROWS, WIDTH), forward=8, backward=12)
    x = normal(4, 9, 20)
    assert_close(op(x), x / (1 + np.exp(-x[0])) / np.sqrt((x * x).sum(0).mean(-1, keepdims=True)))


def test_halves_taps_and_groups_fuse():
    @ow.primitive
    def rotate(x):
        a, b = ow.split(ow.rms_norm(x), 2, -1)
        return ow.concat([0.6 * a - 0.8 * b, 0.8 * a + 0.6 * b], -1)

    @ow.primitive
    def gated(x):
        a, b = ow.split(x, 2, -1)
        return ow.silu(a) * b

    @ow.primitive
    def convolve(x, taps):
        padded = ow.pad(x, ((0, 0), (2, 0), (0, 0)))
        return sum(padded[:, k : k + x.shape[1]] * taps[..., k, None] for k in range(3))

    @ow.primitive
    def group_norm(x, gain):
        return ow.layer_norm(x.reshape(len(x), 4, -1)).reshape(x.shape) * gain[:, None]

    x = zeros(16, ROWS // 16, WIDTH)
    assert_one_sweep_each_way(rotate, x, forward=2, backward=3)
    assert_one_sweep_each_way(gated, x, forward=1.5, backward=2.5)
    assert_one_sweep_each_way(convolve, x, zeros(16, ROWS // 16, 3), forward=2, backward=3)
    y = normal(3, 40)
    a, b = np.split(y / np.sqrt((y * y).mean(1, keepdims=True)), 2, 1)
    assert_close(rotate(y), np.hstack([0.6 * a - 0.8 * b, 0.8 * a + 0.6 * b]))
    assert len(ow.explain(group_norm, x, zeros(ROWS // 16)).kernels) == 1


def test_bias_activation_and_residual_are_the_matmuls_epilogue():
    layer = ow.primitive(lambda x, w, b: x + ow.gelu(ow.linear(x, w, b)))
    report = ow.explain(layer, zeros(4, 64, 128), zeros(128, 128), zeros(128))
    (kernel,) = report.kernels
    assert report.arena_bytes == 0
    assert 1 < kernel.flops / (2 * 256 * 128 * 128) < 1.05


def test_heads_are_split_and_joined_without_copies():
    @ow.primitive
    def mix(x, w):
        heads = x.reshape(2, 64, 4, 32).swapaxes(1, 2)
        return (heads @ heads.swapaxes(2, 3) @ heads).swapaxes(1, 2).reshape(x.shape) @ w

    report = ow.explain(mix, zeros(2, 64, 128), zeros(128, 128))
    assert [kernel.kind.split()[0] for kernel in report.kernels] == ["matmul"] * 3


def test_the_arena_is_reused():
    @ow.primitive
    def chain(x, w):
        for _ in range(20):
            x = ow.tanh(x @ w)
        return x

    assert ow.explain(chain, zeros(ROWS, WIDTH), zeros(WIDTH, WIDTH)).arena_bytes == 2 * MATRIX


def test_no_gradient_is_computed_for_an_input_that_needs_none():
    x, w = ow.zeros((64, 32)), ow.zeros((32, 16), requires_grad=True)
    assert len(ow.explain(ow.matmul, x, w, backward=True).kernels) == 2


@pytest.mark.parametrize(
    "hidden",
    [
        lambda x: x @ x,
        lambda x: ow.exp(x @ x).cumsum(0),
        lambda x: x - x.sum(0),
        lambda x: ow.sort(x, -1),
        lambda x: ow.scan(lambda h, row: (h * row,) * 2, x[0], x)[1],
    ],
)
def test_a_value_of_which_only_the_padding_is_read_is_not_computed(hidden):
    op = ow.primitive(lambda x: ow.pad(hidden(x), [(2, 0), (0, 0)])[:2] + x[:2])
    x = normal(64, 64)
    assert_close(op(x), x[:2], 0)
    assert len(ow.explain(op, x).kernels) == 1


def test_a_new_batch_size_or_float_compiles_nothing():
    @ow.primitive
    def loss(x, w, gain, labels, scale):
        return ow.cross_entropy(ow.layer_norm(ow.gelu(x @ w), gain) * scale, labels)

    def run(batch, scale):
        arrays = normal(batch, 33), normal(33, 47), normal(47), np.arange(batch) % 47
        return ow.grad(loss, (0, 1, 2))(*arrays, scale)

    run(20, 0.5)
    before = ow.stats().compiles
    for batch, scale in ((21, 0.5), (64, 0.25), (300, 1.5), (5000, 0.1)):
        run(batch, scale)
    assert ow.stats().compiles == before


def test_the_report_shows_lines_sources_and_reasons():
    @ow.primitive
    def centred(x):
        return x - x.mean(0)

    report = ow.explain(centred, zeros(ROWS, WIDTH))
    assert all(__file__ in k.lines[0] and "x.mean(0)" in k.lines[0] for k in report.kernels)
    assert "x float>" in report.kernels[0].source
    assert "Kernel 2 is apart from 1 because it needs that result whole" in str(report)
    with pytest.raises(ValueError, match="no target 'tpu'"):
        ow.explain(centred, zeros(2, 2), target="tpu")


def test_a_sum_over_a_small_batch_does_not_repeat_the_residual_stream():
    def loss(x, positions, weights):
        x = x + positions
        for w in weights:
            x = x + ow.layer_norm(x) @ w
        return (x * x).sum()

    def most_bytes(layers):
        arrays = normal(4, 40, 32), normal(40, 32, seed=1), [normal(32, 32) / 9] * layers
        gradient = ow.primitive(lambda *arrays: ow.grad(loss, 1)(*arrays))
        return max(kernel.bytes for kernel in ow.explain(gradient, *arrays).kernels)

    assert most_bytes(6) == most_bytes(2)


def test_a_weights_activation_does_not_part_the_two_gradients():
    """It would if it joined the kernel that finishes the weight's gradient."""
    op = ow.primitive(lambda x, y, mix: x + (y - x) * ow.sigmoid(mix))
    arrays = [np.empty(shape, np.float32) for shape in [(4096, 512), (4096, 512), (512,)]]
    kernels = ow.explain(op, *arrays, backward=True).kernels
    assert [x.phase for x in kernels if x.bytes > arrays[0].nbytes] == ["forward", "backward"]


def test_slices_that_only_share_an_array_keep_their_vectors():
    def both(x):
        return x[1:] * 2, x[0] * x[1] + x[2]

    x = normal(17, 4096)
    kinds = [kernel.kind for kernel in ow.explain(ow.primitive(both), x).kernels]
    assert len(kinds) == 2 and not any(kind.endswith("x16") for kind in kinds)
    for found, expected in zip(ow.primitive(both)(x), both(x), strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((64, 40, 16), (64, 16, 1)),
        ((64, 5, 60), (64, 60, 2)),
        ((6000, 3), (3, 3)),
        ((2, 9000), (9000, 1)),
    ],
)
def test_a_product_with_few_columns_is_sums_whatever_its_other_sides(left, right):
    a, b = normal(*left), normal(*right, seed=1)
    assert not any("matmul" in kernel.kind for kernel in ow.explain(ow.matmul, a, b).kernels)
    assert_close(ow.matmul(a, b), a.astype(np.float64) @ b)
