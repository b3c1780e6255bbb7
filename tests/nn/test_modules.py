"""`Module` and its containers, `summary`, and gradient clipping."""

import copy
import math
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal

import opwright as ow
from opwright import nn, optim

MODES = pytest.mark.parametrize("compiled", [lambda f: f, ow.jit], ids=["eager", "jit"])
ROWS = normal(3, 4)


def tree(xn, xp):
    """Members of every kind, added out of order, with a shared module and a tied weight."""
    model = xn.Module()
    model.body = xn.Sequential(OrderedDict(first=xn.Linear(4, 4), norm=xn.BatchNorm1d(4)))
    model.register_buffer("count", xp.zeros(()))
    model.register_buffer("scratch", xp.ones(4), persistent=False)
    model.register_buffer("unset", None)
    model.register_parameter("gain", xn.Parameter(xp.ones(4)))
    model.register_parameter("absent", None)
    model.add_module("heads", xn.ModuleDict({"b": xn.Linear(4, 4), "a": model.body.norm}))
    model.heads["b"].weight = model.body.first.weight
    model.again = model.body
    model.extras = xn.ParameterList([xp.ones(4), xn.Parameter(xp.zeros(4))])
    model.rest = xn.ModuleList([xn.ReLU()]).extend([xn.Tanh()])
    return model


def network(xn):
    return xn.Sequential(xn.Linear(4, 4), xn.BatchNorm1d(4))


class Counter(nn.Module):
    """Its output, and so its gradient, depends on the buffer that it updates."""

    def __init__(self):
        self.register_buffer("calls", ow.zeros(4)[:1])

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def values(module):
    return {name: x.tolist() for name, x in module.state_dict().items()}


@pytest.mark.parametrize(
    "walk",
    [
        lambda m: m.state_dict(),
        lambda m: m.named_parameters(),
        lambda m: m.named_parameters("top", recurse=False),
        lambda m: m.named_buffers(),
        lambda m: m.named_modules(),
        lambda m: m.named_children(),
    ],
)
def test_names_come_in_pytorchs_order(walk):
    assert list(dict(walk(tree(nn, ow)))) == list(dict(walk(tree(torch.nn, torch))))


def test_apply_visits_children_first_and_each_module_once():
    model, visited = nn.Sequential(network(nn), nn.ReLU()), []
    model[1].parent, model[1].shared = model, model[0][0]
    assert model.apply(visited.append) is model
    assert visited == [model[0][0], model[0][1], model[0], model[1], model]
    assert "(parent): Sequential(...)" in repr(model)


def test_a_buffer_stays_one_through_assignment():
    model = tree(nn, ow)
    model.count, model.unset, model.scratch = None, np.float32([2]), ow.zeros(4)
    assert [name for name, _ in model.named_buffers(recurse=False)] == ["scratch", "unset"]
    model.count = ow.ones(())
    del model.unset
    model.unset = ow.ones(())
    assert [name for name in model.state_dict() if "." not in name] == ["gain", "count"]


@MODES
def test_buffers_are_state_and_copies_have_their_own(compiled):
    counter = Counter()
    run = compiled(counter.forward)
    assert [run(ow.ones(1)).item() for _ in range(2)] == [1, 2]
    for twin in (copy.deepcopy(counter), pickle.loads(pickle.dumps(counter))):
        assert twin(ow.ones(1)).item() == 3 and values(twin) == {"calls": [3]}
    counter.load_state_dict({"calls": [7.0]})
    assert run(ow.ones(1)).item() == 8
    counter.calls = ow.zeros(1)
    assert run(ow.ones(1)).item() == 1


def test_a_partial_load_reports_names_and_is_still_all_or_nothing():
    ours, state = network(nn), {"extra": torch.ones(1), "0.bias": torch.ones(4)}
    before = values(ours)
    for bad, error in ((np.zeros(3), ow.ShapeError), (np.zeros(4, complex), TypeError)):
        with pytest.raises(error, match=r"'1\.running_var'"):
            ours.load_state_dict(state | {"1.running_var": bad}, strict=False)
    assert values(ours) == before
    their_state = network(torch.nn).state_dict()
    found = ours.load_state_dict(state, strict=False)
    assert found.missing_keys == [name for name in their_state if name != "0.bias"]
    assert found.unexpected_keys == ["extra"]
    assert values(ours) == before | {"0.bias": [1] * 4}
    assert ours.load_state_dict(their_state) == ([], [])


def test_to_converts_floats_and_keeps_identities():
    model = tree(nn, ow)
    model.gain.grad = ow.ones(4)
    tensors, before = [*model.parameters(), *model.buffers()], values(model)
    assert model.to("cpu").to(ow.float64) is model
    assert list(map(id, tensors)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert model.heads["b"].weight is model.body.first.weight and values(model) == before
    assert [x.dtype for x in tensors if x.dtype != ow.float64] == [ow.int64]
    assert model.gain.requires_grad and model.gain.grad.dtype == ow.float64


@pytest.mark.parametrize("dtypes", [[ow.float64], [ow.float64, ow.float32]])
@pytest.mark.parametrize("compiler", [ow.jit, ow.primitive])
def test_a_compiled_function_follows_a_conversion(dtypes, compiler):
    layer = nn.Linear(4, 4, bias=False).requires_grad_(False)
    run = compiler(layer.forward)
    assert not run(ow.tensor(ROWS)).requires_grad
    for dtype in dtypes:
        layer.to(dtype)
    layer.load_state_dict({"weight": np.eye(4, dtype=dtypes[-1])})
    result = run(ow.tensor(ROWS))
    assert result.dtype == dtypes[-1]
    assert_equal(result, ROWS)


def test_views_from_before_a_conversion_keep_their_values():
    layer = nn.Linear(4, 4)
    saved, before = layer.state_dict()["weight"], layer.weight.numpy().copy()
    read = ow.jit(lambda: saved * 1)
    read()
    layer.to(ow.float64)
    assert_equal(read(), before)


def test_to_torch_keeps_running_statistics_as_pytorch_does():
    # In float32, normalising three rows magnifies the rounding of both libraries.
    ours, theirs = network(nn).to(ow.float64), network(torch.nn).double()
    ours.load_state_dict(theirs.state_dict())
    bridged = ours.to_torch()
    for n, training in enumerate([True, True, False]):
        x, results = torch.tensor(normal(3, 4, seed=n)).double(), []
        for module in (bridged, theirs):
            y = module.train(training)(x)
            results.append([y, *torch.autograd.grad(y[0].sum(), list(module.parameters()))])
        for found, expected in zip(*results, strict=True):
            assert_close(found, expected, 1e-10)
    for name, expected in theirs.state_dict().items():
        assert_close(bridged.state_dict()[name], expected)
        assert_close(ours.state_dict()[name], expected)


def test_to_torch_keeps_names_ties_and_modes():
    ours = tree(nn, ow)
    ours.body.norm.eval()
    bridged = ours.to_torch()
    assert list(bridged.state_dict()) == list(ours.state_dict())
    assert list(dict(bridged.named_buffers())) == list(dict(ours.named_buffers()))
    assert not ours.body.norm.training


def test_to_torch_differentiates_through_a_buffer_that_changes():
    bridged, x = Counter().to_torch(), torch.ones(1, requires_grad=True)
    (bridged(x) + bridged(x)).backward()
    assert x.grad.item() == 3
    twin = copy.deepcopy(bridged).double()
    assert twin(x.double()).item() == 3 and bridged.calls.item() == 2


def test_containers_index_slice_and_replace():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.Identity()
    named = nn.Sequential(OrderedDict(a=a, b=b)).append(c)
    named.register_buffer("not_a_layer", ow.ones(1))
    assert list(named) == [a, b, c] and named.b is named[-2] is b
    assert list(dict(named[1:].named_children())) == ["b", "2"]
    named[0] = c
    assert_close(named(ROWS), np.tanh(ROWS))
    by_name = nn.ModuleDict([("a", a)])
    by_name.update(nn.ModuleDict({"b": b, "c": c}))
    del by_name["a"]
    assert list(by_name.items()) == [("b", b), ("c", c)] and "a" not in by_name
    parameters = nn.ParameterList([ROWS, nn.Parameter(ROWS[0])])
    assert list(map(id, parameters[1:])) == [id(parameters[1])] and parameters[0].requires_grad


def test_a_module_prints_its_settings_and_children():
    def make(xn):
        inner = xn.Sequential(xn.Linear(4, 2, bias=False), xn.Dropout(0.25), xn.Tanh())
        return xn.ModuleDict({"inner": inner, "flat": xn.Flatten(), "soft": xn.Softplus(2.0)})

    assert repr(make(nn)) == repr(make(torch.nn))
    assert repr(nn.ParameterList([ROWS])) == "ParameterList(float32 (3, 4))"


def test_a_summary_counts_tied_and_frozen_parameters():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LSTM(4, 16))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    assert str(nn.summary(model, ROWS)).splitlines() == [
        "Layer    Type         Output shape               Parameters",
        "-----------------------------------------------------------",
        "(model)  Sequential   (3, 16), (1, 16), (1, 16)           -",
        "0        Linear       (3, 4)                             20",
        "1        Linear       (3, 4)                              4",
        "2        BatchNorm1d  (3, 4)                              8",
        "3        LSTM         (3, 16), (1, 16), (1, 16)       1,408",
        "-----------------------------------------------------------",
        "1,440 parameters: 1,432 trainable, 8 frozen",
        "5,800 bytes of parameters and buffers",
    ]
    assert nn.summary(model).parameters == 1440


@pytest.mark.parametrize("reads_values", [False, True])
def test_a_summary_changes_nothing(reads_values):
    class Model(nn.Module):
        def __init__(self):
            self.body, self.seen = network(nn).append(nn.Dropout()), []

        def forward(self, x):
            x += 1
            self.seen.append(y := self.body(x))
            return y[: int(x[0, 0].item())] if reads_values else y[:2]

    model, x = Model(), ow.ones((3, 4))
    model.body[0].eval()
    before = values(model)
    ow.seed(0)
    report = nn.summary(model, x)
    draw = ow.rand(4)
    assert [row.output_shapes for row in report.layers] == [[(2, 4)], *[[(3, 4)]] * 4]
    assert values(model) == before and model.seen == [] and x.numpy().max() == 1
    assert [module.training for module in model.modules()] == [True, True, False, True, True]
    ow.seed(0)
    assert_equal(draw, ow.rand(4))


def with_gradients(xp, gradients):
    parameters = [xp.tensor(np.zeros_like(x), requires_grad=True) for x in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = xp.tensor(gradient)
    return [*parameters, xp.tensor([0.0], requires_grad=True)]


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("clip_grad_norm_", (0.5, 1)),
        ("clip_grad_norm_", (99.0, 3.0)),
        ("clip_grad_norm_", (0.5, math.inf)),
        ("clip_grad_value_", (0.5,)),
    ],
)
@MODES
def test_clipping_follows_pytorch(name, arguments, compiled):
    ours, theirs = (with_gradients(xp, [ROWS, 2 * ROWS]) for xp in (ow, torch))
    found = compiled(lambda: getattr(nn.utils, name)(ours, *arguments))()
    if (expected := getattr(torch.nn.utils, name)(theirs, *arguments)) is not None:
        assert_close(found, expected)
    for our, their in zip(ours[:-1], theirs, strict=False):
        assert_close(our.grad, their.grad)


@MODES
def test_a_norm_beyond_float16_is_clipped(compiled):
    parameters = with_gradients(ow, [np.full(4, 60000, np.float16)])
    assert compiled(lambda: nn.utils.clip_grad_norm_(parameters, 0.002))().item() == 120000
    assert_equal(parameters[0].grad, np.full(4, 0.001, np.float16))


def test_a_frozen_layer_is_not_trained():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    before = values(model)
    model(ow.tensor(ROWS)).sum().backward()
    optim.Adam(model.parameters()).step()
    assert [name for name, x in values(model).items() if x != before[name]] == [
        "1.weight",
        "1.bias",
    ]


@pytest.mark.parametrize(
    "message, mistake",
    [
        ("no dot", lambda m: m.register_buffer("a.b", ow.ones(1))),
        ("'gain' is taken", lambda m: m.register_buffer("gain", ow.ones(1))),
        ("'count' is taken", lambda m: m.add_module("count", nn.ReLU())),
        ("must be an array, not int", lambda m: setattr(m, "count", 3)),
        ("must be a Parameter, not Tensor", lambda m: m.register_parameter("p", ow.ones(1))),
        ("with .copy_", lambda m: ow.jit(lambda: setattr(m, "count", m.count + 1))()),
        ("only to a float dtype", lambda m: m.to(ow.int32)),
        ("no device 'tpu'", lambda m: m.to("tpu")),
        ("while it is being traced", lambda m: ow.jit(lambda: m.to(ow.float64))()),
        ("has 2 items, so no index 2", lambda m: m.rest[2]),
        ("holds modules, not function", lambda m: m.heads.update({"f": lambda x: x})),
        ("'keys' is taken", lambda m: m.heads.update({"keys": nn.ReLU()})),
        ("holds arrays, not ReLU", lambda m: m.extras.append(nn.ReLU())),
        ("needs an opwright.nn.Module", lambda m: nn.summary(ow.relu, ROWS)),
    ],
)
def test_a_mistake_names_its_cause(message, mistake):
    with pytest.raises(ow.Error, match=message):
        mistake(tree(nn, ow))


def test_a_child_that_overrides_train_is_asked():
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(nn.Sequential(Frozen(2)), nn.Dropout())
    model[1].owner = model
    assert [x.training for x in model.train().modules()] == [True, True, False, True]
    assert not any(x.training for x in model.eval().modules())
