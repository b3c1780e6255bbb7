"""Random valid blueprints. They keep track of their own shapes, so the solver has no say."""

import json
import random
from typing import NamedTuple

SMOOTH = ("sigmoid", "tanh", "gelu", "swish", "silu", "sin", "erf", "softplus", "arctan")
OTHERS = ("relu", "leaky_relu", "abs", "negative")
MOVES = []
ROUND = 20


class Value(NamedTuple):
    """Real and finite. Its last length is always a number."""

    ref: str
    shape: tuple


def move(*ops, rank=1):
    """Adds nodes around one of `ops`, for a value of at least that rank, and gives the result."""

    def decorate(function):
        MOVES.extend((function, op, rank) for op in ops)
        return function

    return decorate


class RandomBlueprint:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.sizes = {"batch": rng.choice([1, 2, 3]), "time": rng.choice([3, 5, 9])}
        self.nodes, self.parameters, self.shared = [], {}, {}
        shape = ("batch", rng.choice(["time", "time", self.sizes["time"]]), rng.choice([4, 6, 18]))
        self.inputs = [Value("x", shape), Value("y", shape[rng.randrange(3) :])][
            : rng.randint(1, 2)
        ]
        self.values = list(self.inputs)
        # Each round of seeds is dealt one shuffled deck, so that a short run meets every move.
        deal, hand = divmod(seed, ROUND)
        for chosen in random.Random(deal).sample(MOVES, len(MOVES))[hand::ROUND]:
            self.apply(chosen)
        count = rng.randint(5, 12)
        while len(self.nodes) < count:
            self.apply(rng.choice(MOVES))
        read = {ref for node in self.nodes for ref in node["inputs"]}
        made = self.values[len(self.inputs) :]
        outputs = [x.ref for x in made if x.ref not in read or rng.random() < 0.1]
        self.document = {
            "format": 1,
            "inputs": {x.ref: {"shape": list(x.shape), "dtype": "float64"} for x in self.inputs},
            "parameters": self.parameters,
            "nodes": rng.sample(self.nodes, len(self.nodes)),
            "outputs": outputs,
        }

    def __str__(self):
        return f"{self.sizes}\n{json.dumps(self.document)}"

    def real(self, shape):
        return tuple(self.sizes.get(length, length) for length in shape)

    def apply(self, chosen):
        function, op, rank = chosen
        fitting = [x for x in self.values if len(x.shape) >= rank]
        x = fitting[-1] if self.rng.random() < 0.7 else self.rng.choice(fitting)
        self.values.append(function(self, op, x))

    def node(self, op, inputs, shape, /, **options):
        refs = [x.ref if isinstance(x, Value) else x for x in inputs]
        name = f"n{len(self.nodes)}"
        self.nodes.append({"id": name, "op": op, "inputs": refs, "options": options})
        return Value(name, tuple(shape))

    def parameter(self, role, shape):
        """Nodes share it where they can. Its shape is sometimes left to the solver."""
        if (role, shape) not in self.shared:
            name = self.shared[role, shape] = f"p{len(self.shared)}"
            self.parameters[name] = {"shape": list(shape), "dtype": "float64"}
            if role == "gain" and self.rng.random() < 0.5:
                self.parameters[name] = {}
        return Value(self.shared[role, shape], shape)

    def linear(self, x, width):
        return self.node("linear", [x], (*x.shape[:-1], width), out_features=width)

    def peer(self, x, *, broadcasts=False):
        """Another value of the same shape, or of one that broadcasts to it."""
        shapes = [x.shape[n:] for n in range(len(x.shape) if broadcasts else 1)]
        if found := [y for y in self.values if y.shape in shapes and y != x]:
            return self.rng.choice(found)
        return self.linear(x, x.shape[-1])

    def even(self, x):
        return x if x.shape[-1] % 2 == 0 and x.shape[-1] > 2 else self.linear(x, 6)

    def axis(self, x):
        return self.rng.randrange(-len(x.shape), len(x.shape))

    def flag(self):
        return self.rng.random() < 0.5

    def swapped(self, x):
        *rest, rows, columns = x.shape
        return self.node("swapaxes", [x], (*rest, columns, rows), axis1=-1, axis2=-2)

    def sequence(self, x):
        """The value if it has exactly three axes, and otherwise the first input."""
        return x if len(x.shape) == 3 else self.inputs[0]


@move(*SMOOTH, *OTHERS)
def activation(b, op, x):
    options = {"approximate": "tanh"} if op == "gelu" and b.flag() else {}
    return b.node(op, [x], x.shape, **options)


@move("add", "multiply", "subtract", "maximum")
def arithmetic(b, op, x):
    kind = b.rng.randrange(4)
    if kind == 0:
        other = b.rng.choice([0.37, -1.5, 2])
    else:
        other = b.parameter("offset", x.shape[-1:]) if kind == 1 else b.peer(x, broadcasts=True)
    return b.node(op, b.rng.sample([x, other], 2), x.shape)


@move("divide")
def quotient(b, op, x):
    if b.flag():
        return b.node(op, [x, 3], x.shape)
    y = b.peer(x, broadcasts=True)
    away_from_zero = b.node("add", [b.node("sigmoid", [y], y.shape), 0.5], y.shape)
    return b.node(op, [x, away_from_zero], x.shape)


@move("linear", "linear")
def linear(b, op, x):
    width = b.rng.choice([3, 4, 8, 17])
    if b.flag():
        return b.node(op, [x], (*x.shape[:-1], width), out_features=width, bias=b.flag())
    if b.flag():
        # The residual sum is all that gives the width.
        return b.node("add", [x, b.node(op, [x], x.shape)], x.shape)
    weight = b.parameter("matrix", x.shape[-1:] * 2)
    for _ in range(2):
        x = b.node(op, [x, weight], x.shape)
    return x


@move("matmul", rank=2)
def product(b, op, x):
    if b.flag():
        return b.node(op, [x, b.parameter("matrix", x.shape[-1:] * 2)], x.shape)
    scores = b.node(op, [x, b.swapped(b.peer(x))], (*x.shape[:-1], x.shape[-2]))
    return b.node(op, [b.node("tanh", [scores], scores.shape), x], x.shape)


@move("reduce_sum", "reduce_mean", "reduce_max", "logsumexp", "var", rank=2)
def reduction(b, op, x):
    axis = b.axis(x)
    at = axis % len(x.shape)
    if at < len(x.shape) - 1 and b.flag():
        return b.node(op, [x], x.shape[:at] + x.shape[at + 1 :], axis=axis)
    kept = b.node(op, [x], (*x.shape[:at], 1, *x.shape[at + 1 :]), axis=axis, keepdims=True)
    return b.node("multiply", [b.node("tanh", [kept], kept.shape), x], x.shape)


@move("layer_norm", "rms_norm", "fused_add_norm")
def norm(b, op, x):
    inputs = [x, b.peer(x)] if op == "fused_add_norm" else [x]
    if b.flag():
        inputs.append(b.parameter("gain", x.shape[-1:]))
    return b.node(op, inputs, x.shape, **({"eps": 1e-3} if b.flag() else {}))


@move("group_norm", "convolution_1d")
def over_channels(b, op, x):
    x = b.swapped(b.sequence(x))
    batch, channels, time = x.shape
    groups = b.rng.choice([n for n in (1, 2, 3) if channels % n == 0])
    if op == "group_norm":
        return b.swapped(b.node(op, [x], x.shape, num_groups=groups))
    taps, dilation = b.rng.choice([1, 3, 5]), b.rng.choice([1, 2])
    options = {"kernel_size": taps, "dilation": dilation, "padding": taps // 2 * dilation}
    return b.swapped(b.node(op, [x], (batch, 6, time), out_channels=6, groups=groups, **options))


@move("reshape", "view")
def reshape(b, op, x):
    x = b.sequence(x)
    batch, time, width = x.shape
    rows = b.node(op, [x], (), shape=[f"{batch}*{time}" if b.flag() else -1, width])
    return b.node(op, [b.linear(rows, 4)], (batch, time, 4), shape=[batch, time, 4])


@move("permute", "transpose", rank=3)
def permute(b, op, x):
    orders = [[1, 0, 2], [2, 0, 1], [0, 2, 1], [2, 1, 0]]
    axes = b.rng.choice([order for order in orders if isinstance(x.shape[order[-1]], int)])
    return b.node(op, [x], [x.shape[n] for n in axes], axes=axes)


@move("concat")
def concat(b, op, x):
    parts = [
        x,
        *(b.rng.choice([y for y in b.values if y.shape[:-1] == x.shape[:-1]]) for _ in "ab"),
    ]
    parts = parts[: b.rng.randint(2, 3)]
    return b.node(op, parts, (*x.shape[:-1], sum(y.shape[-1] for y in parts)), axis=-1)


@move("split")
def split(b, op, x):
    x = b.even(x)
    *rest, width = x.shape
    cut = b.rng.randint(2, width - 2) if b.flag() else None
    parts = b.node(op, [x], (), sections=[cut] if cut else 2, axis=-1)
    cut = cut or width // 2
    if b.flag():
        b.values.append(Value(f"{parts.ref}.0", (*rest, cut)))
    return Value(f"{parts.ref}.1", (*rest, width - cut))


@move("softmax", "log_softmax", "cumsum", "flip")
def along_an_axis(b, op, x):
    return b.node(op, [x], x.shape, axis=b.axis(x))


@move("rotary_pos_embedding", rank=2)
def rotary(b, op, x):
    x = b.even(x)
    positions = b.node("arange", [], x.shape[-2:-1], start=x.shape[-2])
    return b.node(op, [x, positions], x.shape, interleaved=b.flag(), base=100.0)


@move("attention", rank=3)
def attention(b, op, x):
    return b.node(op, [x, b.peer(x), b.peer(x)], x.shape, causal=b.flag())


@move("low_rank_matmul")
def low_rank(b, op, x):
    return b.node(op, [x], x.shape, rank=b.rng.randint(1, 3))


@move("top_k")
def top_k(b, op, x):
    masked = b.node(op, [x], x.shape, k=b.rng.randint(1, x.shape[-1]))
    return b.node(b.rng.choice(["softmax", "sigmoid"]), [masked], x.shape)


@move("telemetry_probe")
def probe(b, op, x):
    return b.node(op, [x], x.shape, name="random blueprint")


@move("stateful_update")
def recurrence(b, op, x):
    state = b.rng.choice([y for y in b.values if y.shape[:-1] == x.shape[:-1]])
    if b.flag():
        return Value(f"{b.node(op, [x, state], ()).ref}.{b.rng.randrange(2)}", state.shape)
    hidden = state.shape[-1]
    weights = [b.parameter("matrix", (hidden, width)) for width in (x.shape[-1], hidden)]
    first = b.node(op, [x, state, *weights], ())
    return Value(f"{b.node(op, [x, f'{first.ref}.1', *weights], ()).ref}.0", state.shape)


@move("dynamic_conv")
def dynamic_conv(b, op, x):
    x = b.sequence(x)
    return b.node(op, [x, b.linear(x, b.rng.randint(1, 4))], x.shape, causal=b.flag())


@move("gate_by_metric")
def gate(b, op, x):
    inputs = [x, b.peer(x), b.node("reduce_mean", [b.inputs[0]], ())]
    if b.flag():
        return b.node(op, inputs, x.shape, threshold=0.05)
    return b.node(op, [*inputs, -0.05], x.shape)


@move("fourier_transform", "ifft")
def spectrum(b, op, x):
    axis = b.axis(x)
    y = b.node(op, [x], x.shape, axis=axis, norm="ortho")
    if op == "fourier_transform" and b.flag():
        filtered = b.node("multiply", [y, b.parameter("offset", x.shape[-1:])], x.shape)
        y = b.node("ifft", [filtered], x.shape, axis=axis)
    # Either part alone is symmetric, and rounding would decide between its ties.
    parts = [b.node(part, [y], x.shape) for part in ("real", "imag")]
    return b.node("subtract", parts, x.shape)


@move("where")
def choice(b, op, x):
    return b.node(op, [b.node("less", [x, 0.3], x.shape), b.peer(x), x], x.shape)


@move("clip")
def clip(b, op, x):
    return b.node(op, [x, b.rng.choice([None, -0.7]), 0.9], x.shape)


@move("getitem", rank=2)
def last_row(b, op, x):
    return b.node(op, [x], (*x.shape[:-2], x.shape[-1]), index=["...", -1, [None, None, -1]])


def disguised(document, rng):
    """The same graph under other names, in another order."""
    old = [*document["inputs"], *document["parameters"], *(x["id"] for x in document["nodes"])]
    names = dict(zip(old, (f"v{n}" for n in rng.sample(range(1000), len(old))), strict=True))

    # Inputs are also passed by key, so their alphabetical order counts.
    names |= zip(
        sorted(document["inputs"]), sorted(map(names.get, document["inputs"])), strict=True
    )

    def renamed(ref):
        if not isinstance(ref, str):
            return ref
        name, dot, result = ref.partition(".")
        return names[name] + dot + result

    nodes = [
        {**node, "id": names[node["id"]], "inputs": [*map(renamed, node["inputs"])]}
        for node in document["nodes"]
    ]
    return {
        "format": 1,
        "inputs": {names[name]: x for name, x in document["inputs"].items()},
        "parameters": {names[name]: x for name, x in reversed(document["parameters"].items())},
        "nodes": rng.sample(nodes, len(nodes)),
        "outputs": [*map(renamed, document["outputs"])],
    }
