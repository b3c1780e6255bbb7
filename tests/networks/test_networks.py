import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_close, normal

import opwright as ow
from opwright import blueprint, data, networks, nn, optim
from opwright.frontend.tracing.jit import Jitted
from opwright.networks import Layer, LearningAlgorithm, MetaLearning, NeuralNetwork, Neuron

FIXTURE = Path(__file__).parents[1] / "fixtures" / "network-format-1.safetensors"
X, Y = normal(6, 4, dtype=np.float64), normal(6, 4, dtype=np.float64, seed=1)
SEQUENCES, LABELS = normal(6, 3, 4, dtype=np.float64), np.array([0, 1, 2, 3, 0, 1])
EDGES = np.array([[0, 1, 2, 2, 5, 5], [1, 2, 0, 3, 3, 3]])
ADJACENCY = ow.sparse(EDGES[::-1], np.ones(6), (6, 6))


@networks.register_activation("test_snake")
def snake(x, alpha=1.0):
    return x + ow.sin(alpha * x) ** 2 / alpha


@networks.register_architecture("test_gated")
def gated(layers, x, gate, *, scale=1.0):
    return scale * layers[0](x) * layers[1](gate)


@networks.register_architecture("test_mixture")
class Mixture(nn.Module):
    def __init__(self, layers):
        self.shares = nn.Parameter(ow.ones(4))

    def forward(self, layers, x):
        return self.shares * layers[0](x) + layers[1](x)


@networks.register_optimizer("test_sign")
class SignDescent(optim.Optimizer):
    def __init__(self, params, lr=0.5):
        super().__init__(params, {"lr": lr})

    def update(self, weight, grad, state, group):
        return weight - group["lr"] * ow.sign(grad), {}


@pytest.fixture(autouse=True)
def seeded():
    ow.seed(0)


def two_layers(first=None, second=None, *arguments, last="linear", **settings):
    layers = [Layer.dense(4, 4, "tanh", first), Layer.dense(4, 4, last, second)]
    return NeuralNetwork(layers, *arguments, dtype=ow.float64, **settings)


def values(module):
    return [x.numpy().copy() for x in module.parameters()]


def in_torch(module):
    return [torch.tensor(x, requires_grad=True) for x in values(module)]


def torch_forward(weights, x=X):
    return torch.tanh(torch.tensor(x) @ weights[0] + weights[1]) @ weights[2] + weights[3]


def assert_weights(module, expected, tolerance=1e-10):
    for found, wanted in zip(values(module), expected, strict=True):
        assert_close(found, wanted, tolerance)


def ones(network):
    return [np.ones(x.shape) for x in network.parameters()]


def step_by_hand(network, rate):
    ow.mse_loss(network(ow.tensor(X)), ow.tensor(Y)).backward()
    assert network.update_parameters([x.grad for x in network.parameters()], rate) is network


# Neurons and layers


def test_unlike_neurons_run_as_one_matmul_and_keep_their_own_weights():
    functional = torch.nn.functional
    kinds = [
        (1, "relu", {}, torch.relu),
        (2, "relu", {}, torch.relu),
        (1, "leaky_relu", {"negative_slope": 0.3}, lambda x: functional.leaky_relu(x, 0.3)),
        (1, "leaky_relu", {}, functional.leaky_relu),
        (2, "softmax", {"temperature": 2}, lambda x: torch.softmax(x / 2, -1)),
        (2, "softmax", {"temperature": 2}, lambda x: torch.softmax(x / 2, -1)),
        (1, "sigmoid", {}, torch.sigmoid),
        (1, "gelu", {}, functional.gelu),
        (1, "softplus", {}, functional.softplus),
        (1, "swish", {"beta": 1.5}, lambda x: x * torch.sigmoid(1.5 * x)),
        (1, "test_snake", {"alpha": 2.0}, lambda x: x + torch.sin(2 * x) ** 2 / 2),
    ]
    neurons = [Neuron(4, n, name, custom_params=params) for n, name, params, _ in kinds]
    layer, x, pull = Layer(neurons, dtype="float64"), ow.tensor(X), normal(6, 14, dtype=np.float64)
    with ow.no_grad():
        neurons[1].bias += 0.5
    weights = in_torch(layer)
    pairs = zip(kinds, weights[::2], weights[1::2], strict=True)
    expected = torch.cat([kind[3](torch.tensor(X) @ w + b) for kind, w, b in pairs], -1)
    expected.backward(torch.tensor(pull))
    found = ow.jit(layer)(x)
    (found * pull).sum().backward()
    assert_close(found, expected, 1e-12)
    assert_close(neurons[1](x), expected[:, 1:3], 1e-12)
    for neuron, weight in zip(neurons, weights[::2], strict=True):
        assert_close(neuron.weights.grad, weight.grad, 1e-12)
    model, _ = blueprint.from_module(
        Layer(neurons[:5]), {"x": {"shape": [6, 4], "dtype": "float64"}}
    )
    assert [node["op"] for node in model.to_dict()["nodes"]].count("matmul") == 1


def test_dropout_acts_on_the_input_and_only_in_training():
    layer = Layer.dense(4, 4, "linear", {"dropout": 0.5}, dtype=ow.float64)
    layer.load_state_dict({"neurons.0.weights": np.eye(4), "neurons.0.bias": np.ones(4)})
    assert set(layer(ow.ones((6, 4), ow.float64)).numpy().flat) == {1, 3}
    assert set(layer.eval()(ow.ones((6, 4), ow.float64)).numpy().flat) == {2}
    network = NeuralNetwork([layer]).eval()
    losses = [x["loss"] for x in network.fit(X, Y, epochs=4, learning_rate=0, shuffle=False)]
    assert len(set(losses)) == 4
    assert not network.training
    compiled, x = ow.jit(layer.train()), ow.ones((6, 4), ow.float64)
    assert set(compiled(x).numpy().flat) == {1, 3}
    layer.learning_algorithm = None
    assert set(compiled(x).numpy().flat) == {2}


# Learning algorithms


@pytest.mark.parametrize("by_hand", [False, True], ids=["fit", "update_parameters"])
def test_each_layer_learns_its_own_way_as_in_pytorch(by_hand):
    own = LearningAlgorithm(
        "sgd", 0.1, {"momentum": 0.9}, "cosine", {"T_max": 5, "eta_min": 0.01}, l1=0.02, l2=0.03
    )
    inherited = LearningAlgorithm(
        scheduler="step", scheduler_options={"step_size": 2, "gamma": 0.5}
    )
    network = two_layers(own, inherited, "adam", optimizer_options={"betas": (0.8, 0.9)})
    weights, schedules = in_torch(network), torch.optim.lr_scheduler
    sgd = torch.optim.SGD(weights[:2], 0.1, momentum=0.9)
    adam = torch.optim.Adam(weights[2:], 0.05, betas=(0.8, 0.9))
    parts = [sgd, adam, schedules.CosineAnnealingLR(sgd, 5, 0.01), schedules.StepLR(adam, 2, 0.5)]
    losses, rates = [], []
    for _ in range(5):
        loss = torch.nn.functional.mse_loss(torch_forward(weights), torch.tensor(Y))
        (loss + 0.02 * weights[0].abs().sum() + 0.03 * weights[0].square().sum()).backward()
        losses.append(loss.item())
        rates.append([x.param_groups[0]["lr"] for x in (sgd, adam)])
        for part in parts:
            part.step()
        for weight in weights:
            weight.grad = None
    if by_hand:
        for _ in range(5):
            step_by_hand(network, 0.05)
    else:
        history = [x for n in (3, 2) for x in network.fit(X, Y, epochs=n, learning_rate=0.05)]
        assert_close([x["loss"] for x in history], losses, 1e-10)
        assert_close([x["learning_rates"] for x in history], rates, 1e-12)
    assert_weights(network, weights)


def test_a_domain_has_its_own_rate_and_penalty():
    overrides = {"medical": {"learning_rate": 0.5, "l2": 0.25}, "absent": {"l1": 9}}
    neurons = [Neuron(4, 4, domain="medical"), Neuron(4, 4)]
    layer = Layer(neurons, {"domain_config": overrides})
    network = NeuralNetwork([layer], "sgd", dtype=ow.float64)
    w, b, other_w, other_b = values(network)
    network.update_parameters(ones(network), 0.1)
    assert_weights(network, [w - 0.5 * (1 + 0.5 * w), b - 0.5, other_w - 0.1, other_b - 0.1])


def test_a_registered_optimizer_and_a_replaced_algorithm_take_effect():
    network = two_layers({"optimizer": "test_sign"}, None, "sgd")
    before = values(network)
    gradients = {name: np.full(x.shape, 3.0) for name, x in reversed([*network.named_parameters()])}
    network.update_parameters(gradients)
    network.layers[1].learning_algorithm = {"learning_rate": 1.0}
    network.update_parameters(gradients | {"layers.0.neurons.0.bias": None})
    assert_weights(network, [x - d for x, d in zip(before, (1, 0.5, 3.003, 3.003), strict=True)])


def test_a_stopped_layer_stays_while_the_others_go_on():
    network = two_layers({"patience": 2, "min_delta": 100}, None, "sgd")
    twin = copy.deepcopy(network)
    history = network.fit(X, Y, epochs=6, learning_rate=0.1, shuffle=False)
    twin.fit(X, Y, epochs=3, learning_rate=0.1, shuffle=False)
    assert [x["stopped"] for x in history] == [[], [], [0], [0], [0], [0]]
    assert_weights(network.layers[0], values(twin.layers[0]))
    assert not np.allclose(values(network)[2], values(twin)[2])


def test_when_all_layers_stop_the_best_weights_come_back():
    network = two_layers({"patience": 2}, {"patience": 3}, "sgd")
    history = network.fit(X, Y, epochs=200, learning_rate=0.1, validation=(X, Y * 0.2))
    losses = [x["validation_loss"] for x in history]
    assert len(losses) == np.argmin(losses) + 4 < 200
    assert_close(
        np.mean((torch_forward(in_torch(network)).numpy(force=True) - Y * 0.2) ** 2), min(losses)
    )


def test_the_lowest_training_loss_is_that_of_the_weights_that_come_back():
    network = two_layers({"patience": 2}, {"patience": 2}, "sgd")
    losses = [x["loss"] for x in network.fit(X, Y, epochs=50, learning_rate=3.5)]
    assert 2 < len(losses) < 50
    outputs = torch_forward(in_torch(network)).numpy(force=True)
    assert_close(np.mean((outputs - Y) ** 2), min(losses), 1e-12)


def test_an_update_after_all_layers_have_stopped_warns():
    network = two_layers({"patience": 1}, {"patience": 1}, "sgd")
    before = values(network)
    for loss in (1.0, 2.0):
        network.update_parameters(ones(network), 1.0, loss=loss)
    with pytest.warns(UserWarning, match="reset_training"):
        network.update_parameters(ones(network), 1.0, loss=0.0)
    assert_weights(network, before, 0)


def test_update_parameters_watches_the_loss_that_it_is_given():
    plateau = {"scheduler": "plateau", "scheduler_options": {"patience": 0, "factor": 0.5}}
    network = two_layers({"patience": 2}, plateau, "sgd")
    before = values(network)
    for loss in (2.0, 3.0, 3.0, 1.0):
        network.update_parameters(ones(network), 1.0, loss=loss)
    assert_weights(network, [x - d for x, d in zip(before, (2, 2, 2, 2), strict=True)])
    with pytest.warns(UserWarning, match="loss="):
        network.update_parameters(ones(network), 1.0)
    network.reset_training()
    network.update_parameters(ones(network), 1.0, loss=9.0)
    assert_weights(network, [x - d for x, d in zip(before, (3, 3, 3.25, 3.25), strict=True)])


@pytest.mark.parametrize("last", ["linear", "softmax"])
def test_labels_get_cross_entropy_with_one_softmax(last):
    network = two_layers(last=last)
    loss = torch.nn.functional.cross_entropy(torch_forward(in_torch(network)), torch.tensor(LABELS))
    (record,) = network.fit(X, LABELS, epochs=1, learning_rate=0, batch_size=4)
    assert_close(record["loss"], loss, 1e-12)


def test_a_probability_that_underflows_still_has_a_gradient():
    last = Layer.dense(4, 4, "softmax", custom_params={"temperature": 1e-4})
    network = NeuralNetwork([Layer.dense(4, 4, "tanh"), last], "sgd", dtype=ow.float64)
    weights = in_torch(network)
    loss = torch.nn.functional.cross_entropy(torch_forward(weights) / 1e-4, torch.tensor(LABELS))
    loss.backward()
    (record,) = network.fit(X, LABELS, epochs=1, learning_rate=1e-4)
    assert record["loss"] == pytest.approx(loss.item()) and loss > 1000
    assert_weights(network, [x - 1e-4 * x.grad for x in weights])


def test_the_step_is_traced_once_for_all_fits(monkeypatch):
    network, traced, trace = two_layers(), [], Jitted._trace
    monkeypatch.setattr(Jitted, "_trace", lambda *args: traced.append(args[0]) or trace(*args))
    loader = data.DataLoader(data.TensorDataset(X, Y), 6)
    for rate in (0.01, 0.02):
        network.fit(loader, epochs=3, learning_rate=rate, loss=ow.mse_loss)
    assert len(traced) == 1


def test_bad_gradients_and_bad_data_change_nothing():
    network = two_layers()
    before, good = values(network), ones(network)
    for gradients, message in [
        (good[:3], "4 parameters"),
        ([*good[:3], np.ones(1)], "needs shape"),
        ([*good[:3], np.full(4, np.nan)], "not finite"),
        ({"weights": good[0]}, "Missing"),
        (good[0], "list or a dictionary"),
    ]:
        with pytest.raises(ow.Error, match=message):
            network.update_parameters(gradients, 0.1)
    with pytest.raises(ow.Error, match="learning_rate"):
        network.update_parameters(good, -1)
    with pytest.raises(FloatingPointError, match="undone"):
        network.fit(X, Y * np.nan)
    assert_weights(network, before, 0)
    assert np.isfinite(network.fit(X, Y, epochs=2)[-1]["loss"])


# Architectures


def test_residual_layers_add_their_input_but_a_head_does_not():
    layers = [Layer.dense(4, 4, "tanh"), Layer.dense(4, 3, "tanh"), Layer.dense(3, 3, "softmax")]
    network = NeuralNetwork(layers, architecture_type="residual", dtype=ow.float64)
    w0, _, w1, _, w2, _, shortcut = in_torch(network)
    x = torch.tensor(X) + torch.tanh(torch.tensor(X) @ w0)
    x = x @ shortcut.T + torch.tanh(x @ w1)
    assert_close(ow.jit(network)(ow.tensor(X)), torch.softmax(x @ w2, -1), 1e-12)


def test_an_architecture_cannot_come_apart_from_its_config():
    network = NeuralNetwork([Layer.dense(4, 4), Layer.dense(4, 2)], architecture_type="residual")
    with pytest.raises(AttributeError):
        network.architecture_type = "sequential"
    with pytest.raises(TypeError):
        network.architecture_options["heads"] = 2
    network.layers[1] = Layer.dense(4, 3)
    assert network.to_config()
    network.layers[1] = Layer.dense(4, 4)  # Loading would give this one a shortcut.
    for use in network.to_config, lambda: network(X):
        with pytest.raises(ow.Error, match="new NeuralNetwork"):
            use()


@pytest.mark.parametrize("kind", ["attention", "transformer"])
def test_attention_blocks_match_pytorch(kind):
    options = {"heads": 2, "causal": True, "positions": True, "pool": True}
    network = two_layers(None, None, "adam", kind, architecture_options=options)
    weights, is_transformer = in_torch(network), kind == "transformer"
    norm = torch.nn.LayerNorm(4).double() if is_transformer else torch.nn.Identity()
    angles = torch.arange(3).double()[:, None] * torch.tensor([1, 0.01], dtype=torch.float64)
    x = torch.tensor(SEQUENCES) + torch.stack([angles.sin(), angles.cos()], -1).reshape(3, 4)
    for n, activate in enumerate([torch.tanh, lambda x: x]):
        attend = torch.nn.MultiheadAttention(4, 2, batch_first=True).double()
        state = network.architecture.attention[n].state_dict()
        attend.load_state_dict({name: torch.tensor(w.numpy()) for name, w in state.items()})
        x = x + attend(*[norm(x)] * 3, attn_mask=torch.ones(3, 3).triu(1).bool())[0]
        x = x.mean(1) if n else x
        x = is_transformer * x + activate(norm(x) @ weights[2 * n] + weights[2 * n + 1])
    with ow.no_grad():
        assert_close(ow.jit(network)(ow.tensor(SEQUENCES)), x, 1e-10)


@pytest.mark.parametrize("aggregate", ["mean", "sum", "symmetric"])
def test_messages_match_a_dense_matrix_in_both_forms(aggregate):
    network = two_layers(None, None, "adam", "graph", architecture_options={"aggregate": aggregate})
    matrix = np.eye(6)
    np.add.at(matrix, (EDGES[1], EDGES[0]), 1)
    degrees = matrix.sum(1, keepdims=True)
    matrix /= {"mean": degrees, "sum": 1, "symmetric": np.sqrt(degrees * degrees.T)}[aggregate]
    w0, _, w1, _ = values(network)
    for edges in (ADJACENCY, ow.tensor(EDGES)):
        assert_close(network(ow.tensor(X), edges), matrix @ np.tanh(matrix @ X @ w0) @ w1, 1e-12)
    for node in (-1, 6):
        with pytest.raises(IndexError, match="outside 0 to 5"):
            network(ow.tensor(X), ow.tensor(np.where(EDGES == 3, node, EDGES)))


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        ("residual", X),
        ("attention", SEQUENCES),
        ("transformer", SEQUENCES),
        ("graph", (X, ADJACENCY)),
        ("graph", (X, EDGES)),
        ("test_gated", (X, Y)),
        ("test_mixture", X),
    ],
)
def test_every_architecture_trains_all_its_weights(kind, inputs, tmp_path):
    options = {"pool": True} if inputs is SEQUENCES else {}
    last = "softmax" if kind in ("residual", "transformer") else "linear"
    network = two_layers(None, None, "adam", kind, last=last, architecture_options=options)
    before = values(network)
    history = network.fit(inputs, LABELS, epochs=25, learning_rate=0.08)
    assert history[-1]["loss"] < history[0]["loss"] / 3
    assert not any(map(np.array_equal, before, values(network)))
    network.save(tmp_path / "network")
    loaded = networks.load(tmp_path / "network")
    assert loaded.to_config() == network.to_config()
    assert_weights(loaded, values(network), 0)


@pytest.mark.parametrize(("kind", "inputs"), [("transformer", [SEQUENCES]), ("graph", [X, EDGES])])
def test_a_network_becomes_a_blueprint(kind, inputs):
    network = two_layers({"dropout": 0.1}, None, "adam", kind).eval()
    model, weights = blueprint.from_module(network, network.example_inputs())
    built, tensors = model.build().eval(), [ow.tensor(x) for x in inputs]
    built.load_state_dict(weights)
    with ow.no_grad():
        assert_close(built(*tensors), ow.jit(network)(*tensors), 1e-12)


# Meta-learning


def test_reptile_keeps_a_share_of_each_domains_steps_as_in_pytorch():
    network = two_layers(meta_learning=MetaLearning(inner_steps=3, outer_rate=0.4))
    weights, domains = in_torch(network), {"a": (X, Y), "b": (Y, X)}
    for x, y in [*domains.values()] * 2:
        adapted = [w.detach().clone().requires_grad_() for w in weights]
        adam = torch.optim.Adam(adapted, 0.05)
        for _ in range(3):
            adam.zero_grad()
            torch.nn.functional.mse_loss(torch_forward(adapted, x), torch.tensor(y)).backward()
            adam.step()
        weights = [w.lerp(new, 0.4) for w, new in zip(weights, adapted, strict=True)]
    history = network.fit(domains, epochs=2, learning_rate=0.05)
    assert list(history[-1]["domains"]) == ["a", "b"]
    assert_weights(network, weights)


def test_reptile_goes_on_through_data_that_is_not_shuffled():
    network = two_layers(meta_learning={"inner_steps": 1})
    pair = np.vstack([X, X]), np.vstack([Y, 9 * Y])
    history = network.fit({"a": pair}, epochs=3, learning_rate=0, batch_size=6, shuffle=False)
    outputs = torch_forward(in_torch(network)).numpy(force=True)
    assert_close([x["loss"] for x in history], [np.mean((outputs - n * Y) ** 2) for n in (1, 9, 1)])


# Declarations


def test_input_specs_are_checked_on_call_and_keep_their_order():
    specs = {"signal": {"shape": ["batch", 4], "dtype": "float64"}, "gate": ["batch", 4]}
    network = two_layers(None, None, "adam", "test_gated", input_specs=specs)
    network = networks.from_config(json.loads(json.dumps(network.to_config(), sort_keys=True)))
    assert network.input_names == ("signal", "gate")
    assert network.example_inputs() == dict.fromkeys(specs, specs["signal"])
    assert network(ow.tensor(X), ow.tensor(Y)).shape == (6, 4)
    for inputs, message in [
        ((X, Y[:1]), r"'gate' needs shape \(batch=6, 4\), not \(1, 4\)"),
        ((SEQUENCES, Y), "'signal' needs shape"),
        ((X.astype(np.float32), Y), "needs dtype float64, not float32"),
        ((X,), "signal, gate"),
        ((X, 1.0), "must be an array"),
    ]:
        with pytest.raises(ow.Error, match=message):
            network(*inputs)


def test_the_checks_grow_with_the_demands():
    basic, run = ("structure", "metadata"), ("forward_backward", "gradients")
    audited = (*basic, *run, "deterministic", "documented")
    assert two_layers().required_checks() == Neuron(4).required_checks() == basic
    assert two_layers(validation_required=True).required_checks() == (*basic, *run)
    assert two_layers(compliance_level="audited").required_checks() == audited
    assert two_layers(compliance_level="regulated").required_checks() == (*audited, "input_specs")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Neuron(0), "input_size"),
        (lambda: Neuron(4, 1, "softmax"), "always 1"),
        (lambda: Neuron(4, 1, ow.relu), "by name"),
        (lambda: Neuron(4, custom_params={"slope": 1}), "takes no options"),
        (lambda: Neuron(4, 2, "softmax", custom_params={"temperature": 0}), "above 0"),
        (lambda: Neuron(4, 1, "test_snake", custom_params={"alpha": "x"}), "alpha"),
        (lambda: Neuron(4, version="new"), "1.2.0"),
        (lambda: Neuron(4, dtype="int32"), "float dtype"),
        (lambda: Neuron(3)(ow.tensor(X)), "needs 3 features"),
        (lambda: Layer([]), "at least one"),
        (lambda: Layer([Neuron(4)] * 2), "twice"),
        (lambda: Layer([Neuron(4), Neuron(3)]), "one input_size"),
        (lambda: Layer([Neuron(4), Neuron(4, dtype="float64")]), "Pass a dtype"),
        (lambda: Layer.dense(4, 4, api_version="cortex.v2.0"), "written for"),
        (lambda: Layer.dense(4, 4, capabilities="vision"), "capabilities"),
        (lambda: LearningAlgorithm(dropout=1), "dropout"),
        (lambda: LearningAlgorithm(l1=float("nan")), "l1"),
        (lambda: LearningAlgorithm(min_delta=0.1), "without patience"),
        (lambda: LearningAlgorithm("adam", optimizer_options={"momentum": 0.9}), "momentum"),
        (lambda: LearningAlgorithm("adam", optimizer_options={"betas": 3}), "betas"),
        (lambda: LearningAlgorithm(scheduler="step"), "step_size"),
        (lambda: LearningAlgorithm(None, None, {}, "multi_step", {"milestones": "12"}), "array"),
        (lambda: LearningAlgorithm(None, None, {}, "plateau", {"min_lr": 0.1}), "own learning"),
        (lambda: LearningAlgorithm(domain_config={"medical": {"speed": 1}}), "speed"),
        (lambda: NeuralNetwork([Layer.dense(4, 3), Layer.dense(4, 4)]), "gives 3 features"),
        (lambda: two_layers(compliance_level="strict"), "audited"),
        (lambda: two_layers(input_specs={"x": ["batch", 5]}), "takes 4 features"),
        (lambda: two_layers(architecture_options={"heads": 2}), "takes no options"),
        (lambda: two_layers(None, None, "adam", "attention")(ow.tensor(X)), "batch, time"),
        (lambda: two_layers(None, None, "adam", "graph")(ow.tensor(X)), "x and edges"),
        (lambda: two_layers(None, None, "adam", "test_gated").example_inputs(), "Declare"),
        (lambda: two_layers().fit({"a": (X, Y)}), "needs meta_learning"),
        (lambda: two_layers().fit(X), "no targets"),
        (lambda: NeuralNetwork([Layer.dense(4, 1)]).fit(X, LABELS * 0), "always 0"),
        (lambda: networks.register_activation("relu", snake), "built in"),
        (lambda: networks.register_activation("test_snake", abs), "replace=True"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ow.Error, match=message):
        mistake()


# Files


def test_a_custom_activation_saves_and_loads_by_name_alone(tmp_path):
    metadata = {"domain": "audio", "version": "v2.1.0", "author": "Ada"}
    neuron = Neuron(4, 4, "test_snake", custom_params={"alpha": 2.0}, dtype="float64", **metadata)
    neuron.save(path := tmp_path / "neuron")
    place, loaded = ow.get_rng_state(), networks.load(path)
    assert ow.get_rng_state() == place
    assert {name: getattr(loaded, name) for name in metadata} == metadata
    sums = X @ neuron.weights.numpy()
    assert_close(loaded(ow.tensor(X)), sums + np.sin(2 * sums) ** 2 / 2, 1e-12)
    saved = ow.load(path)
    for change, message in [
        ({"activation": "os.system"}, "'os.system' is not registered.*register_activation"),
        ({"format": 2}, "format is 2"),
        ({"input_size": 10**7}, "but it holds 20"),
        ({"dtype": "float32"}, "needs dtype float32"),
    ]:
        ow.save(saved | {"config": saved["config"] | change}, path)
        with pytest.raises(ow.Error, match=message):
            networks.load(path)


def test_format_1_still_loads():
    network = networks.load(FIXTURE)
    assert network.to_config() == ow.load(FIXTURE)["config"]
    # The first layer gives (relu(1 - 2 + 0.5), leaky_relu(-1 - 2)), and adds its input.
    assert network(ow.tensor([[1.0, 2.0]])).tolist() == [[1 * 2 + 0.5 * 4 + 1]]


def test_oversized_and_circular_configs_are_refused_before_they_take_memory(monkeypatch):
    monkeypatch.setattr(networks.configs, "MOST_NEURONS", 20)
    neuron, layer = Neuron(1).to_config(), Layer.dense(1, 1).to_config()
    wide = NeuralNetwork([Layer.dense(10**5, 1)]).to_config()
    circular = dict(neuron)
    circular["custom_params"] = circular
    for config, message in [
        (neuron | {"input_size": 2**30, "output_size": 2**30}, "parameters, and the limit"),
        (wide | {"architecture_type": "attention"}, "parameters, and the limit"),
        (layer | {"neurons": layer["neurons"] * 21}, "neurons, and the limit"),
        (wide | {"layers": wide["layers"] * 300}, "length <= 256"),
        (neuron | {"author": "a" * 300}, "length <= 256"),
        (neuron | {"code": "print()"}, "unknown field"),
        (circular, "nested"),
        ([], "dictionary"),
    ]:
        with pytest.raises(ow.Error, match=message):
            networks.from_config(config)
    with pytest.raises(ow.Error, match="of a neuron, not of a Layer"):
        Layer.from_config(neuron)


def with_one_value_replaced(tree, value):
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        for part in (value, *with_one_value_replaced(tree[key], value)):
            changed = copy.copy(tree)
            changed[key] = part
            yield changed


@pytest.mark.parametrize(
    "value", [None, -1, 10**400, float("nan"), "\ud800", [[]], {1: 2}], ids=range(7)
)
def test_any_damage_to_a_config_is_our_error_or_harmless(value):
    for config in with_one_value_replaced(ow.load(FIXTURE)["config"], value):
        try:
            network = networks.from_config(config)
        except ow.Error:
            continue
        json.dumps(network.to_config(), allow_nan=False, ensure_ascii=False).encode()
