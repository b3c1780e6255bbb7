"""PyTorch's recurrent layers as scans, against PyTorch's own."""

import copy

import pytest
import torch
from helpers import assert_close
from torch import nn
from torch.utils._pytree import tree_leaves

import opwright as ow

LAYERS = {
    "LSTM": lambda: nn.LSTM(5, 20),
    "deep LSTM": lambda: nn.LSTM(5, 17, 2, batch_first=True, bidirectional=True),
    "GRU": lambda: nn.GRU(5, 70, 2, bias=False, batch_first=True),
    "RNN": lambda: nn.RNN(5, 64, bidirectional=True),
    "ReLU RNN": lambda: nn.RNN(5, 7, 2, "relu", dropout=0.5).eval(),
}


def results(module, x, state):
    outputs = tree_leaves(module(x, state))
    wanted = [x, *(y for y in tree_leaves(state) if y is not None), *module.parameters()]
    return [*outputs, *torch.autograd.grad(sum(y.sin().sum() for y in outputs), wanted)]


@pytest.mark.parametrize("name", LAYERS)
def test_values_strides_and_gradients(name):
    torch.manual_seed(0)
    module = LAYERS[name]().double()
    fused = ow.from_torch(copy.deepcopy(module), fullgraph=True)
    for shape, has_state in (
        ((8, 12, 5), True),
        ((9, 12, 5), False),
        ((11, 12, 5), False),
        ((6, 5), True),
    ):
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        lasts = [torch.randn_like(y).requires_grad_() for y in tree_leaves(module(x)[1])]
        state = (tuple(lasts) if "LSTM" in name else lasts[0]) if has_state else None
        for ours, theirs in zip(results(fused, x, state), results(module, x, state), strict=True):
            assert_close(ours, theirs, 1e-11)
        assert fused(x)[0].stride() == module(x)[0].stride()


def test_the_kernels_do_not_grow_with_the_sequence():
    fused = ow.from_torch(nn.GRU(8, 32))
    short, long = (ow.explain(fused, torch.ones(n, 4, 8)) for n in (10, 1000))
    assert len(short.kernels) == len(long.kernels) > 2 and not long.left_to_pytorch


def test_dropout_acts_between_the_layers_in_training():
    fused, x = ow.from_torch(nn.GRU(8, 32, 2, dropout=0.5)), torch.ones(6, 4, 8)
    (a, first), (b, second) = fused(x), fused(x)
    assert torch.equal(first[0], second[0]) and not torch.equal(a, b)


def test_a_projection_is_left_to_pytorch():
    module, x = nn.LSTM(5, 8, proj_size=3).double(), torch.randn(6, 2, 5).double()
    fused = ow.from_torch(copy.deepcopy(module))
    assert_close(fused(x)[0], module(x)[0], 1e-12)
    assert [op.name for op in ow.explain(fused, x).left_to_pytorch] == ["aten.lstm"]


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: ow.from_torch(f, fullgraph=True)])
def test_an_inner_scan_reads_what_the_outer_step_has_computed(wrap):
    def python_scan(step, carry, xs):
        for x in xs:
            carry, _ = step(carry, x)
        return carry, None

    def formula(scan, x, h, w):
        def outer(h, row):
            u = row[0] @ w
            h, _ = scan(lambda g, v: ((g @ w + u + v).tanh(), None), h, w)
            return scan(lambda g, v: (torch.sin(g + v + h @ w[:, :]), None), h, row)

        return scan(outer, h, x)[0]

    torch.manual_seed(0)
    given = [torch.randn(n).double().requires_grad_() for n in [(3, 2, 2, 4), (2, 4), (4, 4)]]
    found, expected = wrap(lambda *x: formula(ow.scan, *x))(*given), formula(python_scan, *given)
    pair = ([y, *torch.autograd.grad(y.sum(), given)] for y in (found, expected))
    for ours, theirs in zip(*pair, strict=True):
        assert_close(ours, theirs, 1e-11)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_jvp_under_no_grad_records_nothing():
    module, x = nn.GRU(4, 8), torch.randn(5, 2, 4)
    fused = ow.from_torch(copy.deepcopy(module))
    with torch.no_grad():
        pair = [torch.func.jvp(lambda x, f=f: f(x)[0], (x,), (x.cos(),)) for f in (fused, module)]
    for ours, theirs in zip(*pair, strict=True):
        assert_close(ours, theirs, 1e-5)
        assert not ours.requires_grad
