"""PyTorch modules and functions with state, modes and gradients of their own, against eager."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from helpers import assert_close, assert_equal, counted, normal
from torch import nn
from torch.nn import functional

import opwright as ow
import opwright.nn
from opwright.errors import TraceError


def gradients(function, *values):
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in values]
    loss = function(*leaves)
    return [loss, *torch.autograd.grad(loss.sum(), leaves, materialize_grads=True)]


def slope_squared(x, w):
    (slope,) = torch.autograd.grad(torch.tanh(w * x).sum(), x, create_graph=True)
    return slope**2


def curvature(x, w):
    u = torch.sigmoid(w * x).exp() * x.detach()
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x, create_graph=True)[0] * w


def constant_slope(x, w):
    return torch.autograd.grad((w * x).exp().sum(), x)[0] * w


def by_a_local(x, w):
    z = x.detach().requires_grad_()
    (z * w).tanh().sum().backward()
    return z.grad * x


def by_a_transform(x, w):
    return torch.func.grad(lambda x: torch.tanh(w * x).sum())(x) ** 2


@pytest.mark.parametrize("function", [slope_squared, curvature, constant_slope, by_a_transform])
def test_a_gradient_inside_the_code(function):
    found, expected = (
        gradients(f, [1.0, 0.3], [1.0, -2]) for f in (ow.from_torch(function), function)
    )
    torch.testing.assert_close(found, expected)


def test_a_gradient_that_reaches_outside_the_code():
    def through_the_caller(f):
        return gradients(lambda x: f(x, x.sin()), [1.0])

    op = ow.from_torch(slope_squared)
    gradients(op, [1.0], [1.0])
    with pytest.warns(RuntimeWarning, match="computed outside"):
        torch.testing.assert_close(through_the_caller(op), through_the_caller(slope_squared))
    with pytest.warns(RuntimeWarning, match="calls backward"):
        found = gradients(ow.from_torch(by_a_local), [1.0], [2.0])
    torch.testing.assert_close(found, gradients(by_a_local, [1.0], [2.0]))


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.beta = nn.BatchNorm1d(4), 1.0

    def forward(self, x):
        return functional.dropout(self.norm(x), 0.5, self.training) * self.beta


@pytest.mark.parametrize("door", [ow.from_torch, lambda model: ow.from_torch(model.forward)])
def test_the_original_module_is_followed(door):
    model, x = Noisy(), torch.tensor(normal(64, 4))
    fused, twin = door(model), copy.deepcopy(model)
    assert (fused(x) == 0).any() and (twin(x) == 0).any()
    for change in (
        lambda m: m.eval(),
        lambda m: setattr(m, "beta", 3),
        lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
        lambda m: setattr(m.norm, "forward", torch.sin),
    ):
        change(model), change(twin)
        assert_close(fused(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_module_and_its_twin_agree_on_the_last_word():
    model = Noisy()
    fused, x = ow.from_torch(model), torch.tensor(normal(64, 4))
    model.eval()
    assert (fused.train()(x) == 0).any() and model.training
    fused.beta = 0.0
    assert not fused(x).any() and model.beta == 0 and type(fused) is Noisy
    model.forward = torch.cos
    assert_close(fused(x), x.cos())
    assert_close(pickle.loads(pickle.dumps(fused))(x), x.cos())


def test_scheduled_floats_are_traced_twice():
    model, x = Noisy().eval(), torch.tensor(normal(5, 4))
    fused, traces = counted(ow.from_torch, model)
    op, op_traces = counted(ow.from_torch, lambda x, rate: x / (1 + rate))
    for n in range(20):
        model.beta = n / 3
        assert_close(op(fused(x), n / 7), model(x) / (1 + n / 7))
    assert len(traces) == len(op_traces) == 2


def test_a_hook_records_real_tensors_that_have_gradients():
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    fused, traces = counted(ow.from_torch, model)
    for n in range(3):
        found = []
        for f in (fused, model):
            loss = f(torch.full((3,), n / 3)).sum() + seen[-1].square().sum()
            found.append([seen[-1], *torch.autograd.grad(loss, list(model.parameters()))])
        torch.testing.assert_close(*found)
    assert len(seen) == 6 and len(traces) == 1


def test_a_transformers_cache_grows():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=20,
        hidden_size=20,
        intermediate_size=20,
        num_hidden_layers=1,
        num_attention_heads=1,
    )
    model, ids, found = transformers.LlamaForCausalLM(config).eval(), torch.randint(20, (1, 3)), []
    for f in (ow.from_torch(model), model):
        cache = transformers.DynamicCache(config=config)
        with torch.no_grad():
            logits = [f(x[None], cache=cache).logits for x in ids.T]
        assert type(cache.layers[0].keys) is torch.Tensor
        found.append([logits, cache.layers[0].keys, cache.get_seq_length()])
    torch.testing.assert_close(*found)


def test_a_branch_on_the_grad_mode():
    op = ow.from_torch(lambda x: x + torch.is_grad_enabled())
    for mode, expected in [
        (torch.enable_grad, 1),
        (torch.no_grad, 0),
        (torch.inference_mode, 0),
    ] * 2:
        with mode():
            assert op(torch.zeros(1)).item() == expected


def test_a_compiled_graph_follows_autocast_and_outside_values():
    scale = [1.0]
    op = ow.from_torch(lambda x: x @ x * scale[0])
    compiled, x = torch.compile(lambda x: op(x), fullgraph=True, backend="aot_eager"), torch.eye(2)
    for scale[0] in (1.0, 2.0):
        with torch.autocast("cpu"):
            torch.testing.assert_close(compiled(x), x.bfloat16() * scale[0])
        torch.testing.assert_close(compiled(x), x * scale[0])


def test_an_export_keeps_the_mode_that_it_was_made_in():
    model, x = Noisy().eval(), torch.tensor(normal(8, 4))
    exported, expected = torch.export.export(ow.from_torch(model), (x,)).module(), model(x)
    model.train()
    assert_close(exported(x), expected)


def test_a_portable_export_cannot_lose_a_custom_gradient():
    op = ow.primitive(lambda x: ow.round(x))
    op.defvjp(lambda grad, output, x: grad)
    module = type("Rounds", (nn.Module,), {"forward": lambda self, x: op(x)})()
    with ow.portable():
        with pytest.raises(TraceError, match="custom gradient"):
            torch.export.export(module, (torch.ones(2),))
        with torch.no_grad():
            assert_equal(
                torch.export.export(module, (torch.ones(2),)).module()(torch.ones(2) / 3), [0, 0]
            )


def test_our_own_op_inside_pytorch_code_is_followed():
    scale = [1.0]
    inner = ow.primitive(lambda x: x * scale[0])
    outer = ow.from_torch(lambda x: inner(x.sin()).cos())
    for scale[0] in (1.0, 2.0, 3.0):
        expected = gradients(lambda x: (x.sin() * scale[0]).cos(), [1.0])
        torch.testing.assert_close(gradients(outer, [1.0]), expected)


def test_a_child_of_to_torch_has_its_own_mode():
    bridged = ow.nn.Sequential(ow.nn.Linear(50, 50), ow.nn.Dropout(0.5)).to_torch()
    for training in (True, False, True):
        bridged.get_submodule("1").train(training)
        assert bool((bridged(torch.ones(50)) == 0).any()) is training


def test_threads_share_a_module():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    fused, parameters = ow.from_torch(model), list(model.parameters())

    def work(thread):
        for rows in range(20 + thread, 32, 4):
            x = torch.randn(rows, 4)
            assert_close(fused(x), model(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert list(map(id, model.parameters())) == list(map(id, parameters))


def test_a_tensor_in_a_numpy_arrays_memory_stays_there():
    counts, kept = np.zeros(2, np.float32), []
    writes = ow.from_torch(lambda x: torch.from_numpy(counts).add_(x) * 2)
    keeps = ow.from_torch(lambda x: (kept.append(torch.as_tensor(counts)[1:]), x * 2)[1])
    for op in (keeps, writes):
        with pytest.warns(RuntimeWarning, match="NumPy array"):
            op(torch.ones(2))
    assert (counts.tolist(), kept[0].tolist()) == ([1, 1], [1])


STATE = torch.Generator().manual_seed(5).get_state()
SEEDINGS = {
    "manual_seed": lambda: torch.manual_seed(0),
    "set_rng_state": lambda: torch.set_rng_state(STATE),
    "the generator's manual_seed": lambda: torch.default_generator.manual_seed(0),
    "the generator's set_state": lambda: torch.default_generator.set_state(STATE),
}


@pytest.mark.parametrize("name", SEEDINGS)
def test_code_that_seeds_does_so_in_every_call(name):
    def noisy(x):
        SEEDINGS[name]()
        return x + torch.rand(2)

    compiled, x = ow.from_torch(noisy), torch.zeros(2)
    with pytest.warns(RuntimeWarning, match="seeds a random generator"):
        found = [compiled(x).tolist() for _ in range(4)]
    assert found == [noisy(x).tolist()] * 4


def test_a_generator_that_the_code_makes_starts_afresh_in_every_call():
    def noisy(x):
        return x + torch.rand(2, generator=torch.Generator().manual_seed(1))

    compiled, x = ow.from_torch(noisy), torch.zeros(2)
    with pytest.warns(RuntimeWarning, match="seeds a random generator"):
        assert [compiled(x).tolist() for _ in range(4)] == [noisy(x).tolist()] * 4
