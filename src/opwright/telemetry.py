"""Statistics of the values that pass a probe, and of their gradients.

The probe's kernel reduces each row, which lets it fuse with its neighbours. The rows are combined
here after the run.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.tensor import Array, Live, Tensor, memory_of
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import active, node_of, wrap
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, cast
from opwright.ops.checks import floats, one_of
from opwright.ops.elementwise import isfinite, maximum, where
from opwright.runtime.context import current, no_grad, recordable

__all__ = ["history", "metric", "read", "reset"]

_HISTORY = 1000
_USEFUL_ROW = 32

_Rows = list[Sequence[NDArray[Any]]]


@dataclass(frozen=True)
class Record:
    """The first four are of the finite values alone, and NaN if there are none."""

    mean: float
    variance: float
    min: float
    max: float
    dead_ratio: float
    """The share of the elements that are zero."""
    nonfinite: int
    grad: Record | None = None
    """The same for the gradient, once a backward pass has come by."""


_FIELDS = [field.name for field in fields(Record)][:-1]
_METRICS = [*_FIELDS, *(f"grad_{name}" for name in _FIELDS)]


class _Channel:
    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=_HISTORY)
        self.metrics = {name: Live(np.zeros((), np.float32)) for name in _METRICS}

    def values_passed(self, rows: _Rows) -> None:
        self.records.append(self._published(rows, ""))

    def gradient_passed(self, rows: _Rows) -> None:
        record = self._published(rows, "grad_")
        if self.records:
            self.records[-1] = replace(self.records[-1], grad=record)

    def _published(self, rows: _Rows, prefix: str) -> Record:
        with np.errstate(all="ignore"):
            record = _combined(rows)
            for name, value in zip(_FIELDS, astuple(record), strict=False):
                self.set(prefix + name, value)
        return record

    def set(self, name: str, value: float) -> None:
        memory_of(self.metrics[name])[...] = value
        self.metrics[name]._version.count += 1


_channels: dict[str, _Channel] = {}


def _channel(name: str) -> _Channel:
    if not isinstance(name, str):
        raise DTypeError(f"A probe's name must be a string, not {type(name).__name__}.")
    return _channels.get(name) or _channels.setdefault(name, _Channel())


def _recorded(x: Tensor, sink: Callable[[_Rows], None]) -> Node:
    passing = node_of(x)
    with no_grad():
        x = floats("telemetry_probe", x)
        x = wrap(cast(node_of(x), dtypes.widened(x.dtype)))
        first = next(
            (n for n in reversed(range(x.ndim)) if math.prod(x.shape[n:]) >= _USEFUL_ROW), 0
        )

        def fold(values: Tensor, combine: ops.Op = ops.ADD) -> Tensor:
            node = node_of(values.astype(dtypes.int32) if values.dtype.kind == "b" else values)
            return wrap(build.reduce(node, combine, range(first, x.ndim)))

        finite = isfinite(x)
        count = fold(finite)
        mean = fold(where(finite, x, 0)) / maximum(count, 1)
        squares = fold(where(finite, x - mean, 0) ** 2)
        least, greatest = (
            fold(where(finite, x, math.inf), ops.MIN),
            fold(where(finite, x, -math.inf), ops.MAX),
        )
        rows = (
            count,
            mean,
            squares,
            least,
            greatest,
            fold(x == 0),
            math.prod(x.shape[first:]) - count,
        )
        return build.record(passing, list(map(node_of, rows)), sink)


def _combined(rows: _Rows) -> Record:
    columns = (
        np.concatenate([x.ravel() for x in column], dtype=float)
        for column in zip(*rows, strict=True)
    )
    counts, means, squares, least, greatest, zeros, others = columns
    count, nonfinite = counts.sum(), int(others.sum())
    dead_ratio = float(zeros.sum() / max(count + nonfinite, 1))
    if not count:
        return Record(math.nan, math.nan, math.nan, math.nan, dead_ratio, nonfinite)
    mean = (counts * means).sum() / count
    variance = (squares + counts * (means - mean) ** 2).sum() / count
    return Record(
        float(mean),
        # A sum that overflowed must not give NaN, which is above no gate's threshold.
        math.inf if np.isnan(variance) else float(variance),
        float(least.min()),
        float(greatest.max()),
        dead_ratio,
        nonfinite,
    )


@primitive
def telemetry_probe(x: Array, name: str) -> Array:
    """`x` itself. Its statistics, and those of its gradient, are recorded under `name`."""
    active().effects.append(_recorded(x, _channel(name).values_passed))
    return x


@telemetry_probe.defvjp
def _(grad: Tensor, output: Tensor, x: Tensor, name: str) -> Tensor:
    return wrap(_recorded(grad, _channel(name).gradient_passed))


@primitive
def gate_by_metric(a: Array, b: Array, metric: Array, threshold: Array) -> Array:
    """`a` where `metric > threshold`, and otherwise `b`. It is decided afresh on each run."""
    return where(active().adopt(metric) > threshold, a, b)


def history(name: str) -> list[Record]:
    """A probe's last 1,000 records, oldest first."""
    if current.watch:
        current.watch.prefer_eager("reads a probe's records")
    if name not in _channels or not _channels[name].records:
        known = sorted(name for name, channel in _channels.items() if channel.records)
        raise ArgumentError(f"No probe named {name!r} has recorded anything. These have: {known}.")
    return list(_channels[name].records)


def read(name: str) -> Record:
    """A probe's latest record."""
    return history(name)[-1]


@recordable
def metric(name: str, field: str) -> Tensor:
    """A tensor that always holds one field of a probe, such as "grad_variance". It starts at 0."""
    one_of("metric", "field", field, _METRICS)
    return _channel(name).metrics[field]


def reset() -> None:
    """Forgets all records, and puts every metric back to 0."""
    for channel in _channels.values():
        channel.records.clear()
        for name in _METRICS:
            channel.set(name, 0)
