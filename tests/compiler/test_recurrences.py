"""Recurrences run in independent tiles, as one kernel on a grid, and linear ones in chunks."""

import functools

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal
from on_device import redirect

import opwright as ow
from opwright.targets.llvm import team


@ow.primitive
def linear(a, b):
    return ow.scan(lambda h, x: (x[0] * h + x[1],) * 2, ow.zeros(b.shape[1:], b.dtype), (a, b))[1]


@ow.primitive
def selective(x, decay, c):
    def step(h, inputs):
        x, c = inputs
        h = ow.exp(-x[..., None] * x[..., None] * decay * decay) * h + x[..., None] * c[:, None]
        return h, (h * c[:, None]).sum(-1)

    return ow.scan(step, ow.zeros((x.shape[1], *decay.shape)), (x, c))[1]


def step_by_step(a, b):
    h, found = b.dtype.type(0), np.empty_like(b)
    with np.errstate(all="ignore"):
        for n in range(len(b)):
            h = found[n] = a[n] * h + b[n]
    return found


def launches(function, *shapes):
    arrays = [np.empty(shape, np.float32) for shape in shapes]
    return sum(
        x.repeats for x in ow.explain(function, *arrays, backward=True, target="triton").kernels
    )


def test_launches_do_not_grow_with_the_steps():
    assert launches(linear, (2048, 4, 256), (2048, 4, 256)) <= 4
    assert launches(ow.primitive(lambda x: ow.cumsum(x, 1)), (8, 4096, 512)) <= 6
    assert launches(selective, (2048, 4, 512), (512, 16), (2048, 4, 16)) <= 8


def test_a_long_linear_recurrence_runs_in_chunks():
    a, b = 1 - abs(normal(20_001)) / 1000, normal(20_001, seed=1)
    assert_close(linear(a, b), step_by_step(a.astype(float), b.astype(float)), 3e-6)
    steps = sorted(x.repeats for x in ow.explain(linear, a, b).kernels)
    assert {65, 308} <= set(steps)


@pytest.mark.parametrize("case", ["amplifies", "overflows", "overflows in truth", "vanishes"])
def test_chunks_give_way_where_they_would_be_wrong(case):
    a, b = (
        np.full(20_001, 2 if case == "amplifies" else 1, np.float32),
        np.zeros(20_001, np.float32),
    )
    if case == "amplifies":  # It rests at 1, which chunks would find as 2**65 - 2**65.
        b[0], b[1:] = 1, -1
    elif case == "overflows":  # Only a sum that starts within the second chunk does.
        b[[0, 70, 71]] = -3e38, 3e38, 3e38
    elif case == "overflows in truth":
        b[[0, 70, 71]] = 3e38, 3e38, -3e38
    else:
        a[:], b[0] = 1e-9, np.inf
    assert_equal(linear(a, b), step_by_step(a, b))


def test_a_moving_average_of_a_constant_does_not_drift():
    x = np.full(20_001, 1000, np.float32)
    average = ow.jit(lambda x: ow.scan(lambda h, x: (h + 1e-5 * (x - h), h), x[0], x)[1])
    assert_equal(average(x), x)


@pytest.mark.parametrize("target_name", ["triton", "opencl"])
def test_a_sum_of_the_carry_leaves_out_its_tiles_padding(target_name, monkeypatch):
    def centred(h, x):
        return h - h.sum(0, keepdims=True) + x + 1, None

    x = normal(3, 2, 3)
    expected = functools.reduce(lambda h, x: centred(h, x)[0], x, x[0])
    redirect(monkeypatch, target_name)
    assert_close(ow.jit(lambda x: ow.scan(centred, x[0], x)[0])(x), expected)


def test_a_loop_starts_again_when_it_needs_guarded_products():
    @ow.primitive
    def roots(x):
        return ow.scan(lambda h, x: (h + ow.where(x > 0, ow.sqrt(x), 0), None), ow.zeros(9), x)[0]

    x = torch.tensor([[4.0], [0.0], [1.0]]).repeat(1, 9).requires_grad_()
    (roots(x) ** 2).sum().backward()
    assert_equal(x.grad[:, 0], [1.5, 0, 3])


def test_tiles_give_the_same_bits_on_any_number_of_threads(monkeypatch):
    shapes = (12, 1, 1024), (1024, 16), (12, 1, 16)
    found = []
    for cores in (1, 4):
        monkeypatch.setattr(team, "cores", lambda cores=cores: cores)
        arrays = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
        loss = ow.jit(ow.grad(lambda *x, cores=cores: selective(*x).sum() * cores, (0, 1, 2)))
        found.append([x / cores for x in loss(*arrays)])
    for x, y in zip(*found, strict=True):
        assert_equal(x, y)
