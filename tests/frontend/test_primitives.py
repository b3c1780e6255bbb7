"""What an op's author gets: signatures, custom gradients, keys, `debug` and `compare`."""

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, f32, gradient, normal

import opwright as ow


@ow.primitive(shapes="... n d, d, ... 2 -> ... d, ... n")
def signed(x, gain, pair=None, *, wrong=False):
    return (x * gain).sum(-2), x.sum(-2 if wrong else -1)


def test_a_signature_lets_fitting_shapes_through():
    assert [y.shape for y in signed(normal(5, 3, 4), gain=normal(4), pair=normal(1, 2))] == [
        (5, 4),
        (5, 3),
    ]
    assert signed(normal(3, 4), normal(4))[0].shape == (4,)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ('one size for "d", but x has 4 and gain has 1', lambda: signed(normal(3, 4), normal(1))),
        (r'needs x to have the shape "... n d", not \(4,\)', lambda: signed(normal(4), normal(4))),
        ('needs gain to have the shape "d"', lambda: signed(normal(3, 4), normal(1, 4))),
        ('shape "... 2"', lambda: signed(normal(3, 4), normal(4), normal(3))),
        ('broadcast the "..." of pair', lambda: signed(normal(5, 3, 4), normal(4), normal(6, 2))),
        ("x has 3 and result 2 has 4", lambda: signed(normal(3, 4), normal(4), wrong=True)),
        ("promise 2", lambda: ow.primitive(lambda x: x, shapes="n -> n, n")(normal(3))),
        (
            'needs "..." to be',
            lambda: ow.primitive(lambda x: x[None], shapes="... -> ...")(normal(3)),
        ),
        ("must read like", lambda: ow.primitive(shapes="n, n")(lambda x: x)),
        ("not a list of names", lambda: ow.primitive(shapes="n+1 -> n")(lambda x: x)),
        ("describe 2", lambda: ow.primitive(shapes="n, n -> n")(lambda x: x)),
    ],
)
def test_a_signature_speaks_in_its_own_names(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@ow.primitive
def quantised(x, scale, *, levels=4):
    return ow.round(x * levels) / levels * scale


@quantised.defvjp
def _(grad, output, x, scale, *, levels):
    return grad * scale * x, (grad * output).sum() * levels


@pytest.mark.parametrize(
    "way",
    [
        lambda f: f,
        ow.primitive,
        ow.jit,
        ow.checkpoint,
        lambda f: ow.chunked(f, axis=(0, None), size=2),
    ],
)
@pytest.mark.parametrize("make", [ow.tensor, torch.tensor])
def test_a_custom_gradient_replaces_the_derived_one(way, make):
    x, scale = make([0.3, 1.1, -2.0], requires_grad=True), make(2.0, requires_grad=True)
    y = way(lambda x, scale: quantised(x, scale) * 3)(x, scale)
    y.sum().backward()
    assert_close(y, [1.5, 6, -12])
    assert_close(x.grad, [1.8, 6.6, -12])
    assert_close(scale.grad, np.array(-18))


def test_a_custom_gradient_may_call_its_own_op_and_is_differentiated_in_turn():
    @ow.primitive
    def grown(x, rate, copies):
        return ow.exp(x * rate), ow.full(copies, 1)

    grown.defvjp(lambda grads, outputs, x, rate, copies: grads[0] * rate * grown(x, rate, 1)[0])
    assert ow.gradcheck(lambda x: grown(x, 0.5, 2)[0], normal(3), order=3)
    assert_close(ow.jvp(lambda x: grown(x, 0.5, 2)[0], (f32(0),), (f32(4),))[1], [2])
    assert len(ow.explain(grown, normal(90), 0.5, 1, backward=True).kernels) == 3


@pytest.mark.parametrize(
    ("message", "rule"),
    [
        (r"gave \(3,\) for an argument of shape \(1,\)", lambda g, y, a, b: (g, g)),
        ("each of its 2 array arguments, but gave 1", lambda g, y, a, b: g),
        ("cannot draw", lambda g, y, a, b: (ow.dropout(g), None)),
    ],
)
def test_a_bad_custom_gradient(message, rule):
    op = ow.primitive(lambda a, b: a * b)
    op.defvjp(rule)
    with pytest.raises(ow.Error, match=message):
        gradient(op, normal(3), normal(1))


def test_a_custom_gradient_refuses_a_closure_that_it_would_starve():
    def outer(x, w):
        inner = ow.primitive(lambda x: x * w)
        inner.defvjp(lambda grad, output, x: grad)
        return inner(x)

    with pytest.raises(RuntimeError, match="Pass that tensor as an argument"):
        ow.primitive(outer)(f32(1), f32(2))


def test_a_key_fixes_the_draws_and_never_compiles():
    noisy = ow.primitive(lambda x: (x + ow.randn(x.shape), ow.dropout(x)))
    x = np.ones(100, np.float32)
    first = noisy(x, key=0)
    ow.seed(1)
    before, expected = ow.stats().compiles, []
    for key in range(1, 20):
        expected.append(noisy(x, key=key)[0])
    assert ow.stats().compiles == before
    assert len({y[0] for y in expected}) == 19
    assert_equal(noisy(x, key=0), first)
    assert_equal(noisy(torch.tensor(x), key=3)[0], expected[2])
    assert_equal(ow.jit(lambda key: noisy(x, key=key)[0])(np.array(3)), expected[2])
    after_keys = ow.rand(3)
    ow.seed(1)
    assert_equal(ow.rand(3), after_keys)
    pair = ow.primitive(lambda: (ow.rand(9), ow.rand(9)))
    assert not np.array_equal(pair(key=1)[1], pair(key=2)[0])
    with pytest.raises(TypeError, match="one or two integers"):
        ow.rand(3, key=0.5)


def test_a_parameter_called_key_is_the_functions_own():
    assert ow.primitive(lambda query, key: query * key)(f32(2), key=f32(3)) == 6


def test_the_zeros_of_a_captured_table_cost_nothing():
    cayley = np.zeros((8, 8, 8), np.float32)
    for i, j in np.ndindex(8, 8):
        cayley[i, j, i ^ j] = (-1) ** (i & j > 3)
    x, y = normal(8, 50, 40), normal(8, 50, 40, seed=1)
    for function in (
        lambda x, y: ow.einsum("ijk,ibf,jbf->kbf", cayley, x, y),
        lambda x, y: (x[:, None, None] * y[:, None] * cayley[..., None, None]).sum((0, 1)),
    ):
        op = ow.primitive(function)
        assert_close(op(x, y), np.einsum("ijk,ibf,jbf->kbf", cayley, x, y))
        forward, _ = ow.explain(op, x, y, backward=True).kernels
        assert forward.flops <= 3 * 64 * 50 * 40


def unstable(x):
    grown = ow.exp(x)
    root = ow.sqrt(x)
    return ow.where(x > 5, grown / grown, root)


@pytest.mark.parametrize("make", [ow.tensor, torch.tensor])
@pytest.mark.parametrize("way", [lambda f: f, ow.primitive, ow.jit, ow.checkpoint])
@pytest.mark.parametrize(
    ("value", "found", "line"),
    [(200, "infinity", "grown = "), (-1, "NaN", "root = "), (0, "infinity", "root = ")],
)
def test_debug_names_the_line_forward_and_backward(make, way, value, found, line):
    x = make([1.0, value], requires_grad=True)
    with pytest.raises(FloatingPointError, match=f"(?s)first {found}.*{line}"), ow.debug():
        way(unstable)(x).sum().backward()


def test_debug_lets_masks_and_unselected_branches_be():
    @ow.jit
    def step(x):
        scores = ow.top_k(ow.where(x > 0, ow.log(x), 1 / (1 + ow.exp(-200 * x))), 2)
        ow.attention(x, x, x, x[:, :1] > 0, causal=True).sum().backward()
        return (
            scores,
            ow.irfft(ow.rfft(x.astype(ow.bfloat16))),
            ow.cumprod(ow.telemetry_probe(x, "p"), 0),
        )

    x = ow.tensor(normal(4, 6), requires_grad=True)
    expected, before = [*step(x), x.grad * 2], ow.stats().compiles
    with ow.debug():
        found = [*step(x), x.grad]
    assert ow.stats().compiles == before
    for a, b in zip(found, expected, strict=True):
        assert_close(a, b, 1e-5)


def test_debug_says_when_an_argument_is_to_blame_and_changes_no_state():
    w = ow.ones(2)
    with pytest.raises(ow.Error, match="already holds NaN"), ow.debug():
        ow.jit(lambda x: w.copy_(w * x))(f32(np.nan, 2))
    assert w.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("make", "library"), [(np.asarray, np), (torch.tensor, torch), (ow.tensor, ow)]
)
def test_compare_measures_each_order(make, library):
    @ow.primitive
    def flawed(x, w):
        """Right values and gradients, but not the second derivatives."""
        return ow.sin(x) * w + (x - x.detach()) ** 2

    args = make(normal(30, 20)), make(normal(20))
    good = ow.compare(lambda x, w: ow.sin(x) * w, lambda x, w: library.sin(x) * w, *args, order=2)
    bad = ow.compare(flawed, lambda x, w: library.sin(x) * w, *args, order=2)
    assert 0 < max(good.errors) < 1e-5 and max(bad.errors[:2]) < 1e-5 and bad.errors[2] > 0.05
    assert good.seconds > 0 and good.reference_seconds > 0 and "gradients: error" in str(good)
    assert ow.compare(ow.log, library.exp, make(f32(-1)), order=0).errors == (np.inf,)


def test_each_custom_gradient_is_its_own_and_reaches_earlier_callers():
    for factor in (2.0, 3.0):
        op = ow.primitive(lambda x, rate: x * rate)
        caller = ow.primitive(lambda x, op=op: op(x, 1.0))
        assert gradient(caller, f32(1, 1)).tolist() == [1, 1]
        op.defvjp(ow.primitive(lambda g, y, x, rate, factor=factor: (g * factor, g * x)))
        for function in (caller, ow.checkpoint(caller)):
            x = ow.ones(2, requires_grad=True)
            function(x).sum().backward()
            assert x.grad.tolist() == [factor] * 2


def test_compare_copes_with_the_edge_of_a_domain_masks_and_integers():
    assert max(ow.compare(ow.log, np.log, np.array([1e-6, 1.0]), order=2).errors) < 1e-4
    masked = ow.compare(
        lambda x: ow.top_k(x, 1), lambda x: np.where(x < x.max(), -np.inf, x), f32(1, 2)
    )
    assert max(masked.errors) < 1e-6
    assert ow.compare(ow.argmax, np.argmax, f32(1, 2)).errors == (0,)
