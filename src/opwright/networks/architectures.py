"""The ways to connect a network's layers. Each is a module that is called with the layers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import opwright as ow
from opwright import nn
from opwright.errors import ArgumentError, BoundsError, DTypeError, ShapeError
from opwright.networks.specs import check_array, is_sparse
from opwright.networks.values import Count, Table, check_options, checked

Layers = Sequence[Any]


class Sequential(nn.Module):
    def __init__(self, layers: Layers) -> None:
        for n, (before, after) in enumerate(pairwise(layers)):
            if before.output_size != after.input_size:
                raise ShapeError(
                    f"Layer {n} ({before.name!r}) gives {before.output_size} features, but layer "
                    f"{n + 1} ({after.name!r}) takes {after.input_size}."
                )

    def forward(self, layers: Layers, x: Any) -> Any:
        for layer in layers:
            x = layer(x)
        return x


def _is_head(last: Any) -> bool:
    return bool(last.input_size != last.output_size or last._gives_probabilities())


def layout(architecture: nn.Module, layers: Layers) -> Any:
    """What a built-in architecture's own weights and shortcuts were made for, if it has any."""
    if not isinstance(architecture, Residual | Attention):
        return None
    has_shortcuts = isinstance(architecture, Residual | Transformer)
    return [x.input_size for x in layers], has_shortcuts and _is_head(layers[-1])


class Residual(Sequential):
    """Each layer's input is added to its output, through a linear map if their widths differ."""

    def __init__(self, layers: Layers) -> None:
        super().__init__(layers)
        self.shortcuts = nn.ModuleList(
            nn.Identity()
            if x.input_size == x.output_size
            else nn.Linear(x.input_size, x.output_size, bias=False)
            for x in (layers[:-1] if _is_head(layers[-1]) else layers)
        )

    def forward(self, layers: Layers, x: Any) -> Any:
        for n, layer in enumerate(layers):
            x = self.added(n, x, layer(x))
        return x

    def added(self, n: int, before: Any, after: Any) -> Any:
        if n >= len(self.shortcuts):
            return after
        total = after + self.shortcuts[n](before)
        # A hidden layer's probabilities are only features in the last sum.
        return ow.as_logits(total) if n == len(self.shortcuts) - 1 else total


class Attention(Sequential):
    """Self-attention is added to each layer's input. A first layer of a new width only embeds."""

    def __init__(
        self,
        layers: Layers,
        heads: int = 1,
        causal: bool = False,
        positions: bool = False,
        pool: bool = False,
    ) -> None:
        super().__init__(layers)
        self.heads, self.causal, self.pool = checked("heads", heads, Count), causal, pool
        self._width = layers[0].input_size
        self._first = int(len(layers) > 1 and layers[0].input_size != layers[0].output_size)
        widths = [x.input_size for x in layers[self._first :]]
        self.positions = nn.SinusoidalPositions(widths[0]) if positions else None
        self.attention = nn.ModuleList(
            nn.MultiheadAttention(width, heads, batch_first=True) for width in widths
        )

    def forward(self, layers: Layers, x: Any) -> Any:
        check_array("The input of a network", x)
        if x.ndim != 3 or x.shape[-1] != self._width:
            raise ShapeError(
                f"Attention needs an input of shape (batch, time, {self._width}), not "
                f"{tuple(x.shape)}."
            )
        x = layers[0](x) if self._first else x
        if self.positions is not None:
            # Counted from the input, as a blueprint cannot hold a table for every length.
            x = self.positions(x, ow.cumsum(ow.ones_like(x[0, :, 0]).astype(ow.int64), 0) - 1)
        for n, layer in enumerate(layers[self._first :]):
            seen = self._before_attention(n, x)
            x = (
                x
                + self.attention[n](seen, seen, seen, need_weights=False, is_causal=self.causal)[0]
            )
            x = self._feed(n, layer, x.mean(1) if self.pool and layer is layers[-1] else x)
        return x

    def _before_attention(self, n: int, x: Any) -> Any:
        return x

    def _feed(self, n: int, layer: Any, x: Any) -> Any:
        return layer(x)


class Transformer(Attention):
    """Pre-norm blocks, in which a layer is the feed-forward part."""

    def __init__(
        self,
        layers: Layers,
        heads: int = 1,
        causal: bool = False,
        positions: bool = True,
        pool: bool = False,
    ) -> None:
        super().__init__(layers, heads, causal, positions, pool)
        blocks = layers[self._first :]
        self.attention_norms, self.layer_norms = (
            nn.ModuleList(nn.LayerNorm(x.input_size) for x in blocks) for _ in range(2)
        )
        self.residual = Residual(blocks)

    def _before_attention(self, n: int, x: Any) -> Any:
        return self.attention_norms[n](x)

    def _feed(self, n: int, layer: Any, x: Any) -> Any:
        return self.residual.added(n, x, layer(self.layer_norms[n](x)))


class Graph(Sequential):
    """Before each layer, a node's features are combined with those that its edges bring."""

    def __init__(self, layers: Layers, aggregate: str = "mean") -> None:
        super().__init__(layers)
        self.aggregate = checked("aggregate", aggregate, Literal["mean", "sum", "symmetric"])

    def forward(self, layers: Layers, x: Any, edges: Any) -> Any:  # type: ignore[override]
        received = _messages(x, edges)
        try:
            degrees = 1 + received(ow.ones_like(x[:, :1]))
        except BoundsError:
            raise BoundsError(f"An edge names a node outside 0 to {len(x) - 1}.") from None
        for layer in layers:
            if self.aggregate == "symmetric":
                x = x * ow.rsqrt(degrees)
                x = (x + received(x)) * ow.rsqrt(degrees)
            else:
                x = x + received(x)
            x = layer(x / degrees if self.aggregate == "mean" else x)
        return x


def _messages(x: Any, edges: Any) -> Callable[[Any], Any]:
    """A function that sums, for each node, the rows of the nodes with an edge to it."""
    check_array("A graph's features", x)
    check_array("A graph's edges", edges)
    if x.ndim != 2:
        raise ShapeError(f"A graph's features need shape (nodes, features), not {tuple(x.shape)}.")
    if is_sparse(edges):
        if edges.shape != (len(x), len(x)):
            raise ShapeError(f"{len(x)} nodes need a square matrix of edges, not {edges.shape}.")
        matrix = edges if edges.dtype == x.dtype else _retyped(edges, x.dtype)
        return lambda rows: matrix @ rows
    if "int" not in str(edges.dtype) or hasattr(edges, "tocoo"):
        raise DTypeError(
            "A graph's edges are an ow.sparse matrix, or integers of shape (2, edges)."
        )
    if edges.ndim != 2 or edges.shape[0] != 2:
        raise ShapeError(f"A list of edges needs shape (2, edges), not {tuple(edges.shape)}.")
    # `take` would count a negative node from the end. This moves it out of range in a trace too.
    edges = edges.astype(ow.int64)
    sources, targets = ow.unstack(ow.where(edges < 0, edges - 10**12, edges))
    return lambda rows: ow.scatter_add(ow.zeros_like(rows), targets, ow.take(rows, sources, 0))


def _retyped(matrix: Any, dtype: Any) -> Any:
    return ow.sparse(matrix.indices, matrix.values.astype(dtype), matrix.shape, layout="axes")


class _Function(nn.Module):
    """A user's architecture that has no weights of its own."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.forward = function  # type: ignore[method-assign]


BUILT_IN = {x.__name__.lower(): x for x in (Sequential, Residual, Attention, Transformer, Graph)}
_ARCHITECTURES: Table[Callable[..., Any]] = Table("architecture", BUILT_IN)


def register_architecture(name: str, architecture: Any = None, *, replace: bool = False) -> Any:
    """Names a function `(layers, *inputs, **options)`. Also a decorator.

    One with weights of its own is a module class, made with `(layers, **options)` and called with
    `(layers, *inputs)`.
    """
    if isinstance(architecture, type) and not issubclass(architecture, nn.Module):
        raise DTypeError(f"The architecture {name!r} must be a function, or a class of module.")
    return _ARCHITECTURES.register(name, architecture, replace)


def made_architecture(name: str, layers: Layers, options: Mapping[str, Any]) -> nn.Module:
    entry, owner = _ARCHITECTURES[name], f"the architecture {name!r}"
    if not isinstance(entry, type):
        check_options(owner, entry, options, 1 + len(input_names(entry)))
        return _Function(partial(entry, **options))
    check_options(owner, entry, options)
    module: nn.Module = entry(layers, **options)
    if {*module.parameters()} & {x for layer in layers for x in layer.parameters()}:
        raise ArgumentError(
            f"The architecture {name!r} must not keep the layers: forward gets them."
        )
    return module


def input_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Of the arguments after the layers that a call must have."""
    _, *others = inspect.signature(forward).parameters.values()
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return tuple(x.name for x in others if x.kind in positional and x.default is x.empty)


def most_extra_parameters(name: str, widths: Sequence[tuple[int, int]]) -> int:
    """A bound on what a built-in architecture adds to layers of these input and output widths."""
    shortcuts = sum(m * n for m, n in widths if m != n)
    embeds = len(widths) > 1 and widths[0][0] != widths[0][1]
    attention = sum(4 * m * (m + 2) for m, _ in widths[embeds:])
    extras = {"residual": shortcuts, "attention": attention, "transformer": shortcuts + attention}
    return extras.get(name, 0)
