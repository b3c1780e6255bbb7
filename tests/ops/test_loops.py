"""`scan`, `chunked` and `checkpoint`. Their values and derivatives are rows of `cases/loops.py`."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, f32, normal, peak_growth

import opwright as ow
from opwright import nn

WAYS = {"eager": lambda f: f, "primitive": ow.primitive, "jit": ow.jit}
each_way = pytest.mark.parametrize("compiled", WAYS.values(), ids=WAYS)


def recurrence(xs, w, u, every=None):
    def step(state, x):
        return ow.stateful_update(x, state, w, u)

    return ow.scan(step, ow.zeros((xs.shape[1], len(u))), xs, checkpoint_every=every)[1]


def test_ten_thousand_steps_compile_no_more_than_ten():
    w, u = normal(24, 20) / 4, normal(24, 24, seed=1) / 8
    op, long = ow.primitive(recurrence), normal(10_000, 3, 20)
    few, many = (
        sum(len(kernel.source) for kernel in ow.explain(op, xs, w, u, backward=True).kernels)
        for xs in (long[:10], long)
    )
    assert many < 1.05 * few
    leaf = torch.tensor(u, requires_grad=True)
    op(torch.tensor(long), w, leaf).sum().backward()

    reference = torch.nn.RNN(20, 24, bias=False).double()
    reference.load_state_dict({"weight_ih_l0": torch.tensor(w), "weight_hh_l0": torch.tensor(u)})
    reference(torch.tensor(long).double())[0].sum().backward()
    assert_close(leaf.grad, reference.weight_hh_l0.grad, 1e-4)


def test_a_selective_scan_need_not_keep_every_state():
    def loss(x, b, a, every):
        def step(state, given):
            state = ow.exp(-abs(a)) * state + given[0][:, None] * given[1]
            return state, (state * given[1]).sum(-1)

        return ow.scan(step, ow.zeros(a.shape), (x, b), checkpoint_every=every)[1].sum()

    args = normal(1024, 64), normal(1024, 32, seed=1), normal(64, 32, seed=2)
    gradient, all_states = ow.jit(ow.grad(loss, (0, 1, 2))), 1024 * 64 * 32 * 4
    assert ow.explain(gradient, *args, None).arena_bytes > all_states
    assert ow.explain(gradient, *args, 32).arena_bytes < all_states / 8
    for sparing, plain in zip(gradient(*args, 32), gradient(*args, None), strict=True):
        assert_close(sparing, plain, 1e-5)


@each_way
def test_carries_are_trees_and_numbers_take_the_dtype_they_meet(compiled):
    def step(carry, x):
        swapped = {"b": carry["a"], "a": carry["b"], "n": carry["n"] + 1, "sum": carry["sum"] + x}
        return swapped, None

    run = compiled(lambda xs: ow.scan(step, {"a": xs[0], "b": xs[1], "n": 0, "sum": 0.1}, xs))
    last, ys = run(ow.tensor(np.float64([1, 2, 4])))
    assert ys is None and last["sum"].dtype == ow.float64
    assert {name: x.item() for name, x in last.items()} == {"a": 2, "b": 1, "n": 3, "sum": 7.1}


@pytest.mark.parametrize("make", [ow.tensor, torch.tensor])
def test_a_step_sees_the_present_value_of_what_it_captures_and_gives_it_a_gradient(make):
    compiles = []
    for value in (2.0, 3.0):
        w = make(value, requires_grad=True)
        last, _ = ow.scan(lambda total, x, w=w: (total * w + x, None), 0.0, make([1.0, 0, 0, 0]))
        last.backward()
        assert (last.item(), w.grad.item()) == (value**3, 3 * value**2)
        compiles.append(ow.stats().compiles)
    assert compiles[0] == compiles[1]


def test_no_steps_at_all():
    def total(start, xs):
        last, ys = ow.scan(lambda carry, x: (carry * x, carry), start, xs)
        assert ys.shape == (0, 2)
        return (last * 3).sum()

    value, slope = ow.value_and_grad(total)(f32(1, 2), np.ones((0, 2), np.float32))
    assert value == 9 and slope.tolist() == [3, 3]


@pytest.mark.parametrize("every", [None, 3])
def test_each_step_draws_anew_and_the_gradient_sees_the_same_draws(every):
    x = ow.full((8, 64), 3.0, requires_grad=True)
    ow.seed(0)
    _, y = ow.scan(lambda _, x: (None, ow.dropout(x, 0.25) ** 2), None, x, checkpoint_every=every)
    y.sum().backward()
    assert len({tuple(row) for row in y.tolist()}) == 8
    assert_close(x.grad, 2 * y.numpy() / 3)


def test_guards_and_index_checks_hold_inside_a_loop():
    def roots(xs):
        return ow.scan(lambda t, x: (t + ow.where(x > 0, ow.sqrt(x), 2 * x), None), 0.0, xs)[0]

    assert_close(ow.grad(roots)(f32(9, -4, 0, 9)), [1 / 6, 2, 2, 1 / 6])
    assert_close(
        ow.grad(lambda x: ow.chunked(lambda x: ow.sqrt(x) * 0, size=2)(x).sum())(f32(1, 4, 0, 9)),
        [0] * 4,
    )
    table, calls = ow.tensor([1.0, 2.0]), ow.zeros(())

    @ow.jit
    def look_up(ids):
        calls.copy_(calls + 1)
        return ow.scan(lambda total, n: (total + table[n], None), 0.0, ids)[0]

    assert look_up(np.array([0, 1, 1])) == 5
    with pytest.raises(IndexError, match="index 2 is out of range"):
        look_up(np.array([0, 2, 1]))
    assert calls.item() == 1


def test_sorts_and_transforms_run_inside_loops_on_any_thread():
    x = normal(64, 40, 300)
    found = ow.chunked(lambda x: ow.sort(abs(ow.rfft(x))), size=2)(x)
    assert_close(found, np.sort(abs(np.fft.rfft(x.astype(float)))))


OUTSIDE = ow.zeros(())


def writes_outside(carry, x):
    OUTSIDE.copy_(x)
    return carry, None


def leaks(xs):
    seen = []
    ow.scan(lambda carry, x: (carry, seen.append(x)), 0.0, xs)
    return seen[0] * 2


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("one length on axis 0", lambda: ow.scan(lambda c, x: (c, x), 0.0, (f32(1), f32(1, 2)))),
        ("must return .carry, y.", lambda: ow.scan(lambda c, x: c, 0.0, f32(1))),
        (
            r"turns float32 \(\) into float32 \(2,\)",
            lambda: ow.scan(lambda c, x: (x, x), 0.0, normal(3, 2)),
        ),
        ("turns int64", lambda: ow.scan(lambda c, x: (c + x, x), np.array(0), f32(1))),
        ("got a carry like", lambda: ow.scan(lambda c, x: ((c, c), x), 0.0, f32(1))),
        ("cannot change a tensor from outside", lambda: ow.scan(writes_outside, 0.0, f32(1))),
        ("has no value outside it", lambda: ow.primitive(leaks)(f32(1))),
        ("1 or more", lambda: ow.scan(lambda c, x: (c, x), 0.0, f32(1), checkpoint_every=0)),
        ('reduction="none"', lambda: ow.chunked(ow.sum, size=2)(f32(1, 2, 3))),
        (
            "Pass a weight by keyword",
            lambda: ow.chunked(ow.linear, size=2)(normal(4, 3), normal(5, 3)),
        ),
        ("2 axes for 1", lambda: ow.chunked(ow.exp, axis=(0, None), size=2)(f32(1))),
    ],
)
def test_mistakes(message, call):
    with pytest.raises(ow.Error, match=message):
        call()


LOGITS = """
    import numpy as np
    import opwright as ow

    random = np.random.default_rng(0)
    x = ow.tensor(random.standard_normal((2048, 32), np.float32), requires_grad=True)
    w = ow.tensor(random.standard_normal((50_257, 32), np.float32) / 8, requires_grad=True)
    labels = random.integers(0, 50_257, 2048)

    def losses(x, labels):
        return ow.cross_entropy(ow.linear(x, w), labels, reduction="none")

    def work():
        ow.chunked(losses, size=100)(x, labels).mean().backward()

    def check():
        import torch

        rows, weight = (torch.tensor(t.numpy()).double().requires_grad_() for t in (x, w))
        for part, chosen in zip(rows.split(512), torch.tensor(labels).split(512)):
            (torch.nn.functional.cross_entropy(part @ weight.T, chosen) / 4).backward()
        for ours, theirs in ((x, rows), (w, weight)):
            error = abs(ours.grad.numpy() - theirs.grad.numpy()).max()
            assert error < 1e-5 * theirs.grad.abs().max()
"""


def test_chunked_cross_entropy_holds_a_fraction_of_its_logits():
    assert peak_growth(LOGITS) < 2048 * 50_257 * 4 / 3


def test_a_checkpoint_frees_what_is_inside_it():
    def block(x, w):
        for _ in range(4):
            x = ow.tanh(x @ w) * x
        return x

    def loss(x, w, wrapper):
        for _ in range(8):
            x = wrapper(block)(x, w)
        return x.sum()

    args, gradient = (normal(512, 64), normal(64, 64) / 2), ow.jit(ow.grad(loss, 1))
    plain, sparing = (
        ow.explain(gradient, *args, way).arena_bytes for way in (ow.primitive, ow.checkpoint)
    )
    assert sparing < plain / 2
    assert_close(gradient(*args, ow.checkpoint), gradient(*args, ow.primitive), 1e-4)


@pytest.mark.parametrize("compiled", [WAYS["eager"], ow.jit])
def test_a_checkpoint_changes_no_gradient_draw_or_running_statistic(compiled):
    def run(wrapper):
        ow.seed(0)
        layer, statistics = nn.Linear(5, 6), (ow.zeros(6), ow.ones(6))

        def block(x):
            return ow.dropout(ow.batch_norm(layer(x), *statistics, training=True))

        step = compiled(lambda x: (wrapper(block)(x) ** 3).sum().backward())
        for seed in range(2):
            step(ow.tensor(normal(9, 5, seed=seed)))
        return layer.weight.grad, *statistics

    for found, expected in zip(run(ow.checkpoint), run(lambda f: f), strict=True):
        assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_long_running_sums_do_not_drift(axis):
    x = np.full((1_000_000, 1) if axis else (100_000, 16), 0.1, np.float32)
    assert_equal(ow.cumsum(x, 0), np.cumsum(x, 0, float).astype(np.float32))


def test_running_sums_of_every_tail_and_kind():
    for length in (*range(1, 35), 67):
        x = np.arange(3 * length).reshape(3, length) % 5
        assert_equal(ow.cumsum(x.astype(np.int8), 1), x.cumsum(1))
    assert_equal(ow.cumsum(x[::-1, ::2] > 1), (x[::-1, ::2] > 1).cumsum())
    assert_equal(ow.cumsum(x * 1j, 1), (x * 1j).cumsum(1))
    assert_equal(ow.cumsum(f32(1, np.inf, 2, np.nan, 3)), [1, np.inf, np.inf, np.nan, np.nan])


def test_a_weights_gradient_is_a_long_sum_too():
    tenths = np.full(10**6, 0.1, np.float32)
    slope = ow.grad(lambda w: ow.scan(lambda _, x: (None, x * w), None, tenths)[1].sum())(1.0)
    assert slope.item() == pytest.approx(100_000, rel=1e-6)


def test_a_look_up_in_a_step_touches_only_its_rows():
    def loss(table, ids):
        return ow.scan(lambda s, n: (ow.sin(s + table[n]) * table[n + 1], s), table[0], ids)[
            1
        ].sum()

    table, ids = normal(20_000, 16), np.arange(50) % 7
    report = ow.explain(ow.jit(ow.grad(loss)), table, ids)
    assert sum(kernel.bytes for kernel in report.kernels if kernel.repeats > 1) < table.nbytes
    assert ow.gradcheck(loss, table[:9], ids[:12], order=2)


@pytest.mark.parametrize(("start", "dtype"), [(0.0, ow.float16), (0, ow.int8), (0, ow.float64)])
def test_a_number_as_the_carry_never_widens(start, dtype):
    last, ys = ow.scan(lambda c, x: (c + x, (c + x).sum()), start, np.ones((1, 3), dtype)[0])
    assert last.dtype == dtype and ys.tolist() == [1, 2, 3]
    with pytest.raises(TypeError, match="turns float32"):
        ow.scan(lambda c, x: (x, c), 0.5, np.arange(3))


def test_a_carry_that_nothing_uses_gives_no_gradient():
    used, unused = (ow.ones((2, 2), requires_grad=True) for _ in range(2))
    start = ow.ones(2), ow.full(2, np.inf)
    _, ys = ow.scan(
        lambda c, x: ((c[0] @ used, c[1] @ unused), c[0].sum()), start, normal(2, 3), axis=1
    )
    ys.sum().backward()
    assert ys.shape == (3,) and unused.grad is None and used.grad.tolist() == [[5, 5], [5, 5]]


def test_a_checkpointed_module_is_still_trained_and_copied():
    model = nn.Module()
    model.layer = ow.checkpoint(nn.Linear(2, 1))
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]
    twin = copy.deepcopy(model)
    twin.layer(ow.ones(2)).backward()
    assert [x.grad is None for x in (*model.parameters(), *twin.parameters())] == [
        True,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("compiled", [ow.primitive, ow.jit, ow.checkpoint])
def test_a_numpy_buffer_is_read_at_each_use(compiled):
    def picks(x):
        mask, found = np.zeros(3), []
        for n in range(3):
            mask[:] = np.arange(3) == n
            found.append((x * mask).sum())
        return ow.stack(found)

    assert compiled(picks)(f32(1, 2, 3)).tolist() == [1, 2, 3]
