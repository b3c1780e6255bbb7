"""No size is a cliff: one more element along any axis changes a plan's memory only a little."""

import numpy as np
import pytest

import opwright as ow


def floats(*shape):
    return np.empty(shape, np.float32)


def attention(length=2048, width=64, heads=2):
    def formula(q, k, v):
        seen = ow.arange(length)[:, None] >= ow.arange(length)
        return ow.softmax(ow.where(seen, q @ k.swapaxes(-1, -2), -1e9)) @ v

    return formula, *[floats(heads, length, width)] * 3


def row_loss(rows=2048, width=64, classes=8192):
    def formula(x, weight):
        return ow.cross_entropy(x @ weight.T, ow.arange(rows) % classes)

    return formula, floats(rows, width), floats(classes, width)


def convolution(channels=32, outputs=32, side=32, taps=3, batch=8, stride=1):
    def formula(x, weight):
        return ow.conv2d(x, weight, stride=stride, padding=taps // 2)

    return formula, floats(batch, channels, side, side), floats(outputs, channels, taps, taps)


def depthwise(channels=32, side=64, taps=3):
    def formula(x, weight):
        return ow.conv2d(x, weight, padding="same", groups=channels)

    return formula, floats(8, channels, side, side), floats(channels, 1, taps, taps)


def pooling(taps=3):
    return lambda x: ow.max_pool2d(x, taps, 1, taps // 2), floats(8, 32, 64, 64)


def dequantised(rows=64, width=1024):
    def formula(x, codes, scales):
        return x @ (codes * scales.detach()).T

    return formula, floats(rows, width), np.empty((2048, width), np.int8), floats(2048, 1)


def experts(tokens=1024, count=16):
    def formula(x, weights, chosen):
        return x[:, None, None] @ weights[chosen]

    return formula, floats(tokens, 256), floats(count, 256, 256), np.zeros((tokens, 2), int)


def recurrence(steps=256, width=256, states=16):
    def formula(x, decay, c):
        def step(h, inputs):
            h = ow.exp(inputs[0][..., None] * decay) * h + inputs[1][:, None]
            return h, (h * inputs[1][:, None]).sum(-1)

        return ow.scan(step, ow.zeros((4, width, states)), (x, c))[1]

    return formula, floats(steps, 4, width), floats(width, states), floats(steps, 4, states)


def powers(first, last):
    return [1 << n for n in range(first.bit_length() - 1, last.bit_length())]


SWEEPS = [
    (attention, "length", powers(256, 8192)),
    (attention, "width", powers(16, 512)),
    (row_loss, "rows", powers(128, 8192)),
    (row_loss, "width", powers(32, 4096)),
    (row_loss, "classes", powers(512, 65536)),
    (convolution, "channels", [1, 2, 3, 4, 8, 15, 16, 128]),
    (convolution, "outputs", [1, 2, 3, 4, 8, 16]),
    (convolution, "side", [7, 8, 16, 64, 256]),
    (convolution, "taps", [1, 3, 7, 16]),
    (convolution, "batch", [2, 6, 16]),
    (convolution, "stride", [1, 2, 4]),
    (depthwise, "taps", [2, 3, 8, 16]),
    (depthwise, "side", [7, 16, 128]),
    (pooling, "taps", [2, 4, 5, 8]),
    (dequantised, "rows", [1, 4, 16, 2048]),
    (dequantised, "width", powers(16, 4096)),
    (experts, "tokens", [8, 64, 4096]),
    (experts, "count", [2, 16, 256]),
    (recurrence, "steps", [16, 256, 8192]),
    (recurrence, "width", [32, 64, 256, 1024]),
    (recurrence, "states", [4, 8, 16, 32, 64]),
]
CACHE = 4 << 20


@pytest.mark.parametrize(
    ("make", "axis", "sizes"),
    SWEEPS,
    ids=lambda x: getattr(x, "__name__", x if isinstance(x, str) else ""),
)
def test_memory_has_no_cliff(make, axis, sizes):
    def planned(size):
        formula, *arrays = make(**{axis: size})
        report = ow.explain(ow.primitive(formula), *arrays, backward=True)
        # What is saved for the backward pass lies outside the arena.
        largest = max(x.bytes for kernel in report.kernels for x in kernel._action.buffers)
        return report.arena_bytes + largest + sum(x.nbytes for x in arrays) + CACHE

    for size in sizes:
        here, following = planned(size), planned(size + 1)
        assert 1 / 2 < following / here < 2, size
