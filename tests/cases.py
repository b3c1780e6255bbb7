"""One row for each way of calling an op, with the same thing spelled in PyTorch."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

import opwright as ow


@dataclass
class Case:
    name: str
    """The op, then an optional label after a space."""
    theirs: object
    shapes: list
    ours: object = None
    positive: bool = False
    """Whether the inputs must be above zero."""

    def __post_init__(self):
        self.ours = self.ours or getattr(ow, self.name.split()[0])


ONE = [(3, 37)]
TWO = [(5, 1, 19), (3, 1)]
CUBE = [(5, 18, 21)]
IDS = np.array([[2, 0, 2], [6, 2, 5]])
ALONG = np.random.default_rng(0).integers(0, 18, (5, 7, 21))
LABELS = np.array([3, -100, 0, 20, 20])
MASK = np.random.default_rng(1).random((19, 23)) < 0.7
HEADS = [(2, 3, 19, 8), (2, 3, 23, 8), (2, 3, 23, 5)]
sdpa = functional.scaled_dot_product_attention


def same(name, *, positive=False, shapes=ONE):
    return Case(name, getattr(torch, name), shapes, positive=positive)


def operator(name, function, shapes=TWO, *, positive=False):
    return Case(name, function, shapes, function, positive)


ELEMENTWISE = [
    *map(same, ["abs", "negative", "sign", "exp", "expm1", "sin", "cos", "tanh", "erf"]),
    *map(same, ["floor", "ceil", "round", "isnan", "isfinite", "zeros_like", "ones_like"]),
    *(same(name, positive=True) for name in ["log", "log1p", "sqrt", "rsqrt"]),
    *(same(name, shapes=TWO) for name in ["add", "subtract", "multiply", "maximum", "minimum"]),
    same("divide", shapes=TWO, positive=True),
    same("remainder", shapes=TWO),
    Case("floor_divide", lambda a, b: a.detach() // b.detach(), TWO),
    Case("power", torch.pow, TWO, positive=True),
    operator("power fixed", lambda x: x**3 + x**-2 + x**0.5 + x**-0.5 + x**0, ONE, positive=True),
    operator("power by a float", lambda x: x**1.7 + 2**x, ONE, positive=True),
    operator("add operators", lambda a, b: (2 - a) * b / 3 + -b - 1 / (1.5 + abs(a))),
    operator("where comparisons", lambda a, b: (a < b) & ~(a >= 0.5) | (a == b) ^ (b != 0)),
    Case("clip", lambda x: x.clip(-0.5, 0.7), ONE, lambda x: ow.clip(x, -0.5, 0.7)),
    Case("clip below", torch.clamp_min, TWO, ow.clip),
    Case(
        "where",
        lambda a, b: torch.where(a > b, a, b * b),
        TWO,
        lambda a, b: ow.where(a > b, a, b * b),
    ),
    Case("stop_gradient", lambda x: x * x.detach(), ONE, lambda x: x * ow.stop_gradient(x)),
]

REDUCTIONS = [
    *(
        Case(
            f"{name} {axis}",
            lambda x, f=theirs, a=axis: f(x, a),
            CUBE,
            lambda x, n=name, a=axis: getattr(ow, n)(x, a),
        )
        for name, theirs in [
            ("sum", torch.sum),
            ("mean", torch.mean),
            ("max", torch.amax),
            ("logsumexp", torch.logsumexp),
        ]
        for axis in (0, 1, -1, (0, 2), (0, 1, 2))
    ),
    Case("min", lambda x: x.amin(1, True), CUBE, lambda x: ow.min(x, 1, keepdims=True)),
    Case("var", lambda x: x.var(-1, correction=0), CUBE, lambda x: ow.var(x, -1)),
    Case("std", lambda x: x.std((0, 1)), CUBE, lambda x: ow.std(x, (0, 1), ddof=1)),
    Case("any", lambda x: (x > 1.5).any(1), CUBE, lambda x: ow.any(x > 1.5, 1)),
    Case("all", lambda x: (x < 1.5).all(-1), CUBE, lambda x: ow.all(x < 1.5, -1)),
    Case("argmax", lambda x: x.argmax(1), CUBE, lambda x: ow.argmax(x, 1)),
    same("argmin", shapes=CUBE),
    Case("sum of few long rows", lambda x: x.sum(1), [(2, 70_001)], lambda x: ow.sum(x, 1)),
    Case("sum of many short rows", lambda x: x.sum(0), [(9_001, 3)], lambda x: ow.sum(x, 0)),
]

SHAPES = [
    Case("reshape", lambda x: x.reshape(-1, 35), CUBE, lambda x: ow.reshape(x, (-1, 35))),
    Case("permute", lambda x: x.permute(2, 0, 1), CUBE, lambda x: ow.permute(x, (2, 0, 1))),
    Case("transpose", lambda x: x.permute(2, 1, 0), CUBE),
    Case("swapaxes", lambda x: x.swapaxes(0, -1), CUBE, lambda x: ow.swapaxes(x, 0, -1)),
    Case("expand_dims", lambda x: x[None, ..., None], ONE, lambda x: ow.expand_dims(x, (0, -1))),
    same("squeeze", shapes=[(1, 4, 1, 5)]),
    Case(
        "broadcast_to",
        lambda x: x.expand(2, 3, 7),
        [(3, 1)],
        lambda x: ow.broadcast_to(x, (2, 3, 7)),
    ),
    Case("flip", lambda x: x.flip(0, 2), CUBE, lambda x: ow.flip(x, (0, 2))),
    Case("split", lambda x: x.chunk(3, 1), CUBE, lambda x: ow.split(x, 3, 1)),
    Case("split at", lambda x: x.tensor_split([2, 20], 2), CUBE, lambda x: ow.split(x, [2, 20], 2)),
    Case("unstack", torch.unbind, CUBE),
    Case(
        "concat", lambda *x: torch.cat(x, 1), [(3, 40), (3, 0), (3, 5)], lambda *x: ow.concat(x, 1)
    ),
    Case("stack", lambda *x: torch.stack(x, -1), ONE * 3, lambda *x: ow.stack(x, -1)),
    Case(
        "pad",
        lambda x: functional.pad(x, (2, 0, 1, 3), value=0.5),
        ONE,
        lambda x: ow.pad(x, ((1, 3), (2, 0)), constant_values=0.5),
    ),
    Case("tril", lambda x: x.tril(2), CUBE, lambda x: ow.tril(x, 2)),
    same("triu", shapes=CUBE),
    Case("take", lambda x: x[:, IDS], CUBE, lambda x: ow.take(x, IDS, 1)),
    Case("take flat", lambda x: x.flatten()[-IDS], CUBE, lambda x: ow.take(x, -IDS)),
    Case(
        "take_along_axis",
        lambda x: x.gather(1, torch.tensor(ALONG)),
        CUBE,
        lambda x: ow.take_along_axis(x, ALONG, 1),
    ),
    Case(
        "scatter_add",
        lambda x, new: x.index_add(0, torch.tensor(IDS.ravel()), new),
        [(7, 21), (6, 21)],
        lambda x, new: ow.scatter_add(x, IDS.ravel(), new),
    ),
    Case(
        "scatter_add elements",
        lambda x, new: x.scatter_add(1, torch.tensor(ALONG), new),
        [*CUBE, ALONG.shape],
        lambda x, new: ow.scatter_add(x, ALONG, new, 1),
    ),
    Case(
        "one_hot",
        lambda x: functional.one_hot(x.argmax(1), 37),
        ONE,
        lambda x: ow.one_hot(x.argmax(1), 37),
    ),
]

CONTRACTIONS = [
    *(
        Case(f"matmul {a}{b}", torch.matmul, [a, b])
        for a, b in [
            ((53, 300), (300, 131)),
            ((7,), (7,)),
            ((7,), (2, 7, 3)),
            ((2, 5, 7), (7,)),
            ((2, 1, 5, 7), (3, 7, 18)),
            ((5, 1), (1, 5)),
        ]
    ),
    Case("linear", functional.linear, [(2, 9, 33), (70, 33), (70,)]),
    Case("embedding", lambda table: table[IDS], [(7, 21)], lambda table: ow.embedding(IDS, table)),
    Case("attention", sdpa, HEADS),
    Case(
        "attention causal",
        lambda *x: sdpa(*x, is_causal=True),
        HEADS,
        lambda *x: ow.attention(*x, causal=True),
    ),
    Case(
        "attention masked",
        lambda *x: sdpa(*x, torch.tensor(MASK), scale=0.3),
        HEADS,
        lambda *x: ow.attention(*x, MASK, scale=0.3),
    ),
    Case("attention biased", sdpa, [*HEADS, MASK.shape]),
]

LAYERS = [
    same("relu"),
    same("sigmoid"),
    Case("silu", functional.silu, ONE),
    Case("gelu", functional.gelu, ONE),
    Case(
        "gelu tanh",
        lambda x: functional.gelu(x, approximate="tanh"),
        ONE,
        lambda x: ow.gelu(x, "tanh"),
    ),
    Case("softmax", lambda x: x.softmax(-1), CUBE),
    Case("softmax first", lambda x: x.softmax(0), CUBE, lambda x: ow.softmax(x, 0)),
    Case("log_softmax", lambda x: x.log_softmax(1), CUBE, lambda x: ow.log_softmax(x, 1)),
    Case(
        "layer_norm",
        lambda x, w, b: functional.layer_norm(x, (83,), w, b),
        [(70, 83), (83,), (83,)],
    ),
    Case(
        "layer_norm two axes", lambda x, w: functional.layer_norm(x, w.shape, w), [*CUBE, (18, 21)]
    ),
    Case("rms_norm", lambda x, w: functional.rms_norm(x, (21,), w, 1e-6), [*CUBE, (21,)]),
    Case("fused_add_norm", lambda x, r: functional.layer_norm(x + r, (21,)), CUBE * 2),
    Case("mse_loss", functional.mse_loss, ONE * 2),
    *(
        Case(
            f"cross_entropy {how}",
            lambda x, how=how: functional.cross_entropy(x, torch.tensor(LABELS), reduction=how),
            [(5, 21)],
            lambda x, how=how: ow.cross_entropy(x, LABELS, reduction=how),
        )
        for how in ("mean", "sum", "none")
    ),
    Case("cross_entropy soft", functional.cross_entropy, [(5, 21)] * 2, positive=True),
    Case(
        "sin snake",
        lambda x, alpha: x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9),
        [(70, 83), (83,)],
        lambda x, alpha: x + ow.sin(alpha * x) ** 2 / (alpha + 1e-9),
        positive=True,
    ),
    Case(
        "exp logistic",
        lambda x: (x * math.e).sigmoid(),
        ONE,
        lambda x: 1 / (1 + ow.exp(-x * math.e)),
    ),
]

CASES = ELEMENTWISE + REDUCTIONS + SHAPES + CONTRACTIONS + LAYERS
