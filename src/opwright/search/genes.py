"""The layers that a search chooses from, each written as a few nodes of a blueprint.

Genes track almost no shapes. A genome whose widths clash is found out by `blueprint.load`.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from opwright.errors import ArgumentError
from opwright.search.tasks import Task

WIDTHS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128)
HIDDEN = (32, 48, 64, 96, 128, 160, 192, 256, 384)
CHANNELS = (4, 6, 8, 10, 12, 16, 20, 24, 32, 48)
ACTIVATIONS = ("relu", "gelu", "swish", "tanh")

_Writer = Callable[..., str]


class Stage(IntEnum):
    """The parts of a model, in order. The comments say what the layers of each give."""

    EMBEDDING = 0  # (batch, time, width)
    IMAGE = 1  # (batch, channels, height, width)
    SEQUENCE = 2  # (batch, time, width). An image is read as a sequence of rows.
    READOUT = 3  # (batch, width)
    VECTOR = 4  # (batch, width)


class Kind(NamedTuple):
    stage: Stage
    write: _Writer
    choices: dict[str, Sequence[Any]]
    odds: int
    """How often it is drawn. Layers with weights come up more, as the others need their work."""


KINDS: dict[str, Kind] = {}


class Gene:
    """A kind of layer with its settings, as in `Gene("dense", width=64, activation="gelu")`."""

    def __init__(self, kind: str, /, **settings: Any) -> None:
        if kind not in KINDS:
            raise ArgumentError(f"No gene is called {kind!r}. They are {', '.join(KINDS)}.")
        if settings.keys() != (choices := KINDS[kind].choices).keys():
            raise ArgumentError(f"The gene {kind!r} takes {list(choices)}, not {list(settings)}.")
        self.kind, self.settings = kind, {name: settings[name] for name in choices}

    @property
    def stage(self) -> Stage:
        """The part of a model that it belongs to."""
        return KINDS[self.kind].stage

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(str, self.settings.values()))})"


class Draft:
    """A blueprint being written. Calling it adds a node, and gives its id."""

    def __init__(self, task: Task) -> None:
        self.task, self.nodes, self._count = task, list[dict[str, Any]](), 0
        self.layers = ["x"]
        """The input of the present stage, and the result of each of its layers."""
        self.time = task.shape[len(task.shape) == 3]
        """The length of the sequence, or the height of the image."""
        self.channels = task.shape[0]

    def __call__(self, op: str, /, *inputs: Any, **options: Any) -> str:
        name = self.fresh(op)
        self.nodes.append({"id": name, "op": op, "inputs": list(inputs), "options": options})
        return name

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}_{self._count}"

    def earlier(self, steps: int) -> str:
        return self.layers[max(len(self.layers) - 1 - steps, 0)]

    def swapped(self, x: str) -> str:
        return self("permute", x, axes=[0, 2, 1])

    def scan(self, x: str, starts: list[str], step: Callable[..., list[str]]) -> str:
        """`step(row, *carries)` gives the next carries. The first is stacked over time."""
        row, carries = self.fresh("row"), [self.fresh("carry") for _ in starts]
        outer, self.nodes = self.nodes, []
        following = step(row, *carries)
        body = {
            "slices": [{"id": row, "of": x}],
            "carries": [
                {"id": name, "start": start, "next": y}
                for name, start, y in zip(carries, starts, following, strict=True)
            ],
            "nodes": self.nodes,
            "outputs": following[:1],
        }
        self.nodes = outer
        name = self("scan", axis=1)
        self.nodes[-1]["body"] = body
        return f"{name}.{len(starts)}"


def _gene(stage: Stage, odds: int = 1, **choices: Sequence[Any]) -> Callable[[_Writer], _Writer]:
    def decorate(write: _Writer) -> _Writer:
        KINDS[write.__name__] = Kind(stage, write, choices, odds)
        return write

    return decorate


@_gene(Stage.EMBEDDING, width=WIDTHS)
def embedding(node: Draft, x: str, width: int) -> str:
    return node("embedding", x, num_embeddings=node.task.tokens, embedding_dim=width)


# Images


@_gene(
    Stage.IMAGE,
    odds=4,
    channels=CHANNELS,
    taps=(1, 3, 5),
    stride=(1, 2, 3),
    norm=(False, True),
    activation=ACTIVATIONS,
)
def conv2d(
    node: Draft, x: str, channels: int, taps: int, stride: int, norm: bool, activation: str
) -> str:
    node.time, node.channels = math.ceil(node.time / stride), channels
    x = node("conv2d", x, out_channels=channels, kernel_size=taps, stride=stride, padding=taps // 2)
    return node(activation, node("batch_norm", x) if norm else x)


@_gene(Stage.IMAGE, odds=3, channels=CHANNELS, taps=(3, 5), stride=(1, 2), activation=ACTIVATIONS)
def separable(node: Draft, x: str, channels: int, taps: int, stride: int, activation: str) -> str:
    """A filter for each channel, and then a mix of the channels."""
    node.time, count = math.ceil(node.time / stride), node.channels
    window = {"kernel_size": taps, "stride": stride, "padding": taps // 2}
    x = node("conv2d", x, out_channels=count, groups=count, **window)
    return conv2d(node, x, channels, 1, 1, True, activation)


@_gene(Stage.IMAGE, op=("max_pool2d", "avg_pool2d"))
def pool2d(node: Draft, x: str, op: str) -> str:
    node.time //= 2
    return node(op, x, kernel_size=2)


# Sequences


@_gene(Stage.SEQUENCE, odds=2, width=WIDTHS, activation=ACTIVATIONS)
def dense(node: Draft, x: str, width: int, activation: str) -> str:
    return node(activation, node("linear", x, out_features=width))


@_gene(Stage.SEQUENCE, odds=3, width=WIDTHS, taps=(2, 3, 5), activation=ACTIVATIONS)
def conv1d(node: Draft, x: str, width: int, taps: int, activation: str) -> str:
    """Each position sees itself and those before."""
    padded = node("pad", node.swapped(x), pad_width=[[0, 0], [0, 0], [taps - 1, 0]])
    y = node("convolution_1d", padded, out_channels=width, kernel_size=taps)
    return node(activation, node.swapped(y))


@_gene(Stage.SEQUENCE, odds=3, cell=("plain", "gru", "lstm"), width=WIDTHS)
def recurrence(node: Draft, x: str, cell: str, width: int) -> str:
    start = node("zeros", shape=["batch", width])
    if cell == "plain":
        return node.scan(x, [start], lambda row, h: [node("stateful_update", row, h) + ".1"])
    count = 3 if cell == "gru" else 4

    def parts(y: str) -> list[str]:
        split = node("split", y, sections=count, axis=-1)
        return [f"{split}.{n}" for n in range(count)]

    def gru(row: str, h: str) -> list[str]:
        given, own = parts(row), parts(node("linear", h, out_features=count * width))
        reset, keep = (node("sigmoid", node("add", given[n], own[n])) for n in (0, 1))
        new = node("tanh", node("add", given[2], node("multiply", reset, own[2])))
        return [node("add", new, node("multiply", keep, node("subtract", h, new)))]

    def lstm(row: str, h: str, c: str) -> list[str]:
        *gates, new = parts(node("add", row, node("linear", h, out_features=count * width)))
        write, keep, show = (node("sigmoid", gate) for gate in gates)
        c = node("add", node("multiply", keep, c), node("multiply", write, node("tanh", new)))
        return [node("multiply", show, node("tanh", c)), c]

    rows = node("linear", x, out_features=count * width)
    return node.scan(rows, [start], gru) if cell == "gru" else node.scan(rows, [start] * 2, lstm)


@_gene(Stage.SEQUENCE, width=(8, 16, 32))
def attention(node: Draft, x: str, width: int) -> str:
    positions, normed = node("arange", start=node.time), node("layer_norm", x)
    q, k = (
        node("rotary_pos_embedding", node("linear", normed, out_features=width), positions)
        for _ in "qk"
    )
    scores = node("divide", node("matmul", q, node.swapped(k)), width**0.5)
    return node("add", x, node("matmul", node("softmax", scores), node("linear", normed)))


@_gene(Stage.SEQUENCE, width=WIDTHS, activation=ACTIVATIONS)
def feed_forward(node: Draft, x: str, width: int, activation: str) -> str:
    return node("add", x, node("linear", dense(node, node("layer_norm", x), width, activation)))


@_gene(Stage.SEQUENCE, op=("layer_norm", "rms_norm"))
def norm(node: Draft, x: str, op: str) -> str:
    return node(op, x)


@_gene(Stage.SEQUENCE, groups=(2, 4, 8))
def group_norm(node: Draft, x: str, groups: int) -> str:
    return node.swapped(node("group_norm", node.swapped(x), num_groups=groups))


@_gene(Stage.SEQUENCE, activation=(*ACTIVATIONS, "sigmoid"))
def gated_halves(node: Draft, x: str, activation: str) -> str:
    halves = node("split", x, sections=2, axis=-1)
    return node("multiply", f"{halves}.0", node(activation, f"{halves}.1"))


@_gene(Stage.SEQUENCE, op=("add", "multiply", "concat", "fused_add_norm"), back=(1, 2))
def skip(node: Draft, x: str, op: str, back: int) -> str:
    return node(op, x, node.earlier(back), **({"axis": -1} if op == "concat" else {}))


@_gene(Stage.SEQUENCE, rank=(4, 8, 16))
def low_rank(node: Draft, x: str, rank: int) -> str:
    return node("low_rank_matmul", x, rank=rank)


@_gene(Stage.SEQUENCE, k=(4, 8, 16))
def strongest(node: Draft, x: str, k: int) -> str:
    return node("multiply", x, node("sigmoid", node("top_k", x, k=k)))


@_gene(Stage.SEQUENCE, taps=(3, 5))
def dynamic_filter(node: Draft, x: str, taps: int) -> str:
    return node("dynamic_conv", x, node("softmax", node("linear", x, out_features=taps)))


@_gene(Stage.SEQUENCE, axis=(1, 2))
def spectral_filter(node: Draft, x: str, axis: int) -> str:
    spectrum = node("fourier_transform", x, axis=axis)
    gains = node("sigmoid", node("linear", x, out_features=1))
    return node("real", node("ifft", node("multiply", spectrum, gains), axis=axis))


@_gene(Stage.SEQUENCE, threshold=(0.1, 0.5, 2.0))
def governor(node: Draft, x: str, threshold: float) -> str:
    """Squashes its input if what it gave on the last call was too spread out."""
    name = node.fresh("governor")
    variance = node("telemetry_metric", name=name, field="variance")
    gated = node("gate_by_metric", node("tanh", x), x, variance, threshold)
    return node("telemetry_probe", gated, name=name)


# Readouts


@_gene(Stage.READOUT, odds=2)
def flatten(node: Draft, x: str) -> str:
    return node("reshape", x, shape=["batch", -1])


@_gene(Stage.READOUT, op=("reduce_mean", "reduce_max"))
def pool(node: Draft, x: str, op: str) -> str:
    return node(op, x, axis=1)


@_gene(Stage.READOUT, count=(1, 2, 3, 4, 6))
def last(node: Draft, x: str, count: int) -> str:
    return flatten(node, node("getitem", x, index=[[None] * 3, [-count, None, None]]))


# Vectors


@_gene(Stage.VECTOR, odds=3, width=HIDDEN, norm=(False, True), activation=ACTIVATIONS)
def hidden(node: Draft, x: str, width: int, norm: bool, activation: str) -> str:
    x = node("linear", x, out_features=width)
    return node(activation, node("batch_norm", x) if norm else x)


@_gene(Stage.VECTOR, width=HIDDEN, activation=ACTIVATIONS)
def gated(node: Draft, x: str, width: int, activation: str) -> str:
    return gated_halves(node, node("linear", x, out_features=2 * width), activation)


@_gene(Stage.VECTOR, width=HIDDEN, activation=ACTIVATIONS)
def residual(node: Draft, x: str, width: int, activation: str) -> str:
    return feed_forward(node, x, width, activation)


@_gene(Stage.VECTOR, op=("layer_norm", "batch_norm"))
def vector_norm(node: Draft, x: str, op: str) -> str:
    return node(op, x)
