"""The op tables on JAX and MLX, and as PyTorch's own ops."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import pytest
import torch
from cases import CASES
from helpers import assert_close, derivatives, direction
from ops.test_ops import as_list, inputs_of

import opwright as ow

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def values_and_gradients(xp, transforms, op, arrays):
    """As `derivatives` gives them, through another library's `grad`."""

    def total(arrays):
        results = [y for y in enumerate(as_list(op(*arrays))) if "float" in str(y[1].dtype)]
        return sum(((y * xp.array(direction(y.shape, n))).sum() for n, y in results), xp.array(0.0))

    return [*as_list(op(*arrays)), *transforms.grad(total)(arrays)]


def assert_as_pytorch(case, found):
    expected = derivatives(case.theirs, inputs_of(case), torch.float64, order=1)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, 1e-5)


@each_case
def test_jax(case):
    op = ow.primitive(case.ours)
    found = jax.jit(lambda x: values_and_gradients(jnp, jax, op, x))(
        [*map(jnp.array, inputs_of(case))]
    )
    assert_as_pytorch(case, found)


@each_case
def test_mlx(case):
    found = values_and_gradients(mx, mx, ow.primitive(case.ours), [*map(mx.array, inputs_of(case))])
    assert all(type(y) is mx.array for y in found)
    assert_as_pytorch(case, found)


@each_case
def test_portable_pytorch(case):
    before = ow.stats().compiles
    with ow.portable():
        found = derivatives(ow.primitive(case.ours), inputs_of(case), torch.float32, order=1)
    assert ow.stats().compiles == before
    assert_as_pytorch(case, [y.detach() for y in found])


@pytest.mark.parametrize(
    "case", [x for x in CASES[::4] if x.op is not ow.telemetry_probe], ids=lambda x: x.name
)
def test_portable_jax(case):
    op = ow.primitive(case.ours)
    with ow.portable():
        function, arrays = (
            jax.jit(lambda x: values_and_gradients(jnp, jax, op, x)),
            [*map(jnp.array, inputs_of(case))],
        )
        assert_as_pytorch(case, function(arrays))


@each_case
def test_batching_and_tangents(case):
    """Op by op, since it is the derived graphs that are on trial."""
    op, arrays = ow.primitive(case.ours), [torch.tensor(x).double() for x in inputs_of(case)]
    batch = torch.stack([arrays[0], arrays[0] * 0.75], -1)
    leaves = [x.clone().requires_grad_() for x in arrays]
    with ow.portable():
        stacked = as_list(torch.vmap(lambda x: op(x, *arrays[1:]), -1, randomness="same")(batch))
        for n in range(2):
            for found, single in zip(stacked, as_list(op(batch[..., n], *arrays[1:])), strict=True):
                assert_close(found[n], single, 1e-12)
        tangents = [torch.tensor(direction(x.shape, 9)).double() for x in arrays]
        _, slopes = torch.func.jvp(
            lambda *x: [y for y in as_list(op(*x)) if y.is_floating_point()] or x[0] * 0,
            tuple(arrays),
            tuple(tangents),
        )
    gradients = derivatives(
        case.theirs, [x.detach().numpy() for x in leaves], torch.float64, order=1
    )[-len(arrays) :]
    forward = sum(
        (y * torch.tensor(direction(y.shape, n))).sum() for n, y in enumerate(as_list(slopes))
    )
    assert_close(
        forward, sum((g * t).sum() for g, t in zip(gradients, tangents, strict=True)), 1e-10
    )
