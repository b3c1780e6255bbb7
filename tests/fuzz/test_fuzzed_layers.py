"""Random windows, contractions and recurrences, with their derivatives, against PyTorch."""

import math
import os
import random

import numpy as np
import pytest
import torch
from helpers import derivatives, normal
from torch.nn import functional

import opwright as ow

SEEDS = range(*map(int, os.environ.get("OPWRIGHT_TEST_SEEDS", "0:8").split(":")))
each_seed = pytest.mark.parametrize("seed", SEEDS)


def assert_agree(ours, theirs, arrays, rng):
    order, dtype = rng.choice((1, 1, 2)), torch.float64
    expected = derivatives(theirs, arrays, dtype, order)
    for x, y in zip(derivatives(ours, arrays, dtype, order), expected, strict=True):
        assert_same(x, y)

    # A NaN must show where the formula has it, and nowhere else.
    leaves = [torch.tensor(x, dtype=dtype) for x in arrays]
    leaves[0][np.unravel_index(rng.randrange(leaves[0].numel()), leaves[0].shape)] = math.nan
    for x, y in zip(ours(*leaves), theirs(*leaves), strict=True):
        assert_same(x, y)


def assert_same(ours, theirs):
    ours, theirs = ours.detach().numpy(), theirs.detach().numpy()
    assert ours.shape == theirs.shape
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-10 * scale)


def random_neighbour(rng, x):
    return rng.choice(
        [
            *[lambda: x] * 3,
            lambda: torch.tanh(x) * 2,
            lambda: x.flip(-1),
            lambda: x.movedim(1, -1).contiguous().movedim(-1, 1),
            lambda: x * x.sum(1, keepdim=True).cos(),
        ]
    )()


def random_windows(rng):
    axes = rng.choice((1, 2, 2, 3))
    groups, channels, outputs = rng.choice(
        [(1, 3, 5), (1, 18, 4), (1, 5, 19), (2, 4, 7), (3, 2, 1), (5, 1, 2), (17, 1, 1)]
    )
    taps = [rng.choice((1, 2, 3, 3, 4, 6, 18)[: 9 - 2 * axes + (axes > 1)]) for _ in range(axes)]
    stride, dilation = ([rng.choice((1, 1, 1, 2, 2, 3)) for _ in taps] for _ in range(2))
    if rng.random() < 0.3:
        count, step = rng.choice([(3, 1), (3, 1), (2, 1), (4, 2), (6, 2)])  # As Winograd's needs.
        taps, stride, dilation = [3, count, count][-axes:], [1, step, step][-axes:], [1] * axes
    padding = [rng.randint(0, n // 2) for n in taps]
    space = [
        (n - 1) * d + rng.randint(1, 24 // axes**2 + 1) for n, d in zip(taps, dilation, strict=True)
    ]
    kind = rng.choice(
        ("conv", "conv", "conv_transpose", "conv_transpose", "max_pool", "avg_pool", "unfold")
    )
    pair = (
        (groups * channels, outputs) if kind == "conv_transpose" else (groups * outputs, channels)
    )
    extra, flags = [rng.randrange(n) for n in stride], [rng.random() < 0.5 for _ in range(3)]
    seed, batch = rng.random(), rng.randint(1, 3)

    def formula(x, weight, bias):
        rng = random.Random(seed)
        x = random_neighbour(rng, x.movedim(-1, 1) if flags[2] else x)
        options = {
            "conv": (weight, bias, stride, padding, dilation, groups),
            "conv_transpose": (weight, bias, stride, padding, extra, groups, dilation),
            "max_pool": (taps, stride, padding, dilation, flags[0]),
            "avg_pool": (taps, stride, padding, *flags[:2]),
        }
        if kind == "unfold":
            return [(x.unfold(2, taps[0], stride[0]) * weight.flatten()[: taps[0]]).sin().sum(-1)]
        return [random_neighbour(rng, getattr(functional, f"{kind}{axes}d")(x, *options[kind]))]

    shape = (batch, *space, groups * channels) if flags[2] else (batch, groups * channels, *space)
    return formula, [normal(*shape), normal(*pair, *taps, seed=1), normal(groups * outputs, seed=2)]


@each_seed
def test_windows_match_pytorch(seed, request):
    if seed % 2:  # Small images then take the ways of large ones.
        request.getfixturevalue("small_tiles")
    rng = random.Random(seed)
    formula, arrays = random_windows(rng)
    assert_agree(ow.from_torch(formula, fullgraph=True), formula, arrays, rng)


@each_seed
def test_bfloat16_convolutions_of_small_integers_are_exact(seed):
    """With channels enough for a core to multiply them in pairs."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    axes, groups = rng.choice((1, 2, 2, 3)), rng.choice((1, 1, 2))
    given, made = (rng.choice((16, 17, 18, 34, 70)) for _ in range(2))
    taps, stride, dilation = (
        [rng.choice(x) for _ in range(axes)] for x in ((1, 2, 3, 3), *[(1, 1, 2)] * 2)
    )
    space = [
        (n - 1) * d + rng.randint(1, 40 // axes**2) for n, d in zip(taps, dilation, strict=True)
    ]
    padding, is_transposed = [rng.randint(0, n // 2) for n in taps], rng.random() < 0.4
    function = getattr(functional, f"conv{'_transpose' * is_transposed}{axes}d")
    pair = (groups * given, made) if is_transposed else (groups * made, given)

    def integers(*shape):
        return torch.randint(-3, 4, shape, generator=generator).double()

    def formula(x, w):
        return function(x.relu(), w, None, stride, padding, groups=groups, dilation=dilation)

    x, w = integers(rng.choice((1, 2, 4, 10)), groups * given, *space), integers(*pair, *taps)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if rng.random() < 0.4 else x
    cotangent, results = integers(*formula(x, w).shape), []
    for run, dtype in (ow.from_torch(formula, fullgraph=True), torch.bfloat16), (formula, x.dtype):
        leaves = [y.to(dtype).requires_grad_() for y in (x, w)]
        y = run(*leaves)
        results.append([y, *torch.autograd.grad(y, leaves, cotangent.to(dtype))])
    for ours, theirs in zip(*results, strict=True):
        assert torch.equal(ours, theirs.bfloat16())


@each_seed
def test_contractions_match_pytorch(seed, small_tiles):
    rng = random.Random(seed)
    rows, count, picks = rng.choice((5, 20, 70, 130)), rng.choice((1, 3, 8)), rng.choice((1, 2))
    size, blocks, columns = (
        rng.choice((3, 8, 21, 100)),
        rng.choice((1, 2, 3)),
        rng.choice((5, 19, 70)),
    )
    depth, generator = size * blocks, torch.Generator().manual_seed(seed)
    # Some groups get no row, and some get most.
    chosen = torch.randint(count, (2, rows, picks), generator=generator).amin(0)
    kind = rng.choice((torch.int8, torch.uint8, torch.float16, torch.bfloat16, torch.float32))
    codes = torch.randint(100, (count, columns, depth), generator=generator).to(kind)

    def formula(x, weights, scales):
        rng = random.Random(seed)
        matrices = rng.choice(
            [
                lambda: weights,
                lambda: weights.mT.contiguous().mT,
                lambda: codes.double(),
                lambda: (codes.double() - 3) * scales[:, :1],
                lambda: (codes.double().unflatten(-1, (blocks, size)) * scales[..., None]).flatten(
                    -2
                ),
                lambda: (codes.mT.contiguous().double() * scales[:, 0]).mT,
            ]
        )()
        products = [
            lambda: x @ matrices[0].T,
            lambda: matrices @ x.T,
            lambda: matrices.mT @ (x @ matrices.mT).mT,
            lambda: (x[:, None, None] @ matrices.mT[chosen]).squeeze(2),
            lambda: matrices[chosen[:, 0]] @ x[..., None],
            lambda: torch.einsum("ti,taoi->tao", x, matrices[chosen]),
            lambda: torch.einsum("ti,taio->ato", x, matrices.mT[chosen]),
        ]
        return [rng.choice((torch.clone, torch.atan))(rng.choice(products)())]

    arrays = [
        normal(rows, depth),
        normal(count, columns, depth, seed=1),
        normal(columns, blocks, seed=2),
    ]
    assert_agree(ow.from_torch(formula, fullgraph=True), formula, arrays, rng)


def python_scan(step, carry, xs, reverse):
    ys = []
    for x in list(zip(*xs, strict=True))[:: -1 if reverse else 1]:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, [torch.stack(y[:: -1 if reverse else 1]) for y in zip(*ys, strict=True)]


def random_step(rng, xp, weight, is_linear):
    """`x` has the state's shape, and `column` and `row` each lack an axis of it."""
    picks, axis = [rng.randrange(60) for _ in range(4)], rng.choice((-1, -1, -2, 0))

    def step(carry, inputs):
        (h, total), (x, column, row) = carry, inputs
        keep = xp.sigmoid(x + weight)
        linear = [
            lambda: keep * h + (1 - keep) * x,
            lambda: h + x,
            lambda: 0.9 * h - column * row,
            lambda: xp.exp(-weight * weight * column * column) * h + column * row,
            lambda: xp.where(x > 1, x, h / (1 + row * row)),
            lambda: h * (keep + 0.5) + weight,
        ]
        others = [
            lambda: xp.tanh(h * weight + x),
            lambda: keep * h + column * (row - (column.swapaxes(-1, -2) @ h)) / 40 / h.shape[-2],
            lambda: h / xp.sqrt((h * h).sum(axis)[None].sum() + 1) + x,
            lambda: xp.sin(h) + xp.concat([h[..., 1:], x[..., :1]], -1) / 2,
            lambda: xp.cos(h.sum(-1)[..., None]) * x + xp.arange(h.shape[-1]),
            lambda: xp.cos(h) - h.sum(-2)[..., None, :] / h.shape[-2] + keep,
            lambda: xp.cos(h - h @ row.swapaxes(-1, -2) / 9) + xp.maximum(h * keep, x[..., :1]) / 4,
        ]
        steps = linear if is_linear else linear + others
        h = steps[picks[0] % len(steps)]()
        outputs = [
            lambda: h,
            lambda: (h * row).sum(-1),
            lambda: (h * h).sum(axis) * 2,
            lambda: h @ row.swapaxes(-1, -2),
            lambda: xp.concat([h.sum(-2), row[..., 0, :]], -1),
            lambda: xp.tanh(h.sum(axis)) + 1,
        ]
        totals = [lambda: total, lambda: total + h.sum(), lambda: total / 2 + (h * x).sum()]
        return (h, totals[picks[1] % 3]()), [outputs[n % 6]() for n in picks[2 : 3 + picks[3] % 2]]

    return step


@each_seed
def test_recurrences_match_pytorch(seed, small_tiles):
    rng = random.Random(seed)
    is_linear, reverse = rng.random() < 0.4, rng.random() < 0.3
    shapes = (
        [(1, 1), (2, 1), (1, 3), (2, 2)]
        if is_linear
        else [(6, 4), (3, 16, 4), (2, 3, 5, 8), (130, 2), (4, 12, 12)]
    )
    shape, length = rng.choice(shapes), rng.choice((16, 29, 45) if is_linear else (2, 5, 9))
    block = rng.choice((None, None, None, 4))

    def run(xp, scan, x, column, row, first, weight):
        step = random_step(random.Random(seed), xp, weight, is_linear)
        (h, total), ys = scan(step, (first, first.sum()), (xp.tanh(x) * 2, column, row), reverse)
        return [h, total, *ys]

    def scan(step, carry, xs, reverse):
        return ow.scan(step, carry, xs, reverse=reverse, checkpoint_every=block)

    shapes = [(length, *x) for x in (shape, (*shape[:-1], 1), (*shape[:-2], 1, shape[-1]))]
    arrays = [
        normal(*x, seed=n) for n, x in enumerate([*shapes, shape, shape[-rng.randint(1, 2) :]])
    ]
    if seed % 3 == 0:  # The steps are then neighbours in memory.
        arrays = list(map(np.asfortranarray, arrays))
    ours = ow.primitive(lambda *x: run(ow, scan, *x))
    assert_agree(ours, lambda *x: run(torch, python_scan, *x), arrays, rng)


@each_seed
def test_steps_with_weights_match_pytorch(seed):
    rng = random.Random(seed)
    steps, rows = rng.choice((3, 4, 9)), rng.choice((1, 2, 3, 8, 14, 40))
    width, reverse = rng.choice((5, 16, 64, 70, 130)), rng.random() < 0.5
    moves = [
        lambda xp, a, b, w, v: xp.tanh(a @ w),
        lambda xp, a, b, w, v: a @ w.T + v,
        lambda xp, a, b, w, v: (w @ a.T).T,
        lambda xp, a, b, w, v: xp.sin(a) * b,
        lambda xp, a, b, w, v: a + b,
        lambda xp, a, b, w, v: a * (xp.arange(rows) % 3)[:, None] + xp.flip(b, (0,)) / 4,
        lambda xp, a, b, w, v: xp.where(xp.arange(rows)[:, None] < (a > 0.1) * 3, a, b),
        lambda xp, a, b, w, v: a - b.mean(0),
        lambda xp, a, b, w, v: a * xp.cos(b).mean(1)[:, None],
        lambda xp, a, b, w, v: xp.concat([a[:, 2:], b[:, :2]], 1) @ w,
        lambda xp, a, b, w, v: xp.softmax(a @ b.T, 1) @ b,
    ]
    program = [(rng.choice(moves), rng.randrange(n), n - 1) for n in range(3, rng.randint(5, 10))]
    picks = [rng.randrange(-len(program), 0) for _ in range(4)]

    def formula(xp, scan, xs, w, v):
        def step(carry, x):
            values = [*carry[:2], x]
            for move, a, b in program:
                values.append(move(xp, values[a], values[b], w / width**0.5, v))
            h, c, y, z = (values[n] for n in picks)
            return (xp.tanh(h), c / 2, carry[2] + y.T @ z, carry[3] + z.sum(0)), y

        carry, ys = scan(step, (xs[0], xs[1], w, v), xs, reverse=reverse)
        return [*carry, ys]

    def python_scan(step, carry, xs, reverse):
        ys = []
        for x in xs.flip(0) if reverse else xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys[:: -1 if reverse else 1])

    arrays = [normal(steps, rows, width) / 2, normal(width, width, seed=1), normal(width, seed=2)]
    ours = ow.primitive(lambda *given: formula(ow, ow.scan, *given))
    assert_agree(ours, lambda *given: formula(torch, python_scan, *given), arrays, rng)
