"""The compiler's parts, each on its own."""

import itertools
import random

import numpy as np
import pytest
from helpers import normal

import opwright as ow
from opwright.autodiff.reverse import BUNDLE_RULES
from opwright.autodiff.rules import NO_GRADIENT, RULES
from opwright.compiler.graph import components, simplify
from opwright.compiler.schedule.indexing import Index, coordinates, flatten
from opwright.ir import build, dtypes, ops
from opwright.ir.graph import Graph, ordered, verify
from opwright.ir.node import Node, apply, cast, placeholder, where
from opwright.ir.rewrite import Rules, rewrite
from opwright.targets.reference import evaluator

X = placeholder((4, 20, 24), dtypes.float64)
EMPTY = build.slice_axis(X, 1, 0, 0)


def test_every_core_op_has_a_derivative_and_an_evaluation():
    assert set(ops.ALL) == {*RULES, *BUNDLE_RULES, *NO_GRADIENT, ops.RESULT}
    assert set(ops.ALL) - {ops.INPUT} == {
        *evaluator.ELEMENTWISE,
        *evaluator.OTHERS,
        *evaluator.BUNDLES,
    }


def test_the_printer_and_the_hash_depend_on_content_alone():
    def graph(factor):
        x = placeholder((2,), dtypes.float32)
        return Graph((x,), (x * factor,))

    assert str(graph(2)).splitlines() == [
        "graph(%0):",
        "  %0: f32[2] = input",
        "  %1: f32[2] = const[2.0]",
        "  %2: f32[2] = mul %0 %1",
        "  return %2",
    ]
    assert graph(2).digest() == graph(2).digest() != graph(3).digest()


@pytest.mark.parametrize(
    "broken",
    [
        Node(ops.ADD, (X, cast(X, dtypes.float32)), X.shape, X.dtype),
        Node(ops.REDUCE, (X,), (4, 1, 1), X.dtype, (ops.ADD, (1,))),
        placeholder((1,), X.dtype),
    ],
)
def test_the_verifier_rejects(broken):
    with pytest.raises(AssertionError):
        verify(Graph((X,), (broken,)))


def part(node, axis=0, start=1, length=1):
    return build.slice_axis(node, axis, start, length)


def sin(node):
    return apply(ops.SIN, node)


PAIR = build.concat([sin(part(X)), part(X, start=2)], 0)
UNEVEN = build.concat([sin(part(X, 1)), X], 1)

# A node, and the ops that are left when it is rewritten. Every other row is one where a
# rule must not fire.
REWRITES = [
    (X * 1 + 0, "input"),
    (0 - X, "input const sub"),
    (apply(ops.MUL0, X, 0), "const"),
    (X * 0, "input const mul"),
    (apply(ops.MUL0, X, 2), "input const mul"),
    (apply(ops.MUL0, X, np.inf), "input const mul0"),
    (apply(ops.FMA, X, -1, X), "input neg add"),
    (apply(ops.FMA, X, 2, X), "input const fma"),
    (apply(ops.NEG, -(X / 1)), "input"),
    (X / 3, "input const div"),
    (where(X > 0, sin(X), sin(X)), "input sin"),
    (where(X > 0, X, 0), "input const lt where"),
    (build.reduce(EMPTY, ops.ADD, [1]), "const"),
    (build.reduce(X, ops.ADD, [1]), "input reduce"),
    (build.pad(X.like(0), 1, 1, 1), "const"),
    (build.pad(X.like(2), 1, 1, 1), "const pad"),
    (build.transpose_matrices(build.transpose_matrices(X)), "input"),
    (part(part(X, 1, 0, 19), 2), "input slice slice"),
    (part(PAIR), "input slice"),
    (part(UNEVEN, 1, 0, 2), "input slice sin slice concat"),
    (part(sin(X)), "input slice sin"),
    (part(sin(X), 1), "input sin slice"),
    (abs(PAIR), "input slice sin slice abs abs concat"),
    (abs(UNEVEN), "input slice sin concat abs"),
    (build.reduce(part(X, 0, 0, 2), ops.MAX, [0]), "input slice slice max"),
    (build.reduce(build.reshape(X, (4, 480)), ops.MAX, [0]), "input reshape reduce"),
]


@pytest.mark.parametrize(("node", "left"), REWRITES, ids=[row[1] for row in REWRITES])
def test_rewrites_keep_the_value(node, left):
    (result,) = rewrite([node], Rules(simplify.RULES, components.RULES))
    assert [x.op.name for x in ordered([result])] == left.split()
    array = np.random.default_rng(0).standard_normal(X.shape)
    array[:, 0, :3] = 0, np.inf, np.nan
    before, after = evaluator.evaluate(Graph((X,), (node, result)), [array])
    np.testing.assert_array_equal(after, before)


def value_of(index: Index, i):
    return index.offset + sum(t.scale * (i // t.place % t.radix) for t in index.terms)


def test_index_arithmetic_matches_integers():
    rng, divided = random.Random(0), 0
    for shape, divisor in itertools.product([(4, 6), (2, 3, 4), (12,), (3, 1, 8)], range(1, 13)):
        for _ in range(10):
            strides = [rng.choice((-6, -1, 0, 1, 2, 4, 6, 12)) for _ in shape]
            offset, counts = rng.randint(-5, 30), np.arange(np.prod(shape))
            index = flatten(coordinates(shape), strides, offset)
            expected = offset + np.dot(strides, np.unravel_index(counts, shape))
            assert np.all(value_of(index, counts) == expected)
            assert index.bounds() == (expected.min(), expected.max())
            if parts := index.divide(divisor):
                divided += 1
                for found, exact in zip(parts, divmod(expected, divisor), strict=True):
                    assert np.all(value_of(found, counts) == exact)
    assert divided > 100


@pytest.mark.parametrize("normalised", [ow.softmax, lambda x, axis: x / x.sum(axis, keepdims=True)])
def test_a_sum_that_is_used_whole_and_in_parts_rounds_one_way(normalised):
    strongest = ow.primitive(lambda x: ow.top_k(normalised(x, -2), 4))
    for seed in range(40):
        assert (np.isfinite(strongest(normal(1, 3, 6, seed=seed))).sum(-1) == 4).all()
