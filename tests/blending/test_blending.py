"""Blends, against NumPy and against permutations that are written out by hand."""

import copy
import itertools

import numpy as np
import pytest

import opwright as ow
from examples import blending as example
from opwright import blending, networks
from opwright.blending import (
    AccuracyError,
    BlendConfig,
    BlendError,
    align,
    analyze_compatibility,
    auto_config,
    blend_layers,
    interpolate,
)
from opwright.networks import Layer, NeuralNetwork, Neuron
from opwright.registry import LayerRegistry

X = np.random.default_rng(0).normal(size=(128, 4)).astype(np.float32)
LABELS = X.argmax(1)
ORDER = np.array([2, 0, 3, 1])


@pytest.fixture(autouse=True)
def seeded():
    ow.seed(0)


def weights_of(model):
    return {name: x.numpy().copy() for name, x in model.state_dict().items()}


def randomised(model):
    """Biases and norms start alike in every unit, which would hide a wrong order."""
    random = np.random.default_rng(ow.get_rng_state() % 2**32)
    state = {
        k: random.normal(0, 0.7, x.shape).astype(x.dtype) for k, x in weights_of(model).items()
    }
    model.load_state_dict(state)
    return model.eval()


def chain(*widths, activation="relu", last="linear", kind="sequential", **settings):
    activations = [activation] * (len(widths) - 2) + [last]
    sizes = zip(itertools.pairwise(widths), activations, strict=True)
    layers = [Layer.dense(m, n, name) for (m, n), name in sizes]
    return randomised(NeuralNetwork(layers, architecture_type=kind, **settings))


def shuffled(network, layer, order=ORDER):
    """The same function, with the units of one layer of a chain in another order."""
    state, own, after = weights_of(network), f"layers.{layer}.neurons.0", f"layers.{layer + 1}"
    for name, x in state.items():
        if name.startswith(own):
            state[name] = x[..., order]
        elif name.startswith(after) and name.endswith("weights"):
            state[name] = x[order]
    twin = copy.deepcopy(network)
    twin.load_state_dict(state)
    return twin


def by_numpy(model, x=X):
    functions = {
        "linear": lambda z: z,
        "relu": lambda z: np.maximum(z, 0),
        "tanh": np.tanh,
        "softmax": lambda z: np.exp(z) / np.exp(z).sum(-1, keepdims=True),
        "running_sum": lambda z: z.cumsum(-1),
    }
    for layer in getattr(model, "layers", [model]):
        x = np.hstack(
            [functions[n.activation](x @ n.weights.numpy() + n.bias.numpy()) for n in layer.neurons]
        )
    return x


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_weights(actual, expected):
    np.testing.assert_equal(weights_of(actual), weights_of(expected))


def classifier(scale=1.0):
    """By hand: its outputs are `scale * relu(x + 10)`, so it knows LABELS or their opposite."""
    network = chain(4, 4, 4)
    values = np.eye(4), np.full(4, 10.0), scale * np.eye(4), np.zeros(4)
    network.load_state_dict(dict(zip(network.state_dict(), values, strict=True)))
    return network


# Alignment


@pytest.mark.parametrize("alignment", ["weights", "activations"])
def test_a_blend_with_a_permuted_copy_is_the_same_function(alignment):
    a = chain(4, 4, 4, 4)
    b = shuffled(shuffled(a, 0), 1, [3, 2, 0, 1])
    assert_close(by_numpy(b), by_numpy(a))
    assert_same_weights(blend_layers(a, b, alignment=alignment, samples=X), a)
    assert np.abs(by_numpy(blend_layers(a, b, alignment="none")) - by_numpy(a)).max() > 0.1


def test_units_that_the_samples_never_wake_are_matched_by_their_weights():
    a = chain(4, 4, 4)
    a.load_state_dict(weights_of(a) | {"layers.0.neurons.0.bias": np.full(4, -99.0)})
    assert_same_weights(blend_layers(a, shuffled(a, 0), samples=X), a)


def test_both_matchings_find_the_best_of_all_orders():
    a, b = chain(4, 4, 4, activation="tanh"), chain(4, 4, 4, activation="tanh")
    twins = [shuffled(b, 0, list(x)) for x in itertools.permutations(range(4))]
    own = weights_of(a)

    def product(twin):
        return sum((x * own[name]).sum() for name, x in weights_of(twin).items())

    def correlation(twin):
        return np.trace(np.corrcoef(*(by_numpy(x.layers[0]).T for x in (a, twin)))[:4, 4:])

    assert_same_weights(align(a, b, "weights")[1], max(twins, key=product))
    assert_same_weights(align(a, b, samples=X)[1], max(twins, key=correlation))


def test_units_keep_their_activation_and_their_softmax():
    networks.register_activation("running_sum", lambda x: ow.cumsum(x, -1), replace=True)

    def mixed(*activations):
        hidden = Layer([Neuron(4, 4, x) for x in activations])
        return randomised(NeuralNetwork([hidden, Layer.dense(hidden.output_size, 4, "softmax")]))

    a = mixed("relu", "tanh", "softmax", "softmax", "running_sum", "relu")
    b = mixed("softmax", "relu", "running_sum", "relu", "softmax", "tanh")
    first, second = align(a, b)
    assert_same_weights(first, a)
    assert_close(by_numpy(second), by_numpy(b))
    assert second.to_config() == a.to_config()


def test_a_custom_activation_that_ignores_order_is_aligned():
    networks.register_activation("doubled", lambda x: x + x, replace=True)
    a = chain(4, 4, 4, activation="doubled")
    assert_same_weights(blend_layers(a, shuffled(a, 0)), a)


def test_outputs_change_places_only_on_request():
    network = classifier()
    a, b = network.layers[0], shuffled(network, 0).layers[0]
    assert_close(by_numpy(blend_layers(a, b)), (by_numpy(a) + by_numpy(b)) / 2)
    data = {"data_a": (X, LABELS), "data_b": (X, X[:, ORDER].argmax(1))}
    blend = blend_layers(a, b, align_outputs=True, **data)
    assert_same_weights(blend, a)
    assert blend.blend_report.scores["b"].blend == 1


@pytest.mark.parametrize(
    ("kind", "widths", "options"),
    [
        ("residual", (4, 6, 6, 4), {}),
        ("graph", (4, 6, 4), {}),
        ("transformer", (4, 6, 6, 4), {"heads": 2}),
        ("transformer", (4, 6, 6, 4), {"heads": 2, "positions": False}),
    ],
)
def test_alignment_keeps_the_function_of_each_architecture(kind, widths, options):
    a, b = (chain(*widths, kind=kind, architecture_options=options) for _ in "ab")
    inputs = [X[:8].reshape(2, 4, 4) if options else X[:8]]
    inputs += [np.array([[0, 1, 2, 5], [1, 2, 0, 7]])] * (kind == "graph")
    tensors = [ow.tensor(x) for x in inputs]
    for alignment in "weights", "activations":
        second = align(a, b, alignment, samples=tuple(inputs))[1]
        with ow.no_grad():
            assert_close(second(*tensors).numpy(), b(*tensors).numpy())
        assert any((x != weights_of(b)[k]).any() for k, x in weights_of(second).items())
    assert_same_weights(blend_layers(b, second), b)


def test_heads_are_matched():
    a = chain(4, 4, kind="attention", architecture_options={"heads": 2})
    state, keys, values = weights_of(a), np.array([3, 2, 0, 1]), np.array([2, 3, 1, 0])
    for name, x in state.items():
        if "in_proj" in name:
            state[name] = x[np.r_[keys, 4 + keys, 8 + values]]
        elif name.endswith("out_proj.weight"):
            state[name] = x[:, values]
    b = copy.deepcopy(a)
    b.load_state_dict(state)
    assert_same_weights(blend_layers(a, b), a)


def test_a_custom_architecture_is_blended_but_not_aligned():
    networks.register_architecture("both", lambda y, x: y[0](x) + y[1](x), replace=True)
    a, b = chain(4, 4, 4, kind="both"), chain(4, 4, 4, kind="both")
    blend = blend_layers(a, b, samples=X, transfer_weight=0.25)
    assert blend.blend_report.config.alignment == "none"
    for name, x in weights_of(blend).items():
        assert_close(x, 0.75 * weights_of(a)[name] + 0.25 * weights_of(b)[name])
    with pytest.raises(BlendError, match="custom architecture 'both'"):
        blend_layers(a, b, alignment="weights")


# Adapters


@pytest.mark.parametrize("activation", ["relu", "tanh", "softmax"])
def test_an_adapter_ends_in_each_source(activation):
    a, b = chain(4, 6, 3, 2), chain(3, 4, 5, 4, activation=activation)
    first, second = (blend_layers(a, b, transfer_weight=x) for x in (0, 1))
    assert first.blend_report.config.strategy == "adapter"
    assert_close(by_numpy(first)[:, :2], by_numpy(a))
    assert_close(by_numpy(second), by_numpy(b, X[:, :3]))


def test_bridge_neurons_go_from_interpolation_to_an_ensemble():
    a, b = chain(4, 4, 4), chain(4, 4, 4)
    assert blend_layers(a, b, bridge_neurons=1).layers[0].output_size == 5
    ensemble = blend_layers(a, b, bridge_neurons=4, transfer_weight=0.25)
    assert_close(by_numpy(ensemble), 0.75 * by_numpy(a) + 0.25 * by_numpy(b))


def test_the_least_alike_units_stay_apart():
    a = chain(4, 4, 4)
    b, state = copy.deepcopy(a), weights_of(a)
    state["layers.0.neurons.0.weights"][:, 2] += 0.5
    b.load_state_dict(state)
    assert_close(by_numpy(blend_layers(a, b, bridge_neurons=1)), (by_numpy(a) + by_numpy(b)) / 2)


def test_a_softmax_gains_classes_and_declared_inputs_widen():
    a = chain(3, 2, last="softmax", input_specs={"pixels": ["batch", 3]})
    blend = blend_layers(a, chain(4, 4, last="softmax"))
    assert_close(by_numpy(blend).sum(1), 1)
    assert blend.input_specs["pixels"]["shape"] == ["batch", 4]


# Metadata and learning algorithms


def test_the_analysis():
    a = Layer.dense(4, 4, "linear", domain="medical_vision", capabilities=["edges", "Cells"])
    b = Layer.dense(4, 4, "linear", domain="Vision", capabilities=["cells", "faces", "text"])
    found = analyze_compatibility(a, b, samples=X)
    assert (found.domain_similarity, found.capability_overlap) == (1 / 2, 1 / 4)
    u, v = (x.neurons[0].weights.numpy() for x in (a, b))
    cosine = np.mean((u * v).sum(0) / np.linalg.norm(u, axis=0) / np.linalg.norm(v, axis=0))
    correlation = np.trace(np.corrcoef((X @ u).T, (X @ v).T)[:4, 4:]) / 4
    assert_close([found.weight_alignment, found.activation_alignment], [cosine, correlation])
    assert_close(found.feature_alignment, (cosine + correlation) / 2)
    assert (found.barrier, found.recommended_strategy) == (None, "interpolation")
    found = analyze_compatibility(chain(4, 4), chain(4, 4, 4))
    assert found.recommended_strategy is None and "number of layers" in found.reason


def algorithm_between(first, second, weight):
    a, b = (Layer.dense(4, 4, "relu", x) for x in (first, second))
    return blend_layers(a, b, transfer_weight=weight).learning_algorithm


def test_learning_algorithms_are_interpolated():
    def settings(rate, amount, count):
        return {
            "optimizer": "sgd",
            "learning_rate": rate,
            "optimizer_options": {"momentum": amount},
            "scheduler": "step",
            "scheduler_options": {"step_size": count},
            **dict.fromkeys(["l1", "l2", "dropout", "min_delta"], amount),
            "patience": count,
        }

    found = algorithm_between(settings(1.0, 0.0, 2), settings(1 / 16, 0.5, 10), 0.25)
    assert found == networks.LearningAlgorithm(**settings(0.5, 0.125, 4))
    first = {"learning_rate": 1.0, "domain_config": {"general": {"learning_rate": 4.0}}}
    found = algorithm_between(first, {"learning_rate": 0.25}, 0.5)
    assert (found.learning_rate, found.domain_config) == (0.5, {"general": {"learning_rate": 1}})


@pytest.mark.parametrize(("weight", "expected"), [(0.5, ("sgd", 0.5)), (0.75, ("adam", 0.001))])
def test_different_optimizers_keep_their_own_rates(weight, expected):
    first = {"optimizer": "sgd", "learning_rate": 0.5}
    found = algorithm_between(first, {"optimizer": "adam", "learning_rate": 0.001, "l2": 1}, weight)
    assert (found.optimizer, found.learning_rate, found.l2) == (*expected, weight)


def test_a_network_keeps_the_stricter_demands():
    a = chain(4, 4, validation_required=True)
    blend = blend_layers(a, chain(4, 4, compliance_level="audited", global_optimizer="sgd"))
    assert blend.validation_required and blend.compliance_level == "audited"
    assert blend.global_optimizer == "adam"


def test_a_blend_can_be_published(tmp_path):
    a = Layer.dense(4, 4, name="a" * 64, domain="x" * 64, capabilities=["p", "q"], author="Ann")
    b = Layer.dense(4, 4, name="b" * 64, domain="y" * 64, capabilities=["q", "r"], author="Bo")
    registry, blend = LayerRegistry(tmp_path), blend_layers(a, b)
    entry = registry.register_layer(blend)
    assert (entry.metadata.capabilities, entry.metadata.author) == (("p", "q", "r"), "Ann, Bo")
    assert_same_weights(registry.import_layer(entry), blend)
    named = blend_layers(a, b, BlendConfig(name="n", domain="d"), domain="e")
    assert (named.name, named.domain) == ("n", "e")


# Validation and adaptation


def test_only_a_limit_on_both_sources_data_validates():
    a, data = classifier(), (X, LABELS)
    assert blend_layers(a, a, data=data).blend_report.validated
    for given in {}, {"samples": X}, {"data_b": data}, {"data": data, "max_accuracy_loss": None}:
        report = blend_layers(a, a, **given).blend_report
        assert not report.validated and str(report).startswith("Not validated")


def test_a_blend_that_loses_too_much_is_refused_with_its_figures():
    a, b = classifier(), classifier(-0.5)
    given = {"data_a": (X, LABELS), "data_b": (X, X.argmin(1)), "adaptation_epochs": 0}
    with pytest.raises(
        AccuracyError, match=r"b's data, accuracy goes from 1.0000 to 0.0000 on 128"
    ):
        blend_layers(a, b, **given)
    with pytest.raises(AccuracyError) as refusal:
        blend_layers(a, b, **given, transfer_weight=0.9, max_accuracy_loss=0.99)
    assert [x.loss for x in refusal.value.report.scores.values()] == [1, 0]
    assert blend_layers(a, b, **given, max_accuracy_loss=1).blend_report.validated


def test_float_targets_are_scored_by_r2():
    a, b = chain(4, 4, 2), chain(4, 4, 4)
    targets = by_numpy(a)
    blend = blend_layers(a, b, data_a=(X, targets), max_accuracy_loss=None)
    score, errors = blend.blend_report.scores["a"], by_numpy(blend)[:, :2] - targets
    assert score.metric == "r2"
    assert_close(
        [score.source, score.blend], [1, 1 - (errors**2).mean(0).sum() / targets.var(0).sum()]
    )


def test_epochs_and_strategy_follow_the_barrier():
    a, b, data = classifier(), classifier(-2), (X, LABELS)
    easy, hard = auto_config(a, a, data=data), auto_config(a, b, data=data)
    assert (easy.strategy, easy.adaptation_epochs) == ("interpolation", 0)
    assert hard.strategy == "gradual_transfer" and hard.adaptation_epochs > 0
    assert auto_config(a, b, hard, data=data) == hard
    for enough in {"transfer_weight": 0}, {"max_accuracy_loss": 1}:
        assert auto_config(a, b, enough, data=data).adaptation_epochs == 0
    assert auto_config(a, b, data=(X[:8], LABELS[:8])).adaptation_epochs == 0


def test_gradual_transfer_recovers_and_leaves_its_sources_alone():
    a, b = (chain(4, 4, activation="linear").layers[0].train() for _ in "ab")
    for layer, weights in (a, np.eye(4)), (b, np.eye(4)[ORDER] * 3):
        layer.load_state_dict({"neurons.0.weights": weights, "neurons.0.bias": np.zeros(4)})
    before, place = [(weights_of(x), x.to_config()) for x in (a, b)], ow.get_rng_state()
    settings = {"data": (X, LABELS), "learning_rate": 0.1, "max_accuracy_loss": 0.2}
    assert (by_numpy(interpolate(a, b)).argmax(1) == LABELS).mean() < 0.5
    with ow.no_grad():
        blend = blend_layers(a, b, **settings, adaptation_epochs=8, bridges=1)
    report = blend.blend_report
    assert report.validated and report.scores["a"].examples == 32 and len(report.bridges) == 1
    assert (by_numpy(blend).argmax(1) == LABELS).mean() > 0.85
    assert (by_numpy(report.bridges[0]).argmax(1) == LABELS).mean() > 0.85
    assert blend.learning_algorithm.learning_rate is None
    np.testing.assert_equal([(weights_of(x), x.to_config()) for x in (a, b)], before)
    assert (
        a.training and ow.get_rng_state() == place and all(x.grad is None for x in a.parameters())
    )


def test_bridges_lie_on_the_line_if_nothing_learns():
    a, b = (randomised(Layer.dense(4, 4, "linear", {"learning_rate": 0})) for _ in "ab")
    settings = {"bridges": 2, "adaptation_epochs": 1, "transfer_weight": 0.9}
    blend = blend_layers(a, b, settings, data=(X, LABELS), max_accuracy_loss=None)
    for stop, x in zip((0.3, 0.6, 0.9), (*blend.blend_report.bridges, blend), strict=True):
        assert_close(by_numpy(x), (1 - stop) * by_numpy(a) + stop * by_numpy(b))


def test_adaptation_never_sees_what_validates(monkeypatch):
    seen, a = set(), classifier()

    def fit(self, loader, **settings):
        seen.update(row.tobytes() for inputs, _ in loader for row in inputs.numpy())

    monkeypatch.setattr(NeuralNetwork, "fit", fit)
    data = {"data_a": (X, LABELS), "data_b": (X[::-1], LABELS[::-1])}
    report = blend_layers(a, a, **data, adaptation_epochs=1, holdout=0.75).blend_report
    assert len(seen) == 32 and [x.examples for x in report.scores.values()] == [96, 96]
    blend_layers(a, a, **data, adaptation_epochs=1, holdout=0.75, seed=1)
    assert len(seen) > 32


def test_nodes_without_labels_neither_train_nor_validate(monkeypatch):
    seen, a = [], chain(4, 4, kind="graph")
    monkeypatch.setattr(NeuralNetwork, "fit", lambda _, loader, **__: seen.extend(loader))
    labels = np.where(np.arange(128) < 16, LABELS, -100)
    data = (X, np.array([[0], [1]])), labels
    report = blend_layers(a, a, data=data, adaptation_epochs=1).blend_report
    targets = seen[0][-1].numpy()
    assert report.scores["a"].examples == 4 and (targets >= 0).sum() == 12
    assert ((targets == labels) | (targets == -100)).all()


def test_a_strategy_of_ones_own_is_validated_too():
    @blending.register_strategy("second", replace=True)
    def second(job):
        job.a.load_state_dict(job.b.state_dict())
        return [interpolate(*job.aligned()), job.a]

    a, b = classifier(), classifier(-1)
    blend = blend_layers(a, b, strategy="second")
    assert_same_weights(blend, b)
    assert_same_weights(a, classifier())
    assert len(blend.blend_report.bridges) == 1
    with pytest.raises(AccuracyError):
        blend_layers(a, b, strategy="second", data=(X, LABELS))
    for name, words in ("second", "exists already"), ("adapter", "built in"):
        with pytest.raises(BlendError, match=words):
            blending.register_strategy(name, print)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"b": Neuron(4)}, "must be a Layer or a NeuralNetwork"),
        ({"b": Layer.dense(4, 4)}, "same kind"),
        ({"b": lambda: chain(4, 4, 4, dtype="float64")}, "same dtype"),
        ({"b": lambda: chain(4, 4, 4, kind="residual")}, "same architecture"),
        ({"b": lambda: chain(4, 4, 4, last="tanh")}, "different activations"),
        ({"b": lambda: classifier(np.nan)}, "not finite"),
        ({"b": lambda: chain(4, 6, 4), "strategy": "interpolation"}, "4 in a, and 6 in b"),
        ({"strategy": "magic"}, "no strategy 'magic'"),
        ({"wieght": 1}, "no setting 'wieght'"),
        ({"transfer_weight": float("nan")}, "transfer_weight cannot be nan"),
        ({"alignment": "activations"}, "needs samples"),
        ({"adaptation_epochs": 1}, "needs data"),
        ({"strategy": "gradual_transfer"}, "needs data"),
        ({"strategy": "adapter", "bridges": 1}, "setting of 'gradual_transfer'"),
        ({"strategy": "interpolation", "bridge_neurons": 1}, "keeps the shape"),
        ({"data": (X, LABELS), "data_a": (X, LABELS)}, "not both"),
        ({"data": X}, "must be a pair"),
        ({"data": (X, LABELS[1:])}, "128 inputs, but 127 targets"),
        ({"data": (X[:, 1:], LABELS)}, "3 features"),
        ({"data": (X, LABELS + 1)}, "label 4, for 4 outputs"),
        ({"data": (X, LABELS - 1)}, "count from 0"),
        ({"data": (X, 0 * LABELS - 100)}, "no labels"),
        ({"data": (X, LABELS[:, None])}, "need shape"),
        ({"data": (X, 0 * X)}, "all equal"),
        ({"data": (X * np.inf, LABELS)}, "not finite"),
        ({"data": (np.ones_like(X), LABELS), "adaptation_epochs": 1}, "too few"),
        ({"samples": "pictures"}, "array of numbers"),
    ],
)
def test_refusals(arguments, words):
    arguments = {"a": classifier(), "b": classifier} | arguments
    if not isinstance(arguments["b"], Neuron | Layer):
        arguments["b"] = arguments["b"]()
    with pytest.raises(BlendError, match=words):
        blend_layers(**arguments)


def test_residual_streams_take_no_adapters_and_keep_their_outputs():
    a = chain(4, 4, 4, kind="residual")
    with pytest.raises(BlendError, match="not in residual ones"):
        blend_layers(a, chain(4, 6, 4, kind="residual"))
    with pytest.raises(BlendError, match="cannot change places"):
        blend_layers(a, a, align_outputs=True)


def test_the_example(mnist, tmp_path, monkeypatch):
    monkeypatch.setattr(example, "WIDTHS", (784, 64))
    monkeypatch.setattr(example, "EPOCHS", 3)
    monkeypatch.setattr(example, "WEIGHTS", [0.5])
    curves = example.main(mnist, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    naive, by_weights, by_activations = (x[0, 1] for x in curves.values())
    assert max(by_weights, by_activations) < 0.8 * naive
