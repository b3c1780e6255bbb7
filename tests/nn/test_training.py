"""Layers, optimizers and the GPT, against PyTorch from the same weights."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal

import opwright as ow
from bench import torch_models
from bench.steps import make_step
from opwright import nn, optim
from opwright.cli.language import make_optimizer
from opwright.gpt import GPT, GPTConfig


def test_a_gpts_compiled_steps_follow_pytorch():
    ow.seed(0)
    config = GPTConfig(vocab_size=23, context=20, layers=2, heads=2, width=36, bias=True)
    model = GPT(config)
    weights = {name: x.numpy() for name, x in model.state_dict().items()}
    inputs, targets = np.random.default_rng(0).integers(23, size=(2, 5, 20))
    theirs = torch_models.make_run("reference", config, weights, inputs, targets, 1e-3)
    ours = make_step(model, make_optimizer(model, 1e-3))
    losses = np.array([(ours(inputs, targets), theirs()[0]) for _ in range(20)])
    assert_close(losses[:, 0], losses[:, 1], 1e-5)
    assert losses[-1, 0] < 0.9 * losses[0, 0]


def test_a_gpts_step_is_one_program_and_its_blocks_share_kernels(monkeypatch):
    from opwright.targets.llvm import team

    batch, native_calls = np.zeros((12, 32), np.int64), []

    def step_of(layers):
        model = GPT(GPTConfig(vocab_size=23, context=32, layers=layers, width=64))
        return make_step(model, make_optimizer(model, 1e-3))

    shallow, deep = (ow.explain(step_of(n), batch, batch).kernels for n in (3, 6))
    known = {kernel.source for kernel in shallow}
    new = [kernel.kind for kernel in deep if kernel.source not in known]
    assert all(kind.startswith("rows 1x") and "row reductions" in kind for kind in new), (
        "the total norm"
    )
    step, run = step_of(3), team.run
    step(batch, batch)
    monkeypatch.setattr(team, "run", lambda *args: native_calls.append(args) or run(*args))
    step(batch, batch)
    assert len(native_calls) == 1


def test_tied_weights_are_one_parameter():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    for each in (model, copy.deepcopy(model)):
        assert list(each.state_dict()) == ["0.weight", "1.weight"]
        (weight,) = each.parameters()
        before = weight.numpy().copy()
        each(ow.tensor(normal(4, 3))).sum().backward()
        optim.Adam(each.parameters(), lr=0.5).step()
        assert_close(np.abs(weight.numpy() - before), np.full((3, 3), 0.5), 1e-5)


def test_a_state_that_does_not_fit_changes_nothing():
    layer = nn.Linear(2, 2)
    before = layer.weight.numpy().copy()
    with pytest.raises(ow.ShapeError, match=r"'bias' needs shape \(2,\)"):
        layer.load_state_dict({"weight": np.zeros((2, 2)), "bias": np.zeros(3)})
    assert_equal(layer.weight, before)


def test_first_values_have_pytorchs_scales():
    ow.seed(0)
    for make in (lambda xn: xn.Linear(400, 300), lambda xn: xn.Embedding(400, 300)):
        ours, theirs = make(nn).weight.numpy(), make(torch.nn).weight.detach().numpy()
        assert ours.shape == theirs.shape
        assert ours.std() == pytest.approx(theirs.std(), rel=0.02)
