"""Gradients through writes to fresh and detached tensors, against PyTorch."""

import pytest
import torch
from helpers import assert_close

import opwright as ow


def summed_into_zeros(xp, x):
    out = xp.zeros_like(x)
    out += x * x
    return out + x


def written_in_parts(xp, x):
    out = xp.ones((2, 3))
    out[0] = x * x
    row = out[1]
    row *= x
    out[:, 1] *= x[:2]
    return out.sum(0) * row


def added_to_a_detached_result(xp, x):
    y = (x * 2).detach()
    y += x
    return y + x


def base_keeps_its_own_gradient(xp, x):
    base = x * 3
    y = base.detach()
    y[1:] += x[:2] * 5
    base[0] = 7 * x[2]
    return y * 2 + base + y.detach()


def detached_twice(xp, x):
    y = xp.zeros(3).detach()
    y += x * x
    z = y[1:].detach()
    z -= x[1:]
    with xp.no_grad():
        y *= 2
    return y * z.sum()


WRITES = [
    summed_into_zeros,
    written_in_parts,
    added_to_a_detached_result,
    base_keeps_its_own_gradient,
    detached_twice,
]
WAYS = {
    "eager": (ow, lambda f: f),
    "jit": (ow, ow.jit),
    "primitive": (ow, ow.primitive),
    "checkpoint": (ow, ow.checkpoint),
    "from_torch": (torch, ow.from_torch),
}


@pytest.mark.parametrize(("xp", "compiled"), WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("function", WRITES)
def test_gradients_follow_writes(function, xp, compiled):
    found = []
    for library, f in ((xp, compiled(lambda x: function(xp, x))), (torch, None)):
        x = library.tensor([1.0, 2, 3], requires_grad=True)
        y = f(x) if f else function(torch, x)
        y.sum().backward()
        found.append((y.detach(), x.grad))
    for ours, theirs in zip(*found, strict=True):
        assert_close(ours, theirs)
