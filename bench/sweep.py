"""Ordinary ops at shapes and layouts that nobody tuned for."""

import math
from dataclasses import replace
from typing import Any

from bench.ops import OpWorkload

_ELEMENTS = 3 << 20
_MILLION = 1_000_000


def _gate(xp: Any, x: Any, gain: Any) -> Any:
    return xp.silu(x * gain)


def _norm(xp: Any, x: Any, gain: Any) -> Any:
    return x * xp.rsqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * gain


def _rows(rows: int, width: int) -> dict[str, OpWorkload]:
    shape, name = (rows, width), f"{rows}x{width}"
    return {
        f"gate-{name}": OpWorkload(f"Scaled SiLU, {shape}", [shape, (width,)], _gate),
        f"norm-{name}": OpWorkload(f"RMS norm, {shape}", [shape, (width,)], _norm),
        f"softmax-{name}": OpWorkload(f"Softmax, {shape}", [shape], lambda xp, x: xp.softmax(x)),
    }


def _along(axis: int, shape: tuple[int, ...]) -> dict[str, OpWorkload]:
    def standardised(xp: Any, x: Any) -> Any:
        centred = x - x.mean(axis=axis, keepdims=True)
        return centred * xp.rsqrt((centred * centred).mean(axis=axis, keepdims=True) + 1e-6)

    name = f"axis{axis}-{'x'.join(map(str, shape))}"
    return {name: OpWorkload(f"Standardise axis {axis} of {shape}", [shape], standardised)}


def _transposed(workloads: dict[str, OpWorkload]) -> dict[str, OpWorkload]:
    return {
        f"{name}-transposed": replace(x, title=f"{x.title}, transposed", is_transposed=True)
        for name, x in workloads.items()
    }


def _products(*pairs: tuple[tuple[int, ...], tuple[int, ...]]) -> dict[str, OpWorkload]:
    return {
        f"matmul-{'x'.join(map(str, (*left, right[-1])))}": OpWorkload(
            f"Matmul, {left} by {right}",
            [left, right],
            lambda xp, a, b: a @ b,
            flops=6 * math.prod(left) * right[-1],
            output=(*left[:-1], right[-1]),
        )
        for left, right in pairs
    }


_PARTS = [
    _rows(_MILLION, 3),
    *(_rows(_ELEMENTS // width, width) for width in (17, 64, 1000, 50_257)),
    _rows(1, 1000),
    _rows(1, _MILLION),
    _along(0, (4096, 768)),
    _along(0, (_MILLION, 3)),
    _along(1, (64, 768, 64)),
    _along(1, (4096, 256, 3)),
    _transposed(_rows(2048, 1536)),
    _products(
        ((1, 2048), (2048, 2048)),
        ((65_536, 64), (64, 3)),
        ((64, 64), (64, 50_257)),
        ((100_000, 3, 3), (100_000, 3, 3)),
        ((4096, 17, 17), (4096, 17, 17)),
    ),
]
WORKLOADS = {name: x for part in _PARTS for name, x in part.items()}
