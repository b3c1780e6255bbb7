"""Mixed precision, against PyTorch's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from helpers import assert_close, assert_equal, both_modes, normal

import opwright as ow
from opwright import nn, optim

HALF_FLOATS = pytest.mark.parametrize("name", ["bfloat16", "float16"])
OPS = {
    "linear": (ow.linear, F.linear, [(9, 40), (17, 40), (17,)]),
    "matmul": (ow.matmul, torch.matmul, [(2, 9, 40), (2, 40, 17)]),
    "conv2d": (ow.conv2d, F.conv2d, [(2, 3, 6, 6), (4, 3, 2, 2), (4,)]),
    "attention": (ow.attention, F.scaled_dot_product_attention, [(1, 2, 9, 16)] * 3),
}


@HALF_FLOATS
@both_modes
@pytest.mark.parametrize(("op", "reference", "shapes"), OPS.values(), ids=OPS)
def test_products_round_their_operands_and_their_result(op, reference, shapes, name, compiled):
    arrays = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    half, op = getattr(torch, name), compiled(op)
    exact = reference(*(torch.tensor(x).to(half).double() for x in arrays))
    assert op(*arrays).dtype == np.float32
    with ow.autocast(dtype=getattr(ow, name)):
        found = op(*arrays)
        assert op(*(x.astype(np.float64) for x in arrays)).dtype == np.float64
        with ow.autocast(enabled=False):
            assert op(*arrays).dtype == np.float32
    assert found.dtype == getattr(ow, name)
    assert np.mean(found.astype(np.float32) == exact.to(half).float().numpy()) > 0.98
    assert_close(found.astype(np.float32), exact, torch.finfo(half).eps)


def networks():
    torch.manual_seed(0)
    theirs, ours = (
        xn.Sequential(xn.Linear(12, 20), xn.GELU(), xn.Linear(20, 5)) for xn in (torch.nn, nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def train(xp, model, name, compiled):
    xn, xo, xf = (torch.nn, torch.optim, F) if xp is torch else (nn, optim, ow)
    optimizer = xo.Adam(model.parameters(), 0.02)
    scaler = xp.GradScaler("cpu", 2.0**21, growth_interval=4, enabled=name == "float16")
    x, labels = xp.tensor(normal(16, 12)), xp.tensor(np.arange(16) % 5)

    @compiled
    def step():
        with xp.autocast("cpu", getattr(xp, name)):
            loss = xf.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        xn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss

    assert step().dtype == xp.float32
    return np.array([(step().item(), scaler.get_scale()) for _ in range(20)]).T


@HALF_FLOATS
@both_modes
def test_training_follows_pytorch_and_skips_the_same_steps(name, compiled):
    theirs, ours = networks()
    expected, scales = train(torch, theirs, name, lambda f: f)
    losses, found_scales = train(ow, ours, name, compiled)
    assert_equal(found_scales, scales)
    assert_close(losses, expected, torch.finfo(getattr(torch, name)).eps)
    assert all(x.dtype == ow.float32 for x in ours.parameters())
    if name == "float16":
        assert min(np.diff(scales)) < 0 < max(np.diff(scales)) and losses[0] == losses[1]


@both_modes
def test_scaling_saves_gradients_that_float16_would_lose(compiled):
    def gradient(scaler):
        weight = ow.ones((1, 12), requires_grad=True)
        optimizer = optim.SGD([weight])

        @compiled
        def backward():
            with ow.autocast(dtype=ow.float16):
                y = ow.linear(ow.ones((1, 12)), weight)
            scaler.scale(y.astype(ow.float32).sum() * 2.0**-30).backward()
            scaler.unscale_(optimizer)

        backward()
        scaler.step(optimizer)
        return weight.grad.numpy()[0, 0]

    assert gradient(ow.GradScaler(enabled=False)) == 0
    assert gradient(ow.GradScaler()) == 2.0**-30


def test_a_scalers_state_is_pytorchs():
    theirs, ours = torch.GradScaler("cpu", 8.0, 3.0, 0.25, 7), ow.GradScaler()
    ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict() == theirs.state_dict()


def test_a_graph_of_torch_compile_follows_the_setting():
    x = torch.randn(9, 40)
    compiled = torch.compile(lambda x: ow.matmul(x, x.T), backend="aot_eager")
    assert compiled(x).dtype == torch.float32
    with ow.autocast():
        assert compiled(x).dtype == torch.bfloat16
    assert compiled(x).dtype == torch.float32
