"""Attention, and whatever else has its structure, never holds all its scores."""

import math
import random

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, derivatives, normal, peak_growth

import opwright as ow
from opwright.targets.llvm import team


def heads(length, count=2, width=16):
    return [normal(1, n, length, width, seed=n) for n in (2 * count, count, count)]


def soft_capped(q, k, v):
    """Written by hand, with a bias by distance and a sliding window."""
    distance = ow.arange(q.shape[-2])[:, None] - ow.arange(k.shape[-2])
    scores = 30 * ow.tanh(q[:, ::2] @ k.swapaxes(-1, -2) / 30) - 0.1 * distance
    return ow.softmax(ow.where(abs(distance) < 100, scores, -math.inf)) @ v


VARIANTS = {
    "plain": ow.attention,
    "causal with dropout": lambda *x: ow.attention(*x, causal=True, dropout=0.1),
    "padding mask": lambda q, k, v: ow.attention(q, k, v, ow.arange(k.shape[-2]) < 700),
    "causal window": lambda q, k, v: ow.attention(
        q, k, v, ow.arange(q.shape[-2])[:, None] - ow.arange(k.shape[-2]) < 100, causal=True
    ),
    "learned bias by key": lambda q, k, v: ow.attention(q, k, v, k[:, :1, None, :, 0], causal=True),
    "by hand": soft_capped,
    "by einsum": lambda q, k, v: ow.einsum(
        "bhts,bhsd->bhtd", ow.softmax(ow.einsum("bhtd,bhsd->bhts", q[:, ::2], k)), v
    ),
}


@pytest.mark.parametrize("attend", VARIANTS.values(), ids=VARIANTS)
def test_memory_is_linear_in_the_length(attend):
    whole_step = ow.jit(ow.grad(lambda *x: (attend(*x) ** 2).sum(), (0, 1, 2)))
    second = ow.jit(ow.grad(lambda q, *x: (whole_step(q, *x)[1] ** 2).sum()))
    for function in (whole_step, second):
        short, long = (ow.explain(function, *heads(n)).arena_bytes for n in (4096, 16384))
        assert long < 4.5 * short
    split = ow.explain(ow.primitive(attend), *heads(16384), backward=True)
    assert split.arena_bytes < 16384**2 / 4
    assert all(kernel.bytes / kernel.repeats < 16384**2 / 4 for kernel in split.kernels)


def test_the_process_never_holds_one_heads_scores():
    code = """
        import opwright as ow

        q, k, v = (ow.randn(1, n, 8192, 16, requires_grad=True) for n in (2, 1, 1))

        def work():
            ow.attention(q, k, v, causal=True, dropout=0.1).sum().backward()

        def check():
            assert abs(v.grad.sum().item() / (2 * 8192 * 16) - 1) < 0.01
    """
    assert peak_growth(code) < 8192**2 * 4 / 3


def test_a_causal_mask_spares_the_tiles_that_it_hides():
    full, causal = (
        sum(x.flops for x in ow.explain(ow.attention, *heads(1024, width=64), causal=flag).kernels)
        for flag in (False, True)
    )
    assert causal < 0.66 * full


@pytest.mark.parametrize("causal", [False, True])
def test_dropout_is_the_same_forward_and_backward(causal):
    q, k, _ = heads(300, 1)
    eye = np.eye(300, dtype=np.float32)[None, None]
    weights = ow.attention(q, k, eye, causal=causal, dropout=0.25, key=7)
    plain = ow.attention(q, k, eye, causal=causal)
    kept = weights != 0
    assert abs(kept.sum() / (plain != 0).sum() - 0.75) < 0.01 and (kept[0, 0] != kept[0, 1]).any()

    def theirs(q, k, v):
        hidden = torch.ones(300, 300).triu(1).bool() & causal
        return (
            (q @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1)
            * torch.tensor(kept)
            / 0.75
            @ v
        )

    def ours(*x):
        return ow.attention(*x, causal=causal, dropout=0.25, key=7)

    found, expected = (derivatives(f, heads(300, 1), torch.float64) for f in (ours, theirs))
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-12)


def test_rows_that_see_nothing_give_zeros_and_any_threads_the_same_bits(monkeypatch):
    monkeypatch.setattr(team, "_chosen_threads", None)
    q, k, v = heads(700)
    mask = np.arange(700)[:, None] % 3 > 0
    both = ow.jit(ow.value_and_grad(lambda *x: (ow.attention(*x, mask) ** 2).sum(), (0, 1, 2)))
    results = []
    for threads in (1, 3, 2):
        ow.set_num_threads(threads)
        results.append(both(q, k, v)[1])
    assert not results[0][0][..., ::3, :].any() and results[0][0][..., 1::3, :].all()
    for alone, *together in zip(*results, strict=True):
        assert np.isfinite(alone).all()
        for other in together:
            assert_equal(other, alone)


def random_region(seed):
    """Scores that are transposed, reduced along either axis and multiplied from either side."""

    def function(xp, a, b, c, bias):
        rng = random.Random(seed)
        flip = rng.random() < 0.5
        scores = (b @ a.swapaxes(-1, -2)).swapaxes(-1, -2) if flip else a @ b.swapaxes(-1, -2)
        results = []
        for _ in range(rng.randint(2, 5)):
            axis = rng.choice((-1, -1, -2))
            scores = rng.choice(
                [
                    lambda s, axis=axis: xp.softmax(s, axis) * 50,
                    lambda s, axis=axis: s - s.mean(axis, keepdims=True),
                    lambda s: s - xp.logsumexp(s, -1)[..., None],
                    lambda s: xp.sin(s) + bias,
                    lambda s: s * xp.tanh(a @ c.swapaxes(-1, -2)),
                    lambda s: xp.tanh(s @ c / 99) @ b.swapaxes(-1, -2),
                    lambda s: xp.tril(s, 5),
                ]
            )(scores)
            results.append(
                rng.choice(
                    [
                        lambda s: s @ c,
                        lambda s: s.swapaxes(-1, -2) @ a,
                        lambda s: a.swapaxes(-1, -2) @ s,
                        lambda s: c.swapaxes(-1, -2) @ s.swapaxes(-1, -2),
                        lambda s: (s * s).sum(),
                        lambda s, axis=axis: xp.sin(s).sum((0, axis) if s.ndim > 2 else axis),
                    ]
                )(scores)
            )
        return results

    return function


@pytest.mark.parametrize("seed", range(24))
def test_random_regions_match_pytorch(seed):
    rng = random.Random(seed)
    batch, rows, columns = (
        rng.choice([(), (3,), (2, 2)]),
        rng.choice((131, 384, 499)),
        rng.choice((200, 700)),
    )
    arrays = [normal(*batch, n, 5, seed=m) / 2 for m, n in enumerate((rows, columns, columns))]
    arrays.append(normal(*rng.choice([(columns,), (rows, 1), (*batch, 1, 1)])))
    function = random_region(seed)
    expected = derivatives(lambda *x: function(torch, *x), arrays, torch.float64, order=1)
    found = derivatives(ow.primitive(lambda *x: function(ow, *x)), arrays, torch.float64, order=1)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-10)

    def total(xp, *x):
        return sum(xp.sin(y / 50).sum() for y in function(xp, *x))

    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    slope = ow.jit(ow.grad(lambda *x: total(ow, *x)))(*(x.astype(float) for x in arrays))
    assert_close(slope, torch.autograd.grad(total(torch, *leaves), leaves[0])[0], 1e-9)
