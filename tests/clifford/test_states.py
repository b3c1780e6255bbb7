"""States from flash-clifford's layer and from earlier ones of ours, in both stacks."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close, assert_equal, normal
from test_clifford import PATHS, reference

import opwright as ow
from opwright import nn, optim
from opwright.clifford import Algebra, Layer
from opwright.clifford.torch import Layer as TorchLayer

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "clifford-layer-format-1.safetensors"
NAMES = ("linear_weight", "linear_bias", "gp_weight")
FEATURES = 3
KINDS = {
    "ours": lambda *args: nn.Sequential(Layer(FEATURES, *args)),
    "torch": lambda *args: torch.nn.Sequential(TorchLayer(FEATURES, *args)),
    "to_torch": lambda *args: nn.Sequential(Layer(FEATURES, *args)).to_torch(),
}
each_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


class Foreign:
    """A layer with flash-clifford's state, whose bias is added to all the blades."""

    def __init__(self, dims, normalize=True, use_fc=False):
        paths = PATHS[dims]
        product = (paths, FEATURES, FEATURES) if use_fc else (FEATURES, paths)
        shapes = (dims + 1, FEATURES, FEATURES), (1, 1, FEATURES), product
        self.weights = [
            torch.tensor(normal(*shape, seed=n) / 2).double().requires_grad_()
            for n, shape in enumerate(shapes)
        ]
        self.grades = torch.tensor(sorted(n.bit_count() for n in range(2**dims)))
        self.product, self.x = reference(dims, normalize), normal(2**dims, 2, FEATURES, seed=9)

    def state(self, prefix="0."):
        state = {name: x.detach().float() for name, x in zip(NAMES, self.weights, strict=True)}
        return {prefix + k: x for k, x in (state | {"weight_expansion": self.grades}).items()}

    def __call__(self, x):
        x, (matrices, bias, weight) = x.double(), self.weights
        return self.product(
            x, torch.einsum("kbf,kfo->kbo", x, matrices[self.grades]) + bias, weight
        )

    def output(self):
        return self(torch.tensor(self.x))


def array_for(model, x, **options):
    return (ow if isinstance(model, nn.Module) else torch).tensor(x, **options)


def backward(model, x):
    x = array_for(model, x, requires_grad=True)
    y = model(x)
    (y * array_for(model, normal(*y.shape, seed=5))).sum().backward()
    return y, x.grad


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("use_fc", [False, True])
@pytest.mark.parametrize("dims", [2, 3])
def test_a_foreign_state_gives_its_outputs_and_gradients(dims, use_fc, normalize):
    foreign = Foreign(dims, normalize, use_fc)
    expected = [*backward(foreign, foreign.x), *(x.grad.squeeze() for x in foreign.weights)]
    for kind in (Layer, TorchLayer):
        layer = kind(FEATURES, dims, normalize, use_fc)
        layer.load_state_dict(state := foreign.state(""))
        assert list(state) == [*NAMES, "weight_expansion"]
        found = [*backward(layer, foreign.x), *(x.grad for x in layer.parameters())]
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs, 1e-5)


@each_kind
def test_a_nested_foreign_state_survives_saving(make, tmp_path):
    foreign, model, fresh = Foreign(2), make(2), make(2)
    model.load_state_dict(foreign.state())
    if isinstance(model, nn.Module):
        ow.save(model.state_dict(), tmp_path / "state")
        fresh.load_state_dict(ow.load(tmp_path / "state"))
    else:
        torch.save(model.state_dict(), file := io.BytesIO())
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    other_stack = KINDS["ours"](2)
    other_stack.load_state_dict(model.state_dict())
    for twin in (
        model,
        fresh,
        other_stack,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert_close(twin(array_for(twin, foreign.x)), foreign.output(), 1e-5)


@each_kind
@pytest.mark.parametrize("optimizer_first", [True, False])
def test_training_goes_on_as_it_would_have(make, optimizer_first):
    foreign, model = Foreign(2), make(2)
    rule = (optim if isinstance(model, nn.Module) else torch.optim).Adam
    early = rule(model.parameters(), 0.05)
    model.load_state_dict(foreign.state())
    optimizer = early if optimizer_first else rule(model.parameters(), 0.05)
    for learner, own in ((model, optimizer), (foreign, torch.optim.Adam(foreign.weights, 0.05))):
        for _ in range(3):
            own.zero_grad()
            backward(learner, foreign.x)
            own.step()
    assert_close(model(array_for(model, foreign.x)), foreign.output(), 1e-4)


def test_a_function_compiled_before_the_load_follows_it():
    foreign, layer = Foreign(2), Layer(FEATURES, 2)
    compiled = ow.jit(lambda x: layer(x))
    with ow.no_grad():
        compiled(foreign.x)
        layer.load_state_dict(foreign.state(""))
        assert_close(compiled(foreign.x), foreign.output(), 1e-5)


@each_kind
def test_our_first_format_loads_and_is_equivariant_again(make):
    stored, model = ow.load(FORMAT_1), make(2)
    model.load_state_dict(Foreign(2).state())
    state = {f"0.{name}": array_for(model, x.numpy()) for name, x in stored["state"].items()}
    model.load_state_dict(state)
    assert_close(model(array_for(model, stored["x"].numpy())), stored["y"])


def test_a_pickle_without_the_buffer_opens():
    stored, layer = ow.load(FORMAT_1), Layer(FEATURES, 2)
    layer.load_state_dict(stored["state"])
    del layer.bias_on_all_blades
    assert_close(pickle.loads(pickle.dumps(layer))(stored["x"]), stored["y"])


@each_kind
def test_renamed_and_partial_states_keep_the_foreign_bias(make):
    foreign, model = Foreign(2), make(2)
    state = foreign.state()
    state["0.product_weight"] = state.pop("0.gp_weight")
    del state["0.weight_expansion"]
    model.load_state_dict(state)
    model.load_state_dict({"0.linear_bias": state["0.linear_bias"][0, 0]}, strict=False)
    assert_close(model(array_for(model, foreign.x)), foreign.output(), 1e-5)


@each_kind
def test_a_state_for_another_algebra_is_refused(make):
    with pytest.raises(ow.Error, match=r"layer '0' is in Algebra\(p=1, q=1, r=0\).*Euclidean"):
        make(Algebra(1, 1)).load_state_dict(Foreign(2).state())
    with pytest.raises(ow.Error, match=r"dims=3.*weight_expansion is \[0, 1, 1, 2\]"):
        make(3).load_state_dict(Foreign(2).state())


def test_a_refused_state_changes_nothing():
    layer = Layer(FEATURES, 2, use_fc=True)
    before = {name: np.array(x) for name, x in layer.state_dict().items()}
    with pytest.raises(ow.ShapeError, match=r"'product_weight' needs shape \(10, 3, 3\)"):
        layer.load_state_dict(Foreign(2).state(""))
    for name, x in layer.state_dict().items():
        assert_equal(x, before[name])


class Residual(TorchLayer):
    def forward(self, x):
        return x + super().forward(x)


def test_the_pytorch_layer_is_an_ordinary_class():
    foreign = Foreign(2)
    with torch.device("meta"):
        layer = Residual(FEATURES, 2)
    layer.load_state_dict(foreign.state(""), assign=True)
    layer, x = pickle.loads(pickle.dumps(layer.to(torch.float64))), torch.tensor(foreign.x).double()
    assert type(layer) is Residual and isinstance(layer, TorchLayer)
    assert_close(layer(x), x + foreign(x), 1e-12)
