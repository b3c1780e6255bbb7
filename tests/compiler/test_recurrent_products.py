"""Matmuls in a scan, against a loop in PyTorch."""

import numpy as np
import pytest
import torch
from helpers import assert_close, derivatives, normal

import opwright as ow
from opwright.frontend.tracing.trace import wrap
from opwright.ir import build


def python_scan(step, carry, xs, reverse=False):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[:: -1 if reverse else 1])


def formula(xp, scan, reverse=False):
    def run(xs, u, w, bias):
        def step(carry, x):
            h, total = carry
            h = xp.tanh(xp.sin(x) @ u + (h @ w.T + bias) / 8) @ w / 8
            return (h, total + x.T @ h), xp.cos(h @ w.T + bias) * x[:, :1]

        first = xs[0] @ u @ w / 64
        (h, total), hs = scan(step, (first, xs[0].T @ first), xs, reverse=reverse)
        return h, total, hs

    return run


def arrays(rows, width, steps=5):
    shapes = (steps, rows, 30), (30, width), (width, 66), (width,)
    return [normal(*shape, seed=n) / 4 for n, shape in enumerate(shapes)]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 128), (3, 70), (10, 128), (26, 9)])
def test_values_and_two_derivatives(rows, width, reverse):
    pair = ow.primitive(formula(ow, ow.scan, reverse)), formula(torch, python_scan, reverse)
    found, expected = (derivatives(f, arrays(rows, width), torch.float64) for f in pair)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-11)


def test_only_the_products_that_wait_stay_in_the_loops_and_none_is_repeated():
    def layer(xs, u, w):
        return ow.scan(lambda h, x: (ow.tanh(x @ u + h @ w),) * 2, xs[0], xs)[1]

    given = np.empty((50, 3, 64), "f"), *[np.empty((64, 64), "f") for _ in range(2)]
    kernels = ow.explain(ow.primitive(layer), *given, backward=True).kernels
    products = [x for x in kernels if "matmul" in x.kind]
    assert [x.kind.startswith("prologue") for x in products if x.repeats > 1] == [True] * 2
    assert sum(x.flops for x in products) < 6.2 * 2 * 150 * 64 * 64


def test_a_total_that_the_steps_read_stays_in_the_loop():
    def run(scan):
        def step(total, x):
            return total + x.T @ x, x @ total

        return lambda xs: scan(step, xs[0].T @ xs[0], xs)

    xs = normal(6, 4, 8)
    for ours, theirs in zip(
        run(ow.scan)(ow.tensor(xs)), run(python_scan)(torch.tensor(xs)), strict=True
    ):
        assert_close(ours, theirs, 1e-5)


def test_a_wide_product_is_not_kept_for_every_step():
    def run(xs, u, w):
        return ow.scan(lambda h, x: (h @ w + ow.exp(x @ u).sum(), None), xs[0], xs)[0]

    given = np.empty((1000, 2, 8), "f"), np.empty((8, 4096), "f"), np.empty((8, 8), "f")
    assert ow.explain(ow.primitive(run), *given, backward=True).arena_bytes < 1 << 20


def test_rows_keep_their_numbers():
    def run(xp, scan, numbers):
        def step(h, x):
            h = xp.tanh(h @ w / 8 + xp.where(numbers()[:, None] < (x > 0) * 5, x, 0))
            return h, h

        xs, w = (xp.tensor(normal(*shape)) for shape in [(5, 16, 64), (64, 64)])
        return scan(step, xs[0], xs)[1]

    found = run(ow, ow.scan, lambda: wrap(build.iota(16)))
    assert_close(found, run(torch, python_scan, lambda: torch.arange(16)), 1e-5)


def test_a_total_of_rounded_products_is_not_itself_rounded():
    def step(carry, x):
        h, total = carry
        return (h @ w, total + (x.T @ h).astype(ow.float16).astype(ow.float32)), None

    xs, w = ow.full((8, 2, 4), 128.0), ow.tensor(np.eye(4, dtype="f"))
    (_, total), _ = ow.scan(step, (xs[0], ow.zeros(4, 4)), xs)
    assert_close(total, np.full((4, 4), 8 * 2 * 128.0**2), 0)
