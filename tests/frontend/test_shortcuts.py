"""The generated function for a repeated call must notice whatever the long way would."""

import numpy as np
import pytest
import torch
from helpers import assert_close, normal

import opwright as ow


@pytest.mark.parametrize("make", [np.array, torch.tensor, ow.tensor])
def test_a_repeated_call_notices_every_change(make, monkeypatch):
    settings = {"sign": 1}

    def function(x, y, scale, power=1):
        return (x - y * scale) ** power * settings["sign"] + (x is y)

    op, a, b = ow.primitive(function), normal(4, 4), normal(4, 4, seed=1)
    x, y = make(a), make(b)
    for _ in range(3):
        op(x, y, 2.0)
    with monkeypatch.context() as patch:
        patch.setattr(op, "run", None)
        assert_close(op(y, x, 3.0), function(b, a, 3.0))
    assert_close(op(x, x, 2.0), function(a, a, 2.0))
    assert_close(op(x.T, y, 2.0), function(a.T, b, 2.0))
    assert_close(op(x, y[0], 2.0), function(a, b[0], 2.0))
    assert_close(op(x, y, 2.0, 2), function(a, b, 2.0, 2))
    assert_close(op(x, make(b.astype(float)), 2.0), function(a, b.astype(float), 2.0), 1e-12)
    settings["sign"] = -1
    assert_close(op(x, y, 2.0), function(a, b, 2.0))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_repeated_call_notices_pytorchs_modes():
    op, x = ow.primitive(lambda x: x * x), torch.randn(3)
    for _ in range(3):
        op(x)
    for _ in range(4):
        assert_close(torch.autograd.grad(op(x.requires_grad_()).sum(), x)[0], 2 * x)
    with torch.no_grad():
        assert not op(x).requires_grad
    assert_close(torch.vmap(op)(torch.stack([x, -x])), torch.stack([x * x] * 2))
    assert_close(torch.func.jvp(op, (x,), (x,))[1], 2 * x * x)
