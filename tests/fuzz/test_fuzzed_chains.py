"""Random products, masks, reductions and products, in tiles of a few elements, against PyTorch.

A formula is PyTorch code. Ours runs it through `from_torch`, and its gradient again inside `jit`.
"""

import math
import os
import random

import numpy as np
import pytest
import torch
from helpers import derivatives, normal

import opwright as ow

SEEDS = range(*map(int, os.environ.get("OPWRIGHT_TEST_SEEDS", "0:12").split(":")))
FILLS = (-math.inf, -math.inf, -1e9, -1e4, torch.finfo(torch.float64).min, -3.0)


def random_scores(rng, q, k):
    return rng.choice(
        [
            lambda: q @ k.mT,
            lambda: (k @ q.mT).mT,
            lambda: torch.einsum("...td,...sd->...ts", q, k),
            lambda: (q[..., None, :] * k[..., None, :, :]).sum(-1),
            lambda: -((q[..., None, :] - k[..., None, :, :]) ** 2).sum(-1),
            lambda: q[..., :1] - k[..., None, :, 0],
        ]
    )()


def random_mask(rng, rows, columns, documents):
    i, j = torch.arange(rows)[:, None], torch.arange(columns)
    n = rng.randint(2, 12)
    return rng.choice(
        [
            lambda: j <= i,
            lambda: (j <= i + n) & (i - j < n),
            lambda: (i - j).abs() < n,
            lambda: i // n == j // n,
            lambda: (j <= i) | (j < n),
            lambda: torch.ones(rows, columns, dtype=torch.bool).tril(n - 5),
            lambda: ~torch.ones(rows + 3, columns + 3).triu(1).bool()[:rows, :columns],
            lambda: documents[:rows, None] == documents[:columns],
            lambda: documents[:columns] < n // 2,
            lambda: (i - j) % n < 2,
        ]
    )()


def random_formula(seed, documents):
    def formula(q, k, v, slopes, table):
        rng = random.Random(seed)
        s = random_scores(rng, q, k)
        rows, columns = s.shape[-2:]
        distance = torch.arange(rows)[:, None] - torch.arange(columns)

        def masked(s):
            mask, fill = random_mask(rng, rows, columns, documents), rng.choice(FILLS)
            if rng.random() < 0.3:
                return s + torch.zeros(mask.shape, dtype=s.dtype).masked_fill(~mask, fill)
            return s.masked_fill(~mask, fill)

        def by_hand(s, detach):
            peak = s.amax(-1, keepdim=True)
            e = (s - (peak.detach() if detach else peak)).exp()
            return e / e.sum(-1, keepdim=True)

        def with_sink(s):
            return torch.cat([s, slopes.expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1]

        def raised(s):
            peak = torch.maximum(s.amax(-1, keepdim=True), slopes).detach()
            e = (s - peak).exp()
            return e / (e.sum(-1, keepdim=True) + (slopes - peak).exp())

        def hidden(s):
            return s * random_mask(rng, rows, columns, documents)

        for _ in range(rng.randint(0, 2)):
            s = rng.choice(
                [
                    lambda s: 3 * torch.tanh(s / 3),
                    lambda s: s * 40,
                    lambda s: s - slopes * distance / 9,
                    lambda s: s + table[distance.clamp(-3, 3) + 3],
                    lambda s: s * random_scores(rng, q.cos(), k),
                    lambda s: s - s.mean(rng.choice((-1, -2)), keepdim=True),
                    lambda s: s + s.mT if rows == columns else s,
                    lambda s: s.flatten(0, -2).sin().view(s.shape),
                    lambda s: s + s.mean(0) if s.ndim > 2 else s,
                ]
            )(s)
        s = masked(s) if rng.random() < 0.7 else s
        p = rng.choice(
            [
                *[lambda s: s.softmax(-1)] * 4,
                lambda s: s.softmax(-2),
                lambda s: s.log_softmax(-1).exp(),
                lambda s: (
                    s.softmax(-1) - slopes * masked(random_scores(rng, q.sin(), k)).softmax(-1)
                ),
                lambda s: hidden(s.softmax(-1)) * 2,
                lambda s: s.softmax(-1).masked_fill(s < -1e3, 0),
                lambda s: by_hand(s, rng.random() < 0.5),
                lambda s: hidden(torch.sigmoid(s)),
                lambda s: torch.sigmoid(s).cumsum(-1),
                lambda s: s.relu().tril() ** 2,
                with_sink,
                raised,
            ]
        )(s)
        exits = [
            *[lambda: p @ v] * 4,
            lambda: v.mT @ p.mT,
            lambda: p.mT @ q,
            lambda: (p[..., None] * v[..., None, :, :]).sum(-2),
            lambda: (p * p).sum(rng.choice((-1, -2, (-1, -2), (0, -1)))),
            lambda: s.logsumexp(-1).clamp(min=-99),
            lambda: p.gather(-1, (documents[:rows, None] % columns).expand(*p.shape[:-1], 1)),
        ]
        return [rng.choice(exits)() for _ in range(rng.choice((1, 1, 2)))]

    return formula


def assert_same(ours, theirs, noise=0):
    ours, theirs = np.asarray(ours), theirs.detach().numpy()
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    np.testing.assert_allclose(ours, theirs, rtol=1e-7, atol=max(1e-9 * scale, 4 * noise))


@pytest.mark.parametrize("seed", SEEDS)
def test_chains_match_pytorch(seed, small_tiles):
    rng = random.Random(seed)
    batch, rows = rng.choice([(), (3,), (2, 2), (1, 2)]), rng.choice((24, 32, 37, 48))
    columns, depth = rng.choice((rows, rows, 29, 40)), rng.choice((2, 3, 9))
    shared = batch if rng.random() < 0.7 else (*batch[:-1], 1)[: len(batch)]
    arrays = [normal(*batch, rows, depth), normal(*shared, columns, depth, seed=1)]
    arrays += [normal(*shared, columns, 2, seed=2), normal(*batch, 1, 1, seed=3), normal(7, seed=4)]
    documents = torch.tensor(sorted(rng.randrange(4) for _ in range(48)))
    formula = random_formula(seed, documents)
    ours = ow.from_torch(formula)

    order = rng.choice((1, 1, 2))
    expected = derivatives(formula, arrays, torch.float64, order)
    found = derivatives(ours, arrays, torch.float64, order)
    # A row that sees nothing is NaN, and where that spreads in a gradient is anyone's choice.
    is_finite = all(x.isfinite().all() for x in expected)
    count = len(expected) if is_finite else len(expected) - order * len(arrays)
    for x, y in list(zip(found, expected, strict=True))[:count]:
        assert_same(x.detach(), y)

    def total(function, *x):
        return sum((y * y).sum() for y in function(*x))

    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    if is_finite:
        slopes = ow.jit(ow.grad(lambda *x: total(ours, *x), (0, 1)))
        expected = torch.autograd.grad(total(formula, *leaves), leaves[:2])
        # Where large terms cancel, PyTorch's own result moves with the last bits of the inputs.
        nudged = torch.autograd.grad(
            total(formula, *(x * (1 + 2**-50) for x in leaves)), leaves[:2]
        )
        found = slopes(*(x.astype(float) for x in arrays))
        for x, y, z in zip(found, expected, nudged, strict=True):
            assert_same(x, y, float((y - z).abs().max()))

    # What is not finite must show wherever the formula lets it, behind a mask too.
    with torch.no_grad():
        spoilt = leaves[rng.randrange(3)]
        spoilt.view(-1)[rng.randrange(spoilt.numel())] = math.nan
        for x, y in zip(ours(*leaves), formula(*leaves), strict=True):
            assert_same(x, y)
