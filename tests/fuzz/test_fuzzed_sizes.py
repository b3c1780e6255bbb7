"""Random programs that compute with their shapes, called at many sizes and held against PyTorch.

The sizes include 0 and 1, and ones that are equal to each other, or to a constant, by chance.
"""

import math
import os
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_close, derivatives, normal
from torch.nn import functional

import opwright as ow
from opwright.runtime import versions

SEEDS = range(*map(int, os.environ.get("OPWRIGHT_TEST_SEEDS", "0:8").split(":")))
WIDTH = 8
LENGTHS = (0, 1, 2, 3, 4, 5, 7, 8, 8, 9, 12, 16, 17, 24, 33, 64, 70, 130)

OURS = SimpleNamespace(
    **{x: getattr(ow, x) for x in ("concat", "where", "arange", "softmax", "tanh", "ones")},
    **{x: getattr(ow, x) for x in ("conv1d", "cumsum", "flip", "roll", "tril", "max_pool1d")},
    pad=lambda x, before, after: ow.pad(x, ((0, 0), (before, after), (0, 0))),
    scan=ow.scan,
)


def python_scan(step, carry, xs):
    ys = [(carry := step(carry, x)[0]) for x in xs]
    return carry, torch.stack(ys)


THEIRS = SimpleNamespace(
    **{x: getattr(torch, x) for x in vars(OURS) if hasattr(torch, x)},
    pad=lambda x, before, after: functional.pad(x, (0, 0, before, after)),
    scan=python_scan,
)


def attention(xp, x, y, w):
    scores = x @ y.swapaxes(1, 2) / 4
    is_seen = xp.arange(x.shape[1])[:, None] + 2 >= xp.arange(y.shape[1])
    return xp.softmax(xp.where(is_seen, scores, -math.inf), -1) @ y


def heads(xp, x, y, w):
    batch, length, width = x.shape
    q = (x @ w).reshape(batch, length, 2, width // 2).swapaxes(1, 2)
    return (xp.softmax(q @ q.swapaxes(2, 3) / 4, -1) @ q).swapaxes(1, 2).reshape(x.shape)


def in_pairs(xp, x, y, w):
    pairs = x.shape[1] // 2
    return x[:, : 2 * pairs].reshape(x.shape[0], pairs, 2, WIDTH).sum(2)


def in_blocks(xp, x, y, w):
    x = xp.pad(x, 0, -x.shape[1] % 4)
    blocks = x.reshape(x.shape[0], x.shape[1] // 4, 4, WIDTH)
    return (blocks - blocks.mean(2)[:, :, None]).reshape(x.shape)


def windowed(xp, x, y, w):
    image = xp.pad(x, 1, 2).swapaxes(1, 2)
    return xp.conv1d(image, w[..., None] * xp.ones(3, dtype=w.dtype), None, 2).swapaxes(1, 2)


def recurrent(xp, x, y, w):
    steps = xp.pad(x, 1, 0).swapaxes(0, 1)
    return xp.scan(lambda h, x: (xp.tanh(h * w[0] + x),) * 2, steps[0], steps)[1].swapaxes(0, 1)


def written(xp, x, y, w):
    copy = x * 1
    copy[:, 1::2] = x[:, 1::2] * w[1]
    return copy


STEPS = [
    attention,
    heads,
    in_pairs,
    in_blocks,
    windowed,
    recurrent,
    written,
    lambda xp, x, y, w: xp.tanh(x @ w),
    lambda xp, x, y, w: x + y if x.shape == y.shape else x * 2,
    lambda xp, x, y, w: x + y[:, 1:] if x.shape[1] + 1 == y.shape[1] else -x,
    lambda xp, x, y, w: x * w[0] if x.shape[1] > WIDTH else x + w[1],
    lambda xp, x, y, w: x * {2: 0.5, 8: 3}.get(x.shape[1], 1),
    lambda xp, x, y, w: x / math.sqrt(x.shape[1] + 1),
    lambda xp, x, y, w: x / (math.prod(x.shape) + 1) * len(y),
    lambda xp, x, y, w: x - x.sum(1)[:, None] / max(x.shape[1], 1),
    lambda xp, x, y, w: x + y.sum((0, 1)) / (y.shape[1] + 1),
    lambda xp, x, y, w: x[:, 1:] - x[:, :-1],
    lambda xp, x, y, w: x[:, -5:],
    lambda xp, x, y, w: x[:, ::3],
    lambda xp, x, y, w: x[:, x.shape[1] // 2 :],
    lambda xp, x, y, w: x[:, : y.shape[1]] * y[:, : x.shape[1]],
    lambda xp, x, y, w: xp.concat([y, x], 1),
    lambda xp, x, y, w: xp.concat([x[..., 4:], -x[..., :4]], 2),
    lambda xp, x, y, w: xp.softmax(x, 1),
    lambda xp, x, y, w: xp.cumsum(x, 1) / 8,
    lambda xp, x, y, w: xp.flip(x, (1,)) + xp.roll(x, 1, 1),
    lambda xp, x, y, w: xp.tril(x @ x.swapaxes(1, 2)) @ x / 32,
    lambda xp, x, y, w: x[:, xp.arange(x.shape[1]) // 2],
    lambda xp, x, y, w: x * (xp.arange(x.shape[1]) % 3)[:, None],
    lambda xp, x, y, w: x + (x[..., None] * xp.arange(x.shape[1] % 3)).sum(3),
    lambda xp, x, y, w: x.swapaxes(0, 1).reshape(x.shape),
    lambda xp, x, y, w: x.swapaxes(1, 2).reshape(x.shape),
    lambda xp, x, y, w: x.reshape(x.shape[0] * x.shape[1], WIDTH)[1:].sum(0) / 8 + x,
    lambda xp, x, y, w: xp.max_pool1d(xp.pad(x, 1, 1).swapaxes(1, 2) + 0, 2).swapaxes(1, 2),
]
DOORS = [
    lambda program: ow.primitive(lambda *x: program(OURS, *x)),
    lambda program: ow.jit(lambda *x: program(OURS, *x)),
    lambda program: ow.from_torch(lambda *x: program(THEIRS, *x)),
    lambda program: torch.compile(lambda *x: program(THEIRS, *x), backend="opwright"),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_size_gives_what_pytorch_does(seed, request, monkeypatch):
    monkeypatch.setattr(versions, "_UNPROVED", ())
    rng = random.Random(seed)
    if rng.random() < 0.3:
        request.getfixturevalue("small_tiles")
    door = seed % len(DOORS)
    # PyTorch code would unroll its loop for each length.
    steps = rng.choices([x for x in STEPS if door < 2 or x is not recurrent], k=rng.randint(1, 4))

    def program(xp, x, y, w):
        for step in steps:
            x = step(xp, x, y, w)
        return x

    torch.compiler.reset()
    compiled, batch = DOORS[door](program), rng.choice((2, 3, 8))
    offset = rng.choice((None, 0, 1))
    for _ in range(int(os.environ.get("OPWRIGHT_TEST_SIZES", 6))):
        batch = batch if rng.random() < 0.7 else rng.choice((1, 2, 3, 8, 12))
        length = rng.choice(LENGTHS)
        other = rng.choice(LENGTHS[1:]) if offset is None or rng.random() < 0.2 else length + offset
        shapes = (batch, length, WIDTH), (batch, max(other, 1), WIDTH), (WIDTH, WIDTH)
        arrays = [normal(*shape, seed=n) / 2 for n, shape in enumerate(shapes)]
        expected = derivatives(lambda *x: program(THEIRS, *x), arrays, torch.float64, order=1)
        with torch._dynamo.config.patch(recompile_limit=64):
            found = derivatives(compiled, arrays, torch.float64, order=1)
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs, 1e-9)


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_an_export_gives_what_pytorch_does(seed, tmp_path):
    rng = random.Random(seed)
    steps = rng.choices(STEPS, k=rng.randint(1, 3))

    def program(xp, x, y, w):
        for step in steps:
            x = step(xp, x, y, w)
        return x

    def arrays(batch, length):
        shapes = (batch, length, WIDTH), (batch, length, WIDTH), (WIDTH, WIDTH)
        return [normal(*shape, dtype=float, seed=n) / 2 for n, shape in enumerate(shapes)]

    function, path = lambda *x: program(OURS, *x), tmp_path / "f.safetensors"
    try:
        ow.export(function, path, *arrays(3, 9), shapes="b t _, b t _, _ _")
    except ow.Error as error:
        assert "needs a trace for each length" in str(error)
        ow.export(function, path, *arrays(3, 9))
        sizes = [(3, 9)]
    else:
        sizes = [(rng.choice((1, 2, 8)), rng.choice(LENGTHS[1:])) for _ in range(4)]
    loaded = ow.load_exported(path)
    for given in (arrays(*x) for x in sizes):
        expected = derivatives(lambda *x: program(THEIRS, *x), given, torch.float64, order=1)
        for ours, theirs in zip(
            derivatives(loaded, given, torch.float64, 1), expected, strict=True
        ):
            assert_close(ours, theirs, 1e-9)
