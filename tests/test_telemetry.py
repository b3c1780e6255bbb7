import math

import numpy as np
import pytest
import torch
from helpers import assert_equal, f32, normal

import opwright as ow
from opwright import telemetry


@pytest.fixture(autouse=True)
def fresh_records():
    telemetry.reset()


def assert_describes(record, values):
    values = np.asarray(values, float).ravel()
    finite = values[np.isfinite(values)]
    expected = finite.mean(), finite.var(), finite.min(), finite.max(), (values == 0).mean()
    found = record.mean, record.variance, record.min, record.max, record.dead_ratio
    assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert record.nonfinite == values.size - finite.size


def probed(x):
    return (ow.telemetry_probe(ow.relu(x), "hidden") ** 2).sum(-1)


@pytest.mark.parametrize("make", [ow.tensor, torch.tensor])
@pytest.mark.parametrize(
    "way",
    [lambda f: f, ow.primitive, ow.jit, ow.checkpoint, lambda f: ow.chunked(f, size=16)],
    ids=["eager", "primitive", "jit", "checkpoint", "chunked"],
)
def test_values_and_gradients_are_recorded_once_for_each_call(way, make):
    function = way(probed)
    for seed in range(3):
        x = normal(70, 45, seed=seed)
        y = function(make(x, requires_grad=True))
        assert telemetry.read("hidden").grad is None
        y.sum().backward()
        assert len(telemetry.history("hidden")) == seed + 1
        assert_describes(telemetry.read("hidden"), x.clip(0))
        assert_describes(telemetry.read("hidden").grad, 2 * x.clip(0))


@pytest.mark.parametrize(
    "values",
    [
        f32(1, np.nan, 0, -np.inf, 4),
        np.float32(3),
        normal(100_000) + 10_000,
        normal(500, 3),
        np.float16([[60_000, -60_000, 0]]),
        np.int8([100, 100, 0]),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_awkward_values_pass_unchanged(values):
    assert_equal(ow.telemetry_probe(np.asarray(values), "x"), values)
    assert_describes(telemetry.read("x"), values)


def test_no_finite_value():
    ow.telemetry_probe(f32(np.nan, np.inf), "x")
    assert math.isnan(telemetry.read("x").mean) and telemetry.read("x").nonfinite == 2


def test_a_probe_adds_no_kernel():
    def block(x, probe):
        return ow.softmax(probe(ow.gelu(x), "inner") * 2)

    x = normal(300, 200)
    plain, watched = (
        ow.explain(ow.primitive(block), x, probe, backward=True)
        for probe in (lambda x, _: x, ow.telemetry_probe)
    )
    assert len(watched.kernels) == len(plain.kernels) == 2
    assert sum(k.bytes for k in watched.kernels) < 1.02 * sum(k.bytes for k in plain.kernels)


def test_a_probe_counts_even_if_its_result_is_unused_and_a_scan_gives_one_record():
    def step(total, x):
        ow.telemetry_probe(x, "step")
        return total, None

    x = normal(7, 5)
    ow.jit(lambda x: ow.scan(step, 0.0, x, checkpoint_every=3) and None)(x)
    assert len(telemetry.history("step")) == 1
    assert_describes(telemetry.read("step"), x)


def test_the_history_is_bounded():
    for n in range(1010):
        ow.telemetry_probe(f32(n), "count")
    assert [record.mean for record in telemetry.history("count")] == list(range(10, 1010))


@pytest.mark.parametrize("how", ["eager", "jit", "primitive", "captured", "torch"])
def test_a_gate_follows_the_last_steps_gradient_without_compiling(how):
    variance = telemetry.metric("out", "grad_variance")
    w = (torch if how == "torch" else ow).ones(2, requires_grad=True)

    def gated(w, *passed):
        return ow.telemetry_probe(
            ow.gate_by_metric(w * 2, w * 5, *passed or [variance], 10.0), "out"
        )

    def step(slopes):
        y = gated(w) if how in ("eager", "jit") else op(w, *[variance] * (how != "captured"))
        w.grad = None
        (y * slopes).sum().backward()

    op, run, compiles = ow.primitive(gated), ow.jit(step) if how == "jit" else step, []
    for size, factor in [(1, 5), (9, 5), (1, 2), (9, 5), (9, 2)]:
        run((torch if how == "torch" else ow).tensor([size, -1.0 * size]))
        assert w.grad.tolist() == [size * factor, -size * factor]
        assert variance.item() == size**2
        compiles.append(ow.stats().compiles)
    assert len(set(compiles)) == 1


def test_a_backward_pass_takes_the_branch_that_its_forward_pass_took():
    x, level = ow.ones(3, requires_grad=True), telemetry.metric("level", "mean")
    y = ow.gate_by_metric(x * 2, x * 5, level, 0.5)
    ow.telemetry_probe(f32(1), "level")
    y.sum().backward()
    assert x.grad.tolist() == [5] * 3


def test_unknown_names():
    ow.telemetry_probe(f32(1), "known")
    with pytest.raises(ValueError, match=r"No probe named 'other'.*\['known'\]"):
        telemetry.read("other")
    with pytest.raises(ValueError, match="grad_variance"):
        telemetry.metric("known", "grad_var")


def test_a_gate_sees_values_that_have_exploded():
    ow.telemetry_probe(f32(3e38, 3e38, 0), "exploded")
    variance = telemetry.metric("exploded", "variance")
    assert ow.gate_by_metric(1, 0, variance, 100.0) == 1
