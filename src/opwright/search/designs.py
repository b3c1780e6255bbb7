"""The usual designs for each kind of input. A search starts from them, as a person would."""

from collections.abc import Callable

from opwright.search.genes import Gene
from opwright.search.tasks import Task

Design = Callable[[int], list[Gene]]
"""Its genes at a size from 1 up. A larger one costs more."""

_FLAT, _LAST, _POOL = Gene("flatten"), Gene("last", count=1), Gene("pool2d", op="max_pool2d")


def designs(task: Task) -> list[Design]:
    if len(task.shape) == 3:
        return [_pooled, _strided, lambda n: [_FLAT, *_perceptron(n)], _recurrent]
    if len(task.shape) == 1 and not task.tokens:
        return [_perceptron]
    first = [Gene("embedding", width=24)] * bool(task.tokens)
    return [
        lambda n: [*first, *_recurrent(n)],
        lambda n: [*first, *_convolutional(n)],
        lambda n: [*first, *_transformer(n)],
        lambda n: [*first, _FLAT, *_perceptron(n)],
    ]


def _hidden(width: int) -> Gene:
    return Gene("hidden", width=width, norm=True, activation="relu")


def _conv(channels: int, taps: int, stride: int) -> Gene:
    return Gene("conv2d", channels=channels, taps=taps, stride=stride, norm=True, activation="relu")


def _perceptron(n: int) -> list[Gene]:
    return [_hidden(8 * n), _hidden(8 * n)]


def _pooled(n: int) -> list[Gene]:
    return [_conv(n, 3, 1), _POOL, _conv(3 * n // 2, 3, 1), _POOL, _FLAT, _hidden(8 * n)]


def _strided(n: int) -> list[Gene]:
    return [_conv(n, 5, 2), _conv(2 * n, 3, 2), _FLAT, _hidden(14 * n)]


def _recurrent(n: int) -> list[Gene]:
    return [Gene("recurrence", cell="gru", width=4 * n), _LAST]


def _convolutional(n: int) -> list[Gene]:
    return [*[Gene("conv1d", width=4 * n, taps=3, activation="relu")] * 2, _LAST]


def _transformer(n: int) -> list[Gene]:
    return [
        Gene("dense", width=4 * n, activation="gelu"),
        Gene("attention", width=16),
        Gene("feed_forward", width=16 * n, activation="gelu"),
        Gene("norm", op="layer_norm"),
        _LAST,
    ]
