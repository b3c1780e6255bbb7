"""Attention variants and the like, each as its plain formula. Peers get the same formula."""

import math
from typing import Any

from bench.ops import OpWorkload

_LENGTH, _HEADS, _WIDTH = 2048, 4, 64
_SHAPE = (1, _HEADS, _LENGTH, _WIDTH)
_FULL = 12 * _HEADS * _LENGTH**2 * _WIDTH
"""The operations of two products, forward and backward."""


def _scores(q: Any, k: Any) -> Any:
    return q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])


def _distance(xp: Any, q: Any) -> Any:
    positions = xp.arange(q.shape[-2])
    return positions[:, None] - positions


def _causal(xp: Any, scores: Any) -> Any:
    return xp.where(_distance(xp, scores) >= 0, scores, -math.inf)


def _capped(xp: Any, q: Any, k: Any, v: Any) -> Any:
    return xp.softmax(_causal(xp, 30 * xp.tanh(_scores(q, k) / 30))) @ v


def _window(xp: Any, q: Any, k: Any, v: Any) -> Any:
    return xp.softmax(xp.where(abs(_distance(xp, q)) < 256, _scores(q, k), -1e9)) @ v


def _documents(xp: Any, q: Any, k: Any, v: Any) -> Any:
    document = xp.arange(q.shape[-2]) // 700
    return xp.softmax(xp.where(document[:, None] == document, _scores(q, k), -math.inf)) @ v


def _slopes(xp: Any, q: Any, k: Any, v: Any, slopes: Any) -> Any:
    return xp.softmax(_causal(xp, _scores(q, k) - xp.sigmoid(slopes) / 64 * _distance(xp, q))) @ v


def _sinks(xp: Any, q: Any, k: Any, v: Any, sinks: Any) -> Any:
    column = sinks + xp.zeros((*q.shape[:-1], 1))
    return xp.softmax(xp.concat([_causal(xp, _scores(q, k)), column], axis=-1))[..., :-1] @ v


def _sigmoid(xp: Any, q: Any, k: Any, v: Any) -> Any:
    return xp.sigmoid(_scores(q, k) - math.log(q.shape[-2])) @ v


def _differential(xp: Any, q: Any, k: Any, v: Any, weight: Any) -> Any:
    halves = (slice(None, _WIDTH // 2), slice(_WIDTH // 2, None))
    first, second = (xp.softmax(_causal(xp, _scores(q[..., x], k[..., x]))) for x in halves)
    return (first - weight * second) @ v


def _gaussian(xp: Any, x: Any, y: Any, values: Any) -> Any:
    return xp.exp(-((x[:, None] - y) ** 2).sum(axis=-1)) @ values


def _linear_loss(xp: Any, hidden: Any, weight: Any) -> Any:
    labels = xp.arange(len(hidden)) * 31 % len(weight)
    return xp.cross_entropy(hidden @ weight.T / 16, labels)


def _attention(title: str, function: Any, share: float, *more: tuple[int, ...]) -> OpWorkload:
    return OpWorkload(title, [*[_SHAPE] * 3, *more], function, _FULL * share)


WORKLOADS = {
    "capped": _attention("Soft-capped causal attention", _capped, 1 / 2),
    "window": _attention("Attention in a window of 511", _window, 1 / 4),
    "documents": _attention("Attention within three documents", _documents, 1 / 3),
    "slopes": _attention("Causal attention with learned slopes", _slopes, 1 / 2, (_HEADS, 1, 1)),
    "sinks": _attention("Causal attention with sinks", _sinks, 1 / 2, (_HEADS, 1, 1)),
    "sigmoid": _attention("Sigmoid attention", _sigmoid, 1),
    "differential": _attention("Two causal softmaxes, subtracted", _differential, 1 / 2, (1,)),
    "gaussian": OpWorkload(
        "Gaussian kernel, 4,096 points in 3-D", [(4096, 3)] * 3, _gaussian, 4 * 4096**2 * 3
    ),
    "linear-loss": OpWorkload(
        "Linear and cross-entropy, 2,048 x 256 x 32,000",
        [(2048, 256), (32_000, 256)],
        _linear_loss,
        6 * 2048 * 256 * 32_000,
        (2048,),
    ),
}
