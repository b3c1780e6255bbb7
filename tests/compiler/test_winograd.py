"""Winograd's convolution, against PyTorch's direct one in float64."""

import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from helpers import assert_close, derivatives, normal
from torch.nn import functional

import opwright as ow
from opwright.targets.llvm import steps


def takes_winograd(op, *arrays):
    return any(re.search("matmul (9|16)x", x.kind) for x in ow.explain(op, *arrays).kernels)


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize(
    ("shape", "taps", "stride", "padding"),
    [
        ((4, 3, 4, 4), (3, 3), 1, 1),
        ((1, 3, 13, 6), (3, 3), 1, 0),
        ((3, 3, 5, 7), (3, 3), 1, (2, 0)),
        ((2, 3, 16, 1), (3, 3), 1, (0, 1)),
        ((2, 3, 7, 6), (2, 2), 1, (0, 1)),
        ((2, 3, 10, 8), (4, 4), 2, 1),
        ((3, 3, 6, 14), (4, 4), 2, (0, 2)),
        ((1, 3, 12, 6), (6, 6), 2, (2, 3)),
        ((2, 3, 9, 12), (6, 6), 3, (0, 3)),
        ((2, 3, 8, 12), (8, 8), 4, 2),
        ((2, 3, 6, 5, 4), (3, 3, 3), 1, 1),
        ((1, 3, 7, 8, 3), (4, 3, 3), 1, (0, 1, 2)),
        ((2, 3, 3, 4, 4), (1, 3, 3), 1, (0, 1, 1)),
        ((2, 3, 4, 6, 8), (3, 4, 4), (1, 2, 2), (2, 1, 1)),
    ],
)
def test_values_and_two_derivatives(small_tiles, name, shape, taps, stride, padding):
    def formula(xp):
        return lambda x, w: getattr(xp, f"{name}{len(taps)}d")(x * x, w, None, stride, padding)

    arrays = normal(*shape), normal(*((5, 3) if name == "conv" else (3, 5)), *taps, seed=1)
    op = ow.primitive(formula(ow))
    assert takes_winograd(op, *arrays)
    found, expected = (derivatives(f, arrays, torch.float64) for f in (op, formula(functional)))
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-12)


def results(function, x, w, dtype=torch.float32):
    leaves = [y.to(dtype).requires_grad_() for y in (x.clone(), w.clone())]
    y = function(*leaves, padding=1)
    return [y, *torch.autograd.grad(y, leaves, torch.tensor(normal(*y.shape, seed=2)).to(dtype))]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("batch", "channels", "side"), [(12, 32, 30), (4, 256, 15)])
def test_it_rounds_at_most_twice_as_much_as_pytorch(batch, channels, side, layout):
    x = torch.tensor(normal(batch, channels, side, side)).relu().contiguous(memory_format=layout)
    w = torch.tensor(normal(channels, channels, 3, 3, seed=1))
    assert takes_winograd(ow.primitive(lambda x, w: ow.conv2d(x, w, padding=1)), x, w)
    found = [results(f, x, w) for f in (ow.conv2d, functional.conv2d)]
    for ours, theirs, exact in zip(*found, results(functional.conv2d, x, w, float), strict=True):
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize(
    ("name", "shape", "filters", "stride"),
    [
        ("conv3d", (2, 32, 12, 12, 12), (32, 32, 3, 3, 3), 1),
        ("conv3d", (2, 128, 6, 8, 8), (128, 128, 3, 3, 3), 1),
        ("conv2d", (4, 128, 31, 31), (128, 128, 2, 2), 1),
        ("conv2d", (8, 64, 40, 40), (128, 64, 4, 4), 2),
        ("conv2d", (4, 32, 44, 44), (64, 32, 6, 6), 2),
        ("conv2d", (4, 32, 64, 64), (128, 32, 6, 6), 3),
        ("conv2d", (2, 32, 130, 130), (128, 32, 8, 8), 4),
        ("conv_transpose2d", (4, 128, 30, 30), (128, 64, 4, 4), 2),
    ],
)
def test_so_do_volumes_and_strides(name, shape, filters, stride):
    x, w = torch.tensor(normal(*shape)).relu(), torch.tensor(normal(*filters, seed=1))
    ours, theirs = (partial(getattr(xp, name), stride=stride) for xp in (ow, functional))
    assert takes_winograd(ow.primitive(lambda x, w: ours(x, w, padding=1)), x, w)
    found = [results(f, x, w) for f in (ours, theirs)]
    for a, b, exact in zip(*found, results(theirs, x, w, float), strict=True):
        assert (a - exact).norm() <= 2 * (b - exact).norm()


@pytest.mark.parametrize(
    ("name", "taps", "stride"), [("conv3d", (3, 3, 3), 1), ("conv_transpose2d", (4, 4), 2)]
)
def test_their_fallback_gives_pytorchs_values(small_tiles, name, taps, stride):
    x, w = torch.tensor(normal(2, 4, *[6] * len(taps))), torch.tensor(normal(4, 4, *taps))
    x[0, 1, 3, 3] = math.inf
    pair = [partial(getattr(xp, name), stride=stride) for xp in (ow, functional)]
    for filters in (w, w * (w > 0)):
        for ours, theirs in zip(*(results(f, x, filters, float) for f in pair), strict=True):
            assert_close(ours[theirs.isfinite()], theirs[theirs.isfinite()], 1e-12)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3e38])
@pytest.mark.parametrize("is_weight", [False, True])
def test_extreme_values_give_what_the_direct_formula_does(small_tiles, value, is_weight):
    def direct(x, w, padding):
        return ow.conv2d(x, w, padding=padding, groups=2)  # Groups are never transformed.

    x, w = (torch.tensor(normal(*shape)) / 8 for shape in [(2, 4, 6, 6), (4, 4, 3, 3)])
    w[1 * is_weight, 0, 0, 0], x[0, 0, 2, 2:4] = (value, 1) if is_weight else (0.1, value)
    found = results(lambda *given, padding: ow.conv2d(*given, padding=padding), x, w)
    pair = results(
        lambda x, w, padding: direct(x.repeat(1, 2, 1, 1), w.repeat(2, 1, 1, 1), padding)[:, :4],
        x,
        w,
    )
    is_finite = [y.isfinite() for y in pair]
    assert torch.equal(found[0].isnan(), pair[0].isnan())
    assert torch.equal(found[0].isfinite(), is_finite[0])
    for ours, theirs, kept in zip(found, pair, is_finite, strict=True):
        assert ours[kept].isfinite().all()
        assert_close(ours[kept], theirs[kept], 1e-5)


def test_a_masked_filter_hides_its_pixels_exactly(small_tiles):
    x, w = torch.tensor(normal(1, 4, 8, 8)), torch.tensor(normal(4, 4, 3, 3))
    w[:, :, 2] = 0
    later = torch.cat([x[:, :, :3], x[:, :, 3:] * 1e12], 2).requires_grad_()
    y = ow.conv2d(later, w, padding=1)[:, :, :3]
    assert torch.equal(y, ow.conv2d(x, w, padding=1)[:, :, :3])
    assert_close(y, functional.conv2d(x, w, padding=1)[:, :, :3], 1e-5)
    assert not torch.autograd.grad(y.sum(), later)[0][:, :, 3:].any()


@pytest.mark.parametrize("kind", ["one Dirac filter", "pruned"])
def test_zeros_that_a_sparse_filter_gives_stay_exact_for_relu(kind):
    x = (torch.tensor(normal(8, 64, 28, 28)) - 1).relu().float().requires_grad_()
    w = torch.tensor(normal(64, 64, 3, 3, seed=1)).float()
    torch.nn.init.dirac_(w[:1]) if kind != "pruned" else w.masked_fill_(w < 2, 0)
    assert takes_winograd(ow.primitive(lambda x, w: ow.conv2d(x, w, padding=1)), x, w)
    found, expected = (f(x, w, padding=1) for f in (ow.conv2d, functional.conv2d))
    assert torch.equal(found == 0, expected == 0) and (expected == 0).any()


@pytest.mark.parametrize(
    ("shape", "outputs", "options"),
    [
        ((8, 3, 224, 224), 64, {}),
        ((8, 512, 7, 7), 512, {}),
        ((1, 32, 16, 16), 32, {}),
        ((8, 64, 56, 56), 64, {"stride": 2}),
        ((8, 64, 56, 56), 64, {"dilation": 2}),
    ],
)
def test_it_is_left_out_where_it_would_not_pay_or_apply(shape, outputs, options):
    arrays = np.empty(shape, "f"), np.empty((outputs, shape[1], 3, 3), "f")
    assert not takes_winograd(ow.primitive(lambda x, w: ow.conv2d(x, w, **options)), *arrays)


def test_explain_counts_nothing_for_the_direct_fallback():
    arrays = np.empty((8, 64, 28, 28), "f"), np.empty((64, 64, 3, 3), "f")
    report = ow.explain(ow.primitive(lambda x, w: ow.conv2d(x, w, padding=1)), *arrays)
    direct = 2 * arrays[0].size * 64 * 9
    assert direct / 2.25 < sum(x.flops for x in report.kernels) < direct / 2
    assert "fallback: prologue + matmul" in str(report)


@pytest.mark.parametrize("shape", [(4, 32, 16, 16, 16), (4, 128, 16, 32, 32)])
def test_only_a_block_of_a_volume_is_ever_transformed(shape):
    """All its tiles would take 12 times its memory, and its windows 27 times."""
    x, w = np.empty(shape, "f"), np.empty((shape[1], shape[1], 3, 3, 3), "f")
    op = ow.primitive(lambda x, w: ow.conv3d(x, w, padding=1))
    assert takes_winograd(op, x, w)
    assert ow.explain(op, x, w, backward=True).arena_bytes < 6 * x.nbytes


@pytest.mark.parametrize("shape", [(4, 32, 16, 16, 16), (16, 64, 32, 32)])
def test_a_filters_gradient_copies_no_tiles(shape):
    """A block takes two transforms and a product, which reads the image's tiles in place."""
    x, w = np.empty(shape, "f"), np.empty((shape[1], shape[1], *[3] * (len(shape) - 2)), "f")
    conv = getattr(ow, f"conv{len(shape) - 2}d")
    op = ow.primitive(lambda x, w, y: ow.grad(lambda w: (conv(x, w, padding=1) * y).sum())(w))
    body = [k._action for k in ow.explain(op, x, w, x).kernels if k.repeats > 1]
    assert len(body) == 3 and steps._variant(body[-1].product).prologues == (False, False)
    assert steps._variant(body[-1].product).indexed
