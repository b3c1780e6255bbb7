"""Runs generated code on 64-bit Arm, and compares it with NumPy and SciPy in float64.

make arm-check               # under QEMU
python tools/check_arm.py    # on an Arm machine
"""

import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import opwright as ow
from opwright import nn, optim
from opwright.gpt import GPT, Tokenizer

Pairs = Iterator[tuple[Any, Any]]
TOLERANCE = 2e-5
"""Of the largest expected value. Integers must be equal."""
CHECKS: list[Callable[[], Pairs]] = []
_random = np.random.default_rng(0)


def check(function: Callable[[], Pairs]) -> None:
    """A check gives pairs of what Opwright found and what is expected."""
    CHECKS.append(function)


def normal(*shape: int) -> np.ndarray:
    return _random.standard_normal(shape, np.float32)


def wide(x: Any) -> np.ndarray:
    return np.asarray(x, np.float64)


@check
def elementary_functions() -> Pairs:
    for x in (np.abs(normal(1003)), wide(np.abs(normal(1003)))):
        for name in ("exp", "log", "sin", "cos", "tanh", "sqrt", "arctan"):
            yield getattr(ow, name)(x), getattr(np, name)(wide(x))
        yield ow.erf(x), special.erf(wide(x))


@check
def nan_and_infinity() -> Pairs:
    x = np.float32([np.nan, np.inf, -np.inf, 0, 1] * 3)
    yield ow.maximum(x, 0.5), np.maximum(x, 0.5)
    yield ow.exp(x), np.exp(wide(x))
    yield ow.max(x), np.nan


@check
def subnormals() -> Pairs:
    x = np.full(1 << 20, 1e-40, np.float32)
    yield ow.multiply(x, 2.0).view(np.int32), 2 * x.view(np.int32)


@check
def integers() -> Pairs:
    for dtype in (np.int8, np.int32, np.int64):
        x = np.arange(-60, 61, dtype=dtype)
        yield ow.floor_divide(x, 7), x // 7
        yield ow.remainder(x, -7), x % -7


@check
def rounding_to_16_bits() -> Pairs:
    x = normal(1003)
    for dtype in (ow.float16, ow.bfloat16):
        yield ow.tensor(x).astype(dtype).numpy().view(np.int16), x.astype(dtype).view(np.int16)


@check
def reductions() -> Pairs:
    x = normal(37, 131)
    for axis in (0, 1):
        for name in ("sum", "max", "argmax"):
            yield getattr(ow, name)(x, axis), getattr(np, name)(wide(x), axis)
    yield ow.cumsum(x, 1), wide(x).cumsum(1)


@check
def fused_rows() -> Pairs:
    x = wide(rows := normal(37, 131))
    yield ow.softmax(rows.T, -1), special.softmax(x.T, -1)
    yield ow.layer_norm(rows), (x - x.mean(1)[:, None]) / np.sqrt(x.var(1)[:, None] + 1e-5)


@check
def matrix_products() -> Pairs:
    for rows, inner, columns in ((1, 70, 33), (67, 130, 45), (200, 300, 150)):
        a, b = normal(rows, inner), normal(columns, inner).T
        yield ow.matmul(a, b), wide(a) @ wide(b)
    yield ow.matmul(wide(a), wide(b)), wide(a) @ wide(b)


@check
def convolution() -> Pairs:
    x, weight = normal(2, 3, 11, 13), normal(5, 3, 3, 3)
    windows = sliding_window_view(wide(x), (3, 3), (2, 3))
    yield ow.conv2d(x, weight), np.einsum("nchwij,ocij->nohw", windows, wide(weight))


@check
def causal_attention() -> Pairs:
    q, k, v = normal(3, 2, 19, 16)
    scores = np.where(np.tri(19), wide(q) @ wide(k).mT / 4, -np.inf)
    yield ow.attention(q, k, v, causal=True), special.softmax(scores, -1) @ wide(v)


@check
def indexing_and_sorting() -> Pairs:
    x, index = normal(50, 21), _random.integers(50, size=77)
    yield ow.take(x, index, axis=0), x[index]
    yield ow.sort(x), np.sort(x)


@check
def fourier_transform() -> Pairs:
    x = normal(5, 120)
    yield ow.rfft(x), np.fft.rfft(wide(x))


@check
def two_threads() -> Pairs:
    x = normal(1 << 10, 1 << 10)
    for _ in range(5):
        yield ow.sum(x, 1), wide(x).sum(1)


@check
def a_training_step() -> Pairs:
    model, x = nn.Linear(21, 7, bias=False), normal(33, 21)
    optimizer, before = optim.SGD(model.parameters(), 0.1), wide(model.weight.detach())
    ow.tanh(model(ow.tensor(x))).sum().backward()
    optimizer.step()
    yield model.weight.detach(), before - 0.1 * (1 - np.tanh(x @ before.T) ** 2).T @ x


@check
def a_stored_gpt() -> Pairs:
    """It has learnt to repeat one line."""
    folder = Path(__file__).parents[1] / "tests/fixtures/model-format-2"
    model, tokenizer = GPT.from_pretrained(folder), Tokenizer.from_pretrained(folder)
    ids = tokenizer.encode("añ 語🙂 and back.\n")
    yield model.generate(ids, len(ids), temperature=0), np.tile(ids, 2)


def agree(found: Any, expected: Any) -> bool:
    found, expected = np.asarray(found), np.asarray(expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    allowed = TOLERANCE * largest * (expected.dtype.kind in "fc")
    return found.shape == expected.shape and np.allclose(found, expected, 0, allowed, True)


def main() -> None:
    if platform.machine() not in ("aarch64", "arm64"):
        sys.exit(f"This Python is for {platform.machine()}. Run make arm-check.")
    passed = 0
    with tempfile.TemporaryDirectory() as cache:
        os.environ["OPWRIGHT_CACHE_DIR"] = cache
        ow.set_num_threads(2)
        for function in CHECKS:
            passed += (is_right := all(agree(*pair) for pair in function()))
            print("ok    " if is_right else "WRONG ", function.__name__, flush=True)
    print(f"{passed} of {len(CHECKS)} checks passed on {platform.machine()}.")
    sys.exit(passed < len(CHECKS))


if __name__ == "__main__":
    main()
