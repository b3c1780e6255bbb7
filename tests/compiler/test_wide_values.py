"""Attention, and whatever else has its structure, never holds all its scores."""

import math
import random

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, derivatives, normal, peak_growth
from on_device import redirect
from torch.nn import functional

import opwright as ow
from opwright.compiler.graph import passes
from opwright.compiler.graph.wide import nest, skipping
from opwright.compiler.graph.wide.tiling import tile_wide_values
from opwright.compiler.traits import Costs
from opwright.ir.graph import Graph
from opwright.targets.llvm import team
from opwright.targets.reference.evaluator import evaluate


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


def scores_of(q, k):
    return q @ k.mT / 8


def distance_of(q):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(q.shape[-2])


def hide(scores):
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)


def with_sinks(q, k, v, table):
    scores = hide(scores_of(q, k))
    sinks = table[0].view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ v


def two_softmaxes(q, k, v, table):
    first, second = (hide(scores_of(*x)) for x in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))
    return (first.softmax(-1) - table[0, 0] * second.softmax(-1)) @ v


def grouped(q, k, v, _):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    return hide(scores_of(q, k)).softmax(-1) @ v


def not_detached(q, k, v, _):
    scores = hide(scores_of(q, k))
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def broadcast_and_summed(q, k, v, _):
    weights = hide((q[..., None, :] * k[..., None, :, :]).sum(-1)).softmax(-1)
    return (weights[..., None] * v[..., None, :, :]).sum(-2)


FORMULAS = {
    "capped": lambda q, k, v, _: hide(30 * (scores_of(q, k) / 30).tanh()).softmax(-1) @ v,
    "slopes": lambda q, k, v, table: (
        hide(scores_of(q, k) - table[0, :, None, None].abs() * distance_of(q)).softmax(-1) @ v
    ),
    "table": lambda q, k, v, table: (
        hide(scores_of(q, k) + table[distance_of(q).clamp(0, 31)].permute(2, 0, 1)).softmax(-1) @ v
    ),
    "sinks": with_sinks,
    "sigmoid": lambda q, k, v, _: (scores_of(q, k).sigmoid() * (distance_of(q) >= 0)) @ v,
    "two softmaxes": two_softmaxes,
    "grouped": grouped,
    "dropout": lambda q, k, v, _: functional.dropout(hide(scores_of(q, k)).softmax(-1), 0.1) @ v,
    "not detached": not_detached,
    "broadcast and summed": broadcast_and_summed,
    "points": lambda q, k, v, _: (
        (-(q[..., None, :3] - k[..., None, :, :3]).square().sum(-1)).exp() @ v
    ),
}


def formula_inputs(length, width=64):
    arrays = [*(normal(1, 4, length, width, seed=n) for n in range(3)), normal(32, 4, seed=3)]
    return [torch.tensor(x, requires_grad=True) for x in arrays]


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_pytorchs_formulas_need_little_memory_at_any_length(formula):
    blanks = ([*[torch.empty(1, 4, n, 64)] * 3, torch.empty(32, 4)] for n in (4096, 40960))
    short, long = (ow.explain(ow.from_torch(formula), *x, backward=True) for x in blanks)
    assert short.arena_bytes < 64e6 and long.arena_bytes <= 10 * short.arena_bytes
    assert not short.left_to_pytorch and not any("stored" in x for x in short.notes)


@pytest.mark.parametrize("name", [x for x in FORMULAS if x != "dropout"])
def test_pytorchs_formulas_at_a_length_that_no_tile_divides(name):
    arrays = [x.detach().numpy() for x in formula_inputs(389, 16)]
    expected = derivatives(FORMULAS[name], arrays, torch.float64, order=1)
    found = derivatives(ow.from_torch(FORMULAS[name]), arrays, torch.float32, order=1)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 2e-5)


def linear_loss(hidden, weight, labels):
    return functional.cross_entropy(functional.linear(hidden, weight), labels)


def planned_bytes(function, *shapes):
    arrays = [torch.empty(x, dtype=torch.int64 if len(x) == 1 else None) for x in shapes]
    return ow.explain(function, *arrays, backward=True).arena_bytes


@pytest.mark.parametrize("width", [64, 256, 257, 768, 1600, 3072])
def test_a_loss_over_a_large_vocabulary_at_any_width(width):
    ours = ow.primitive(lambda x, weight, labels: ow.cross_entropy(ow.linear(x, weight), labels))
    for function in (ours, ow.from_torch(linear_loss)):
        assert planned_bytes(function, (4096, width), (50_257, width), (4096,)) < 96e6


def test_planned_bytes_have_no_cliff():
    """Whatever is stored stays within the budget: a few values of 32 MB."""
    for width in (32, 128, 256):
        for length in (100, 256, 257, 509, 1000, 1450, 2053, 6000):
            shape = (2, 2, length, width)
            assert planned_bytes(ow.attention, shape, shape, shape) < 110e6 + 40 * math.prod(shape)


def needed_tiles(monkeypatch, function, *arrays):
    """For each loop that can skip tiles, forward and then backward, which of them it runs."""
    found = []

    def noted(*args):
        needed = skipping.needed_tiles(*args)
        found.append(needed)
        return needed

    monkeypatch.setattr(nest, "needed_tiles", noted)
    with monkeypatch.context() as inner:
        graphs = []
        inner.setattr(passes, "tile_wide_values", lambda x, **_: graphs.append(x) or x)
        ow.explain(ow.jit(ow.grad(lambda *x: ow.sin(function(*x)).sum(), (0, 1, 2))), *arrays)
    (graph,) = graphs
    tile_wide_values(graph, Costs(), [])
    return [x.squeeze() for x in evaluate(Graph(graph.inputs, tuple(found)), list(arrays))]


@pytest.mark.parametrize("fill", [-math.inf, -1e9, float(np.finfo(np.float32).min)])
def test_tiles_that_a_mask_hides_are_skipped_whatever_fills_them(monkeypatch, fill):
    def attend(q, k, v, documents):
        return ow.softmax(ow.where(documents[:, None] == documents, q @ k.T, fill)) @ v

    q, k, v = (normal(1024, 16, seed=n) for n in range(3))
    documents = np.arange(1024) // 256
    tiles = needed_tiles(monkeypatch, attend, q, k, v, documents)
    assert len(tiles) == 2 and [x.mean() for x in tiles] == [1 / 4] * 2
    v[5, 0] = math.nan  # 0 times that is NaN in every row, so its tiles must run.
    assert needed_tiles(monkeypatch, attend, q, k, v, documents)[0].mean() > 1 / 4
    assert np.isnan(ow.primitive(attend)(q, k, v, documents)[:, 0]).all()


def test_a_row_that_a_finite_fill_hides_takes_the_mean():
    q, k, v = (normal(1024, 16, seed=n) for n in range(3))
    seen = np.tril(np.ones((1024, 1024), bool), -300)
    found = ow.primitive(lambda q, k, v, x: ow.softmax(ow.where(x, q @ k.T, -1e9)) @ v)(
        q, k, v, seen
    )
    assert_close(found[:300], np.broadcast_to(v.mean(0), (300, 16)))


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_softmax_over_both_axes_beside_a_sum_over_one(monkeypatch, small_tiles, target):
    def both(xp, q, k):
        scores = q @ k.T * 5
        return xp.logsumexp(scores, (0, 1)), scores.sum(-1)

    if target != "cpu":
        redirect(monkeypatch, target)
    q, k = normal(48, 3), normal(32, 3, seed=1)
    found = ow.primitive(lambda q, k: both(ow, q, k))(q, k)
    for ours, theirs in zip(found, both(torch, torch.tensor(q), torch.tensor(k)), strict=True):
        assert_close(ours, theirs)


def test_a_hidden_layer_is_stored_and_never_tiled():
    mlp = ow.primitive(lambda x, up, down: ow.gelu(x @ up) @ down)
    arrays = (np.empty(x, np.float32) for x in [(1024, 256), (256, 1024), (1024, 256)])
    kernels = ow.explain(mlp, *arrays, backward=True).kernels
    assert [x.repeats for x in kernels if "matmul" in x.kind] == [1] * 6


def test_explain_says_why_a_matrix_is_stored():
    q = np.empty((4096, 64), np.float32)
    returned = ow.primitive(lambda q: ow.softmax(q @ q.T))
    sorted_twice = ow.primitive(lambda q: ow.sort(ow.sort(q @ q.T, 0), 1) @ q)
    assert "is stored, because it is a result" in str(ow.explain(returned, q))
    assert "because each of its axes is needed whole" in str(ow.explain(sorted_twice, q))


def test_a_gradient_may_be_asked_of_the_weights():
    def by_weights(xp, grad, q, v):
        weights = xp.softmax(q @ q.T, -1)
        return grad((weights @ v).sum(), weights)[0]

    q, v = normal(200, 4), normal(200, 4, seed=1)
    ours = ow.from_torch(lambda q, v: by_weights(torch, torch.autograd.grad, q, v))
    found = ours(torch.tensor(q, requires_grad=True), torch.tensor(v))
    assert_close(found, np.broadcast_to(v.sum(-1), (200, 200)))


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


@pytest.mark.parametrize(("queries", "size"), [(128, 1e37), (1024, 1e37), (1024, 1.2345e-37)])
def test_a_mean_of_extreme_values_is_finite(queries, size):
    def attend(q, k, v):
        return ow.softmax(q @ k.swapaxes(-1, -2) / 4) @ v

    q, k = torch.zeros(queries, 8), torch.zeros(queries, 8)
    v = torch.full((queries, 8), size)
    for x in (q, k, v):
        x.requires_grad_()
    y = ow.jit(attend)(q, k, v)
    torch.testing.assert_close(y, v.detach(), rtol=1e-5, atol=0)
    dq, dk, dv = torch.autograd.grad(y.sum(), (q, k, v))
    assert not dq.any() and not dk.any()
    torch.testing.assert_close(dv, torch.ones_like(v))


@pytest.mark.parametrize("name", ["grouped", "sinks", "two softmaxes", "dropout"])
def test_a_saturated_softmax_gives_its_scores_no_gradient(name):
    q, k, v, table = formula_inputs(160, 32)
    ow.from_torch(FORMULAS[name])(q * 1e5, k * 1e5, v, table).backward(v.detach().flip(2))
    assert not q.grad.any() and not k.grad.any() and v.grad.any()


def test_a_tiny_weight_on_a_huge_value_keeps_its_gradient():
    scores, v = np.full((128, 128), -200, np.float32), normal(128, 8)
    scores[:, :2], v[1] = (0, -18), 1e8
    expected, found = (
        derivatives(f, [scores, v], dtype, order=1)[1]
        for f, dtype in [
            (lambda s, v: s.softmax(-1) @ v, torch.float64),
            (ow.primitive(lambda s, v: ow.softmax(s) @ v), torch.float32),
        ]
    )
    assert_close(found, expected, 1e-5)
