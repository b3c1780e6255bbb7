"""A matmul's operands may be windows, conversions or groups, and none of those is stored."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import assert_close, normal
from on_device import redirect
from torch.nn import functional

import opwright as ow

TARGETS = pytest.mark.parametrize("target_name", ["cpu", "triton"])


def empty(*shape, dtype=np.float32):
    return np.empty(shape, dtype)


@TARGETS
@pytest.mark.parametrize(
    ("op", "shapes", "options"),
    [
        (ow.conv1d, [(8, 64, 4096), (64, 64, 15)], {"padding": 7}),
        (ow.conv2d, [(16, 64, 32, 32), (64, 64, 3, 3)], {"padding": 2, "dilation": 2}),
        (ow.conv2d, [(16, 64, 32, 32), (64, 8, 5, 5)], {"stride": 2, "groups": 8}),
        (ow.conv2d, [(16, 64, 32, 32), (64, 1, 7, 7)], {"padding": 3, "groups": 64}),
        (ow.conv3d, [(4, 32, 16, 16, 16), (32, 32, 3, 2, 3)], {"padding": 1}),
        (ow.conv_transpose2d, [(16, 64, 32, 32), (64, 16, 4, 4)], {"stride": 2}),
    ],
)
def test_a_convolution_stores_no_windows(op, shapes, options, target_name):
    arrays = [empty(*shape) for shape in shapes]
    report = ow.explain(op, *arrays, **options, backward=True, target=target_name)
    assert report.arena_bytes < 3.5 * arrays[0].nbytes


def test_a_convolution_on_a_gpu_takes_five_launches_with_its_neighbours():
    layer = ow.primitive(lambda x, w: ow.conv2d(x, w, padding=1) * 2 + 1)
    arrays = empty(16, 64, 32, 32), empty(64, 64, 3, 3)
    assert len(ow.explain(layer, *arrays, target="triton").kernels) == 1
    report = ow.explain(ow.conv2d, *arrays, padding=1, backward=True, target="triton")
    assert len(report.kernels) <= 5


def test_a_large_image_gives_its_filter_an_accurate_gradient():
    x, w = torch.rand(2, 2, 300, 260), torch.zeros(4, 2, 3, 3, requires_grad=True)
    ow.conv2d(x, w, padding=1).sum().backward()
    expected = functional.unfold(x.double(), 3, padding=1).sum((0, 2)).view(2, 3, 3)
    assert_close(w.grad, expected.expand(4, -1, -1, -1), 5e-7)


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64, torch.bfloat16])
def test_convolutions_of_other_dtypes(dtype):
    x, w = (torch.tensor(normal(*shape) * 2).round() for shape in ((2, 4, 9, 8), (4, 4, 2, 2)))
    x, w = (x + 1j * x.flip(0), w - 1j) if dtype.is_complex else (x, w)
    for name in ("conv2d", "conv_transpose2d"):
        found = getattr(ow, name)(x.to(dtype), w.to(dtype), stride=2, padding=1)
        assert torch.equal(found, getattr(functional, name)(x, w, stride=2, padding=1).to(dtype))


@pytest.mark.parametrize("in_dims", [(0, None), (None, 0), (0, 0)])
def test_products_under_vmap(in_dims):
    chosen = torch.tensor([2, 0, 2, 1])
    for ours, theirs, shapes in [
        (ow.conv1d, functional.conv1d, [(2, 3, 9), (5, 3, 2)]),
        (
            lambda x, w: ow.grouped_matmul(x, w, chosen),
            lambda x, w: (x[:, None] @ w[chosen])[:, 0],
            [(4, 5), (3, 5, 2)],
        ),
    ]:
        pairs = zip(shapes, in_dims, strict=True)
        arrays = [torch.tensor(normal(*[3] * (dim == 0), *shape)) for shape, dim in pairs]
        found, expected = (
            torch.vmap(torch.func.grad(lambda *x, f=f: f(*x).sin().sum(), (0, 1)), in_dims)(*arrays)
            for f in (ours, theirs)
        )
        for x, y in zip(found, expected, strict=True):
            assert_close(x, y, 1e-5)


DEQUANTISED = {
    "int8": lambda x, w, s: x @ (w.float() * s).T,
    "blocks": lambda x, w, s: x @ (w.view(320, 4, 64) * s[..., None]).view(320, 256).T,
    "bfloat16": lambda x, w, s: functional.linear(x.bfloat16(), w.bfloat16() * s.bfloat16()),
    "float16": lambda x, w, s: x @ w.float().T,
}


@pytest.mark.parametrize("device", ["cpu", "triton", "opencl"])
@pytest.mark.parametrize("name", DEQUANTISED)
def test_narrow_weights_are_never_stored_widened(name, device, monkeypatch):
    formula = DEQUANTISED[name]
    w = torch.tensor(normal(320, 256) * 20).to(torch.float16 if name == "float16" else torch.int8)
    arrays = torch.tensor(normal(9, 256)), w, 2.0 ** torch.arange(320)[:, None].remainder(3)
    function = ow.from_torch(formula)
    assert ow.explain(function, *arrays, target=device).arena_bytes < w.numel()
    if device != "cpu":
        redirect(monkeypatch, device)
    assert_close(
        function(*arrays).float(), formula(*arrays).float(), 4e-3 if name == "bfloat16" else 1e-6
    )


@TARGETS
@pytest.mark.parametrize(
    "formula",
    [
        ow.grouped_matmul,
        lambda x, w, chosen: x[..., None, :] @ w[chosen],
        lambda x, w, chosen: ow.einsum("ti,taio->tao", x[:, 0], w[chosen]),
    ],
)
def test_experts_cost_only_their_share(formula, target_name):
    arrays = empty(512, 1, 128), empty(64, 128, 256), np.zeros((512, 2), int)
    report = ow.explain(ow.primitive(formula), *arrays, backward=True, target=target_name)
    assert sum(x.flops for x in report.kernels) < 1.05 * 6 * 1024 * 128 * 256
    assert max(x.bytes for x in report.kernels) < 2 * arrays[1].nbytes


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("largest", [True, False])
def test_a_few_are_picked_as_a_stable_sort_would(dtype, largest):
    x = torch.tensor(normal(40, 128) * 2).round().to(dtype)
    x[::3, 5], x[::4, 9], x[::5, 2], x[7], x[8] = np.nan, np.inf, -np.inf, -np.inf, -np.nan
    x[9] = torch.tensor([0.0, -0.0]).repeat(64)
    assert all(x.kind != "argsort" for x in ow.explain(ow.topk, x, 5, largest=largest).kernels)
    order = x.sort(descending=largest, stable=True).indices
    assert torch.equal(ow.topk(x, 5, largest=largest)[1], order[:, :5])


@pytest.mark.parametrize("size", [3, (2, 4), 10])
def test_padding_never_wins_a_max_pool(size):
    x = torch.full((1, 2, 11, 12), -np.inf, requires_grad=True)
    found, expected = (
        torch.autograd.grad(library.max_pool2d(x, size, 2, 1).sum(), x)[0]
        for library in (ow, functional)
    )
    assert torch.equal(found, expected)


@pytest.mark.parametrize("rows", [136, 200, 328])
def test_a_prologue_may_start_within_a_vector(rows):
    codes, x = (normal(600, rows) * 20).astype(np.int8), normal(600, 40)
    found = ow.jit(lambda codes, x: codes.astype(x.dtype).T @ x)(codes, x)
    assert_close(found, codes.T @ x.astype(float))


def test_channels_that_lie_last_are_summed_down_columns():
    first = normal(3, 24, 10, 11)
    last = np.ascontiguousarray(first.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    total = ow.primitive(lambda x: (x * x).sum((0, 2, 3)))
    assert "row reduction" in str(ow.explain(total, first))
    assert "row reduction" not in str(ow.explain(total, last))
    assert_close(total(last), (first.astype(float) ** 2).sum((0, 2, 3)))


@pytest.mark.parametrize("device", ["cpu", "triton", "opencl", "portable"])
@pytest.mark.parametrize(("channels", "groups", "stride"), [(18, 1, 1), (5, 1, 2), (3, 3, 1)])
def test_an_infinite_weight_reaches_only_the_pixels_of_its_tap(
    channels, groups, stride, device, monkeypatch
):
    if device in ("triton", "opencl"):
        redirect(monkeypatch, device)
    x, w = torch.tensor(normal(2, 3, 4, 5)), torch.tensor(normal(3, channels // groups, 3, 3))
    x[0, 0, 1, 1], w[0, 0, 0, 0], w[2, -1, 2, 1] = 0, np.inf, np.nan
    expected = torch.zeros(2, channels, 3 * stride + 3, 4 * stride + 3)
    for i, j in np.ndindex(3, 3):
        terms = x.view(2, groups, -1, 1, 4, 5) * w[..., i, j].view(groups, 3 // groups, -1, 1, 1)
        expected[..., i::stride, j::stride][..., :4, :5] += terms.sum(2).flatten(1, 2)
    image = torch.ones_like(expected, requires_grad=True)
    options = {"stride": stride, "groups": groups}
    with ow.portable() if device == "portable" else nullcontext():
        found = ow.conv_transpose2d(x, w, **options)
        ow.conv2d(image, w, **options).backward(x)
    torch.testing.assert_close(found, expected, equal_nan=True)
    torch.testing.assert_close(image.grad, expected, equal_nan=True)


@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((2, 40, 131), (7, 7), {"dilation": 3}),
        ((2, 6, 11, 37), (16, 3, 2), {"padding": 1, "groups": 2}),
        ((1, 3, 5, 9, 21), (5, 2, 3, 3), {"dilation": (1, 2, 1)}),
    ],
)
def test_few_outputs_have_their_vectors_along_the_pixels(name, shape, filters, options):
    (outputs, *taps), groups = filters, options.get("groups", 1)
    pair = (outputs, shape[1] // groups) if name == "conv" else (shape[1], outputs // groups)
    x, w = torch.tensor(normal(*shape)), torch.tensor(normal(*pair, *taps, seed=1))
    ours, theirs = (getattr(xp, f"{name}{len(taps)}d") for xp in (ow, torch.nn.functional))
    assert f"x{outputs // groups}x{w.numel() // outputs}x" in str(ow.explain(ours, x, w, **options))
    assert_close(ours(x, w, **options), theirs(x.double(), w.double(), **options), 1e-5)


def test_a_shallow_convolution_and_its_activation_are_one_kernel():
    x, w = torch.tensor(normal(2, 3, 9, 35)), torch.tensor(normal(40, 3, 3, 3))
    op = ow.primitive(lambda x, w: ow.relu(ow.conv2d(x, w)))
    assert len(ow.explain(op, x, w).kernels) == 1
    assert_close(op(x, w), torch.conv2d(x.double(), w.double()).relu(), 1e-5)


def test_an_infinite_weight_meets_no_padding_in_a_line_of_pixels():
    x, w = torch.tensor(normal(1, 3, 6, 19)), torch.tensor(normal(3, 5, 3, 3))
    x[0, 0, 1, 1], w[0, 0, 0, 0], w[2, -1, 2, 1] = 0, np.inf, np.nan
    expected = torch.zeros(1, 5, 8, 21)
    for i, j in np.ndindex(3, 3):
        expected[..., i : i + 6, j : j + 19] += (x[:, :, None] * w[..., i, j, None, None]).sum(1)
    assert "x5x27x" in str(ow.explain(ow.conv_transpose2d, x, w))
    torch.testing.assert_close(ow.conv_transpose2d(x, w), expected, equal_nan=True)


@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_narrow_groups_whose_channels_lie_last(name):
    x = torch.tensor(normal(2, 12, 9, 20)).contiguous(memory_format=torch.channels_last)
    w = torch.tensor(normal(12, 4, 3, 3, seed=1))
    op = ow.from_torch(formula := lambda x, w: getattr(torch, name)(x, w, padding=1, groups=3))
    assert "x4x36x" in str(ow.explain(op, x, w))
    assert op(x, w).stride() == formula(x, w).stride()
    assert_close(op(x, w), formula(x.double(), w.double()), 1e-5)
