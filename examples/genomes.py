"""The space that search.py explores: stacks of layers over the 28 rows of a digit.

Nothing here tracks a shape. A mutant whose widths clash is found out by `blueprint.load`.
"""

import random
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from opwright import blueprint

ROWS, COLUMNS, CLASSES = 28, 28, 10
WIDTHS = (16, 24, 32, 48, 64)
ACTIVATIONS = ("relu", "gelu", "swish", "tanh", "sigmoid")
MOST_LAYERS = 8


class Gene(NamedTuple):
    kind: str
    setting: Any = None


Genome = tuple[Gene, ...]
"""Its layers in order, and last a readout."""


class Draft:
    """A blueprint being written. Each layer turns (batch, rows, width) into another such value."""

    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = []
        self.parameters: dict[str, Any] = {}
        self.layers = ["rows"]

    def __call__(self, op: str, *inputs: Any, **options: Any) -> str:
        name = f"{op}_{len(self.nodes)}"
        self.nodes.append({"id": name, "op": op, "inputs": list(inputs), "options": options})
        return name

    def earlier(self, steps: int) -> str:
        return self.layers[max(len(self.layers) - 1 - steps, 0)]

    def swapped(self, x: str) -> str:
        return self("permute", x, axes=[0, 2, 1])


def dense(node: Draft, x: str, setting: tuple[int, str]) -> str:
    return node(setting[1], node("linear", x, out_features=setting[0]))


def convolution(node: Draft, x: str, setting: tuple[int, int]) -> str:
    width, taps = setting
    options = {"out_channels": width, "kernel_size": taps, "padding": taps // 2}
    return node("relu", node.swapped(node("convolution_1d", node.swapped(x), **options)))


def gated_halves(node: Draft, x: str, activation: str) -> str:
    halves = node("split", x, sections=2, axis=-1)
    return node("multiply", f"{halves}.0", node(activation, f"{halves}.1"))


def skip(node: Draft, x: str, setting: tuple[str, int]) -> str:
    op, steps = setting
    return node(op, x, node.earlier(steps), **({"axis": -1} if op == "concat" else {}))


def attention(node: Draft, x: str, width: int) -> str:
    positions = node("arange", start=ROWS)
    q, k = (
        node("rotary_pos_embedding", node("linear", x, out_features=width), positions) for _ in "qk"
    )
    scores = node("divide", node("matmul", q, node.swapped(k)), width**0.5)
    return node("add", x, node("matmul", node("softmax", scores), x))


def strongest(node: Draft, x: str, k: int) -> str:
    return node("multiply", x, node("sigmoid", node("top_k", x, k=k)))


def dynamic_filter(node: Draft, x: str, taps: int) -> str:
    filters = node("softmax", node("linear", x, out_features=taps))
    return node("dynamic_conv", x, filters, causal=False)


def spectral_filter(node: Draft, x: str, axis: int) -> str:
    spectrum = node("fourier_transform", x, axis=axis)
    gains = node("sigmoid", node("linear", x, out_features=1))
    return node("real", node("ifft", node("multiply", spectrum, gains), axis=axis))


def governor(node: Draft, x: str, threshold: float) -> str:
    """Squashes its input if what it gave on the last call was too spread out."""
    name = f"governor {len(node.nodes)}"
    variance = node("telemetry_metric", name=name, field="variance")
    gated = node("gate_by_metric", node("tanh", x), x, variance, threshold)
    return node("telemetry_probe", gated, name=name)


def recurrence(node: Draft, x: str, setting: tuple[int, int]) -> str:
    """Reads the rows in a few bands, with the same weights for each."""
    width, count = setting
    bands = node("split", node("reshape", x, shape=["batch", count, -1]), sections=count, axis=1)
    node.parameters |= {"w": {}, "u": {}}
    state = node("zeros", shape=["batch", 1, width])
    for n in range(count):
        state = node("stateful_update", f"{bands}.{n}", state, "w", "u") + ".1"
    return node("reshape", state, shape=["batch", width])


def flatten(node: Draft, x: str, hidden: int | None) -> str:
    flat = node("reshape", x, shape=["batch", -1])
    return dense(node, flat, (hidden, "relu")) if hidden else flat


Kinds = dict[str, tuple[Callable[[Draft, str, Any], str], list[Any]]]
"""For each kind of gene, what it writes and the settings that it may have."""

LAYERS: Kinds = {
    # Kasmina's first tier
    "dense": (dense, [(width, op) for width in WIDTHS for op in ACTIVATIONS]),
    "convolution": (convolution, [(width, taps) for width in WIDTHS for taps in (3, 5)]),
    "norm": (lambda node, x, op: node(op, x), ["layer_norm", "rms_norm"]),
    "gated_halves": (gated_halves, list(ACTIVATIONS)),
    "skip": (skip, [(op, n) for op in ("add", "multiply", "concat") for n in (1, 2)]),
    # The second
    "attention": (attention, [8, 16]),
    "add_norm": (lambda node, x, n: node("fused_add_norm", x, node.earlier(n)), [1, 2]),
    "low_rank": (lambda node, x, rank: node("low_rank_matmul", x, rank=rank), [4, 8]),
    "strongest": (strongest, [4, 8, 16]),
    "group_norm": (
        lambda node, x, n: node.swapped(node("group_norm", node.swapped(x), num_groups=n)),
        [2, 4, 8],
    ),
    # The third
    "dynamic_filter": (dynamic_filter, [3, 5]),
    "spectral_filter": (spectral_filter, [1, 2]),
    "governor": (governor, [0.1, 0.5, 2.0]),
}
READOUTS: Kinds = {
    "flatten": (flatten, [None, 64, 128]),
    "pool": (lambda node, x, op: node(op, x, axis=1), ["reduce_mean", "reduce_max", "reduce_sum"]),
    "recurrence": (recurrence, [(width, count) for width in (32, 64) for count in (2, 4)]),
}
_DRAWN = [*LAYERS, "convolution", "convolution", "dense"]
"""Layers with many weights come up more often, since the others need something to work on."""


def document(genome: Genome) -> dict[str, Any]:
    node = Draft()
    for kind, setting in genome:
        write, _ = (LAYERS | READOUTS)[kind]
        node.layers.append(write(node, node.layers[-1], setting))
    scores = node("linear", node.layers[-1], out_features=CLASSES)
    return {
        "format": 1,
        "inputs": {"rows": {"shape": ["batch", ROWS, COLUMNS]}},
        "parameters": node.parameters,
        "nodes": node.nodes,
        "outputs": [scores],
    }


def describe(genome: Genome) -> str:
    return " > ".join(f"{kind}({str(setting).strip('()')})" for kind, setting in genome)


def _gene(kind: str, rng: random.Random) -> Gene:
    return Gene(kind, rng.choice((LAYERS | READOUTS)[kind][1]))


def random_genome(rng: random.Random) -> Genome:
    kinds = [*rng.choices(_DRAWN, k=rng.randint(2, 4)), rng.choice(list(READOUTS))]
    return tuple(_gene(kind, rng) for kind in kinds)


def mutant(genome: Genome, rng: random.Random) -> Genome:
    """With one layer more or one fewer, or with one gene replaced or set anew."""
    genes, at = list(genome), rng.randrange(len(genome))
    is_readout = at == len(genes) - 1
    change = rng.choice(["insert", "insert", "remove", "replace", "tune"])
    if change == "insert" and len(genes) <= MOST_LAYERS:
        genes.insert(at, _gene(rng.choice(_DRAWN), rng))
    elif change == "remove" and not is_readout:
        del genes[at]
    elif change == "replace":
        genes[at] = _gene(rng.choice(list(READOUTS) if is_readout else _DRAWN), rng)
    else:
        genes[at] = _gene(genes[at].kind, rng)
    return tuple(genes)


class Sieve:
    """Lets a genome through if it is valid, within the budget and new. It compiles nothing."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.seen: set[str] = set()
        self.rejected: Counter[str] = Counter()

    def admit(self, genome: Genome) -> blueprint.Model | None:
        try:
            model = blueprint.load(document(genome))
        except blueprint.BlueprintError as error:
            reason = f"invalid {error.code}"
        else:
            if model.cost(batch=1).flops > self.budget:
                reason = "over budget"
            elif (key := model.hash()) in self.seen:
                reason = "duplicate"
            else:
                self.seen.add(key)
                return model
        self.rejected[reason] += 1
        return None
