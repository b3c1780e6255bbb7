"""The shapes that an op's weights take when a node does not bring its own."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import opwright as ow
from opwright.frontend.tracing.shapes import Shapes, Sizes
from opwright.ir.node import Shape

Start: TypeAlias = Any
""""uniform", "normal", a number, an array, or None for what suits the shape."""
_Rule: TypeAlias = Callable[..., Sequence[Sequence[int | None]]]


@dataclass(frozen=True)
class Weights:
    starts: dict[str, Start]
    """For each input that is a weight."""
    sizes: tuple[str, ...]
    """The lengths that no input decides. They are options, unless the graph implies them."""
    shapes: Callable[[Mapping[str, Any]], Sequence[Sequence[int | None]]]
    """From the other inputs' shapes, the options and the sizes."""
    state: tuple[str, ...] = ()
    """Those that are not trained. The op updates them itself."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The types of further options that only `shapes` reads."""


OF_LIBRARY: dict[str, Weights] = {}


def _weights_of(
    *ops: Callable[..., Any], state: tuple[str, ...] = (), **starts: Start
) -> Callable[[_Rule], None]:
    """The rule takes arguments of the op by name, and sizes and settings by keyword."""

    def decorate(rule: _Rule) -> None:
        parameters = inspect.signature(rule).parameters
        added = {name: x.annotation for name, x in parameters.items() if x.kind is x.KEYWORD_ONLY}
        sizes = tuple(name for name, kind in added.items() if kind is int)
        types = {name: kind for name, kind in added.items() if kind is not int}
        found = Weights(
            starts, sizes, lambda given: rule(**{x: given[x] for x in parameters}), state, types
        )
        OF_LIBRARY.update((op.__name__, found) for op in ops)

    return decorate


def _axis(shape: Shape, axis: int) -> int:
    """An input with too few axes gets some weight anyway, so that the op can say what is wrong."""
    return shape[axis] if -len(shape) <= axis < len(shape) else 1


@_weights_of(ow.linear, weight="uniform", bias="uniform")
def _linear(x: Shape, *, out_features: int) -> list[Shape]:
    return [(out_features, _axis(x, -1)), (out_features,)]


@_weights_of(ow.embedding, table="normal")
def _embedding(*, num_embeddings: int, embedding_dim: int) -> list[Shape]:
    return [(num_embeddings, embedding_dim)]


@_weights_of(ow.conv1d, weight="uniform", bias="uniform")
def _conv1d(input: Shape, groups: int, *, out_channels: int, kernel_size: int) -> list[Shape]:
    return [(out_channels, _axis(input, -2) // max(groups, 1), kernel_size), (out_channels,)]


@_weights_of(ow.conv2d, weight="uniform", bias="uniform")
def _conv2d(
    input: Shape, groups: int, *, out_channels: int, kernel_size: int | tuple[int, int] | None
) -> list[Sequence[int | None]]:
    kernel = kernel_size if isinstance(kernel_size, tuple) else (kernel_size, kernel_size)
    return [(out_channels, _axis(input, -3) // max(groups, 1), *kernel), (out_channels,)]


@_weights_of(ow.layer_norm, ow.fused_add_norm, weight=1.0, bias=0.0)
def _layer_norm(x: Shape) -> list[Shape]:
    return [(_axis(x, -1),)] * 2


@_weights_of(ow.rms_norm, weight=1.0)
def _rms_norm(x: Shape) -> list[Shape]:
    return [(_axis(x, -1),)]


@_weights_of(ow.group_norm, weight=1.0, bias=0.0)
def _group_norm(x: Shape) -> list[Shape]:
    return [(_axis(x, 1),)] * 2


@_weights_of(
    ow.batch_norm,
    running_mean=0.0,
    running_var=1.0,
    weight=1.0,
    bias=0.0,
    state=("running_mean", "running_var"),
)
def _batch_norm(x: Shape) -> list[Shape]:
    return [(_axis(x, 1),)] * 4


@_weights_of(ow.low_rank_matmul, a="uniform", b="uniform")
def _low_rank_matmul(x: Shape, *, rank: int) -> list[Shape]:
    return [(_axis(x, -1), rank), (rank, _axis(x, -1))]


@_weights_of(ow.stateful_update, w="uniform", u="uniform")
def _stateful_update(x: Shape, state: Shape) -> list[Shape]:
    return [(_axis(state, -1), _axis(x, -1)), (_axis(state, -1),) * 2]


def from_signature(
    name: str, shapes: Shapes, parameters: Sequence[str], options: Collection[str]
) -> Weights | None:
    """The weights are the inputs after the first that have no "..." and not its first axis."""
    patterns = {
        port: pattern
        for port, pattern in zip(parameters, shapes.inputs, strict=False)
        if port not in options
    }
    batch = {"...", *(first[:1] if len(first := shapes.inputs[0]) > 1 else ())}
    weights = {port: x for port, x in list(patterns.items())[1:] if batch.isdisjoint(x)}
    data = {port: x for port, x in patterns.items() if port not in weights}
    decided = {*options, *(axis for pattern in data.values() for axis in pattern)}
    axes = dict.fromkeys(axis for pattern in weights.values() for axis in pattern)

    def rule(given: Mapping[str, Any]) -> list[Shape]:
        seen = Sizes(name)
        for port, pattern in data.items():
            if given.get(port) is not None:
                seen.match(port, pattern, given[port])
        lengths = {**given, **seen.lengths}
        return [tuple(int(x) if x.isdecimal() else lengths[x] for x in y) for y in weights.values()]

    sizes = tuple(axis for axis in axes if axis not in decided and not axis.isdecimal())
    return Weights(dict.fromkeys(weights), sizes, rule) if weights else None
