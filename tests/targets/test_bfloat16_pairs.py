"""bfloat16 products on the CPU, which some cores compute two terms at a time.

Small integers make every sum exact, so each result has to equal PyTorch's in float64.
"""

import itertools

import pytest
import torch
from torch.nn import functional

import opwright as ow
from opwright.targets.llvm import machine, steps


def integers(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-3, 4, shape, generator=generator).bfloat16()


def both_ways(function, arrays, dtype):
    leaves = [x.detach().to(dtype).requires_grad_() for x in arrays]
    y = function(*leaves)
    return [y, *torch.autograd.grad(y, leaves, integers(*y.shape).to(dtype))]


def assert_exact(ours, theirs, *arrays):
    found = both_ways(ours, arrays, torch.bfloat16)
    for a, b in zip(found, both_ways(theirs, arrays, torch.float64), strict=True):
        torch.testing.assert_close(a, b.bfloat16(), rtol=0, atol=0)


LAYOUTS = [
    integers,
    lambda rows, columns: integers(columns, rows).T,
    lambda rows, columns: integers(rows, 2 * columns)[:, ::2],
    lambda rows, columns: functional.pad(integers(rows, columns), (1, 2, 0, 1), value=torch.nan)[
        :-1, 1:-2
    ],
]


@pytest.mark.parametrize("sizes", [(7, 1, 17), (49, 33, 70), (17, 1031, 18), (16, 64, 64)])
def test_a_matmul_of_any_strides(sizes):
    op = ow.primitive(lambda a, b: a @ b)
    for left, right in itertools.product(LAYOUTS, LAYOUTS):
        assert_exact(op, torch.matmul, left(*sizes[:2]), right(*sizes[1:]))


def test_groups_of_odd_sizes():
    groups = torch.tensor([0] * 7 + [2] * 35 + [3])
    assert_exact(
        lambda x, w: ow.grouped_matmul(x, w, groups),
        lambda x, w: (x[:, None] @ w[groups])[:, 0],
        *(integers(43, 21), integers(4, 21, 19)),
    )


CONVOLUTIONS = {
    "padded": ("conv2d", (4, 16, 7, 9), (34, 16, 3, 3), {"padding": 1}),
    "few outputs": ("conv2d", (2, 18, 12, 12), (16, 18, 3, 3), {}),
    "strided": ("conv2d", (2, 32, 9, 8), (32, 16, 3, 2), {"stride": 2, "padding": 1, "groups": 2}),
    "pointwise": ("conv2d", (2, 16, 6, 6), (20, 16, 1, 1), {}),
    "odd": ("conv2d", (3, 17, 5, 5), (18, 17, 3, 3), {"dilation": 2, "padding": 2}),
    "transposed": ("conv_transpose2d", (2, 16, 5, 4), (16, 18, 4, 3), {"stride": 2, "padding": 1}),
    "a sequence": ("conv1d", (6, 16, 40), (48, 16, 3), {"padding": 1}),
    "a volume": ("conv3d", (2, 16, 3, 4, 5), (32, 16, 3, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution(name, channels_last):
    kind, image, filters, options = CONVOLUTIONS[name]
    x = integers(*image)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    ours, theirs = getattr(ow, kind), getattr(functional, kind)
    assert_exact(
        lambda x, w: ours(x, w, **options),
        lambda x, w: theirs(x, w, **options),
        *(x, integers(*filters)),
    )


@pytest.mark.parametrize("outputs", [16, 40])
@pytest.mark.parametrize("channel", [2, 3])
def test_an_infinite_weight_meets_no_padding(channel, outputs):
    x, w = integers(1, 16, 12, 12), integers(16, outputs, 3, 3)
    w[channel, 5, 0, 0] = torch.inf
    expected = torch.zeros(1, outputs, 14, 14, dtype=torch.float64)
    for row, column in itertools.product(range(3), range(3)):
        terms = x.double()[:, :, None] * w.double()[:, :, row, column, None, None]
        expected[..., row : row + 12, column : column + 12] += terms.sum(1)
    found = ow.conv_transpose2d(x, w)
    torch.testing.assert_close(found, expected.bfloat16(), rtol=0, atol=0, equal_nan=True)


def block(x, filters, up):
    y = functional.conv2d(x.tanh(), filters / 12, padding=1)
    y = functional.gelu(y.flatten(2).mT @ up / 6)[:, None]
    return functional.scaled_dot_product_attention(y, y, y)


def arrays_of_block():
    generator = torch.Generator().manual_seed(0)
    shapes = (4, 16, 8, 8), (32, 16, 3, 3), (32, 48)
    return [torch.randn(x, generator=generator).bfloat16() for x in shapes]


def test_they_round_no_worse_than_pytorch():
    cases = (ow.from_torch(block), torch.bfloat16), (block, torch.bfloat16), (block, torch.float64)
    results = (both_ways(function, arrays_of_block(), dtype) for function, dtype in cases)
    for ours, theirs, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 1.5 * (theirs - exact).norm()


@pytest.mark.skipif(not machine.host().multiplies_pairs, reason="this CPU has no such instruction")
def test_every_product_of_a_block_takes_pairs():
    report = ow.explain(ow.from_torch(block), *arrays_of_block(), backward=True)
    products = [x._action.product for x in report.kernels if "matmul" in x.kind]
    assert len(products) >= 12 and all(steps._variant(x).in_pairs for x in products)


@pytest.mark.parametrize(
    ("ours", "shapes"),
    [
        (ow.matmul, [(64, 64)] * 2),
        (ow.matmul, [(300, 300)] * 2),
        (ow.conv2d, [(2, 16, 12, 12), (16, 16, 2, 2)]),
        (lambda x, w: ow.grouped_matmul(x, w, torch.arange(64) % 2), [(64, 64), (2, 64, 64)]),
    ],
)
def test_a_float32_product_keeps_the_subnormals_of_bfloat16(ours, shapes):
    a, b = (torch.full(x, 2.0**n).bfloat16() for x, n in zip(shapes, (-130, 120), strict=True))
    found = ow.primitive(lambda a, b: ours(a.astype(ow.float32), b.astype(ow.float32)))(a, b)
    assert (found == max(64, len(a)) * 2.0**-10).all()
