"""Losses on the outputs of softmax and sigmoid layers, against PyTorch on the logits."""

import copy

import numpy as np
import pytest
import torch
from helpers import assert_close, normal
from torch.nn import functional

import opwright as ow
from opwright import blueprint, nn
from opwright.cortex import Interpreter
from opwright.networks import Layer, NeuralNetwork

X, LABELS = normal(6, 4).astype(np.float64), np.array([0, 2, 1, 1, 0, 2])
BITS, WEIGHTS = np.eye(3)[LABELS], np.array([0.2, 0.3, 0.5])


def made(activation, scale=1):
    """A network, its logits in PyTorch, and the weights behind those."""
    ow.seed(0)
    network = NeuralNetwork([Layer.dense(4, 3, activation)], dtype=ow.float64)
    with ow.no_grad():
        weights = next(network.parameters()).mul_(scale)
    theirs = torch.tensor(weights.numpy(), requires_grad=True)
    return network, torch.tensor(X) @ theirs, theirs


def test_a_network_that_ends_in_softmax_trains_towards_zero():
    ow.seed(0)
    network = NeuralNetwork([Layer.dense(784, 128), Layer.dense(128, 10, "softmax")], "adam")
    inputs, targets = ow.randn(100, 784), ow.randint(0, 10, (100,))
    for _ in range(30):
        loss = ow.cross_entropy(network.forward(inputs), targets)
        network.update_parameters(network.backward(loss), 0.001)
    assert loss.item() < 0.02


LOSSES = [
    ("softmax", ow.cross_entropy, functional.cross_entropy, LABELS),
    ("softmax", ow.nll_loss, functional.cross_entropy, LABELS),
    (
        "softmax",
        lambda p, y: ow.focal_loss(logits=p, target=y, gamma=0),
        functional.cross_entropy,
        LABELS,
    ),
    (
        "sigmoid",
        ow.cross_entropy,
        lambda z, y: functional.cross_entropy(functional.logsigmoid(z), y),
        LABELS,
    ),
    ("sigmoid", ow.binary_cross_entropy, functional.binary_cross_entropy_with_logits, BITS),
    ("sigmoid", nn.BCEWithLogitsLoss(), functional.binary_cross_entropy_with_logits, BITS),
]


@pytest.mark.parametrize("scale", [1, 3000], ids=["mild", "saturated"])
@pytest.mark.parametrize(("activation", "ours", "theirs", "targets"), LOSSES)
def test_a_loss_sees_the_layers_logits(activation, ours, theirs, targets, scale):
    network, logits, weights = made(activation, scale)
    (expected := theirs(logits, torch.tensor(targets))).backward()

    def step(x, y):
        loss = ours(network(x), y)
        return loss, network.backward(loss)[0]

    for run in (step, ow.jit(step)):
        loss, gradient = run(ow.tensor(X), ow.tensor(targets))
        assert_close(loss, expected.detach(), 1e-12)
        assert_close(gradient, weights.grad, 1e-12)


MOVES = {
    "views": lambda p: p.T.T.reshape(2, 3, 3).flatten(0, 1),
    "picked": lambda p: p[np.ones(6, bool)],
    "joined": lambda p: ow.concat([p[:2], ow.take(p, np.arange(2, 6), 0)]),
    "copied": lambda p: ow.stop_gradient(p).detach().clone().astype(ow.float64),
    "deep copy": copy.deepcopy,
    "a new tensor": ow.tensor,
    "a new tensor of rows": lambda p: ow.tensor(list(p)),
    "a new tensor under jit": ow.jit(lambda p: ow.tensor(p)),
    "lazy": lambda p: ow.lazy(p).reshape(6, 3)[:].eval(),
    "stacked by a scan": lambda p: ow.scan(lambda _, row: (None, row), None, p)[1],
    "carried by a scan": lambda p: ow.scan(lambda _, x: (x, None), ow.zeros_like(p), p[None])[0],
    "rolled": lambda p: ow.roll(ow.roll(p, 1, 0), -1, 0),
    "repeated": lambda p: ow.unfold(ow.repeat(p, 2, 0), 0, 1, 2)[..., 0],
    "a diagonal": lambda p: ow.diagonal(p[None, None])[..., 0],
    "sorted": lambda p: ow.topk(ow.sort(p[None], 0), 1, 0)[0][0],
    "pooled": lambda p: ow.max_pool1d(ow.cummax(p[None], 0), 1)[0],
    "rectified": lambda p: ow.triu(ow.relu(abs(p)), -9),
    "through jit": ow.jit(lambda p: p[:]),
    "through a primitive": ow.primitive(lambda p: p.clone()),
}


@pytest.mark.parametrize("name", MOVES)
def test_probabilities_stay_known_when_they_are_only_moved(name):
    network, logits, _ = made("softmax")
    expected = functional.cross_entropy(logits, torch.tensor(LABELS)).detach()
    assert_close(ow.cross_entropy(MOVES[name](network(X)), LABELS), expected, 1e-12)


@pytest.mark.parametrize("wrap", [lambda f: f, ow.jit, ow.primitive])
def test_equal_values_that_no_layer_gave_are_logits(wrap):
    network, logits, _ = made("softmax")
    once, twice = (
        functional.cross_entropy(z, torch.tensor(LABELS)).item()
        for z in (logits, logits.softmax(-1))
    )
    with ow.no_grad():
        outputs = network(X)
    labels, held = ow.tensor(LABELS), {}
    passed = wrap(lambda p: nn.CrossEntropyLoss()(p, labels))
    captured = wrap(lambda y: ow.cross_entropy(held["p"], y))
    for p, expected in (
        [(outputs, once)] * 3
        + [(ow.tensor(outputs.numpy()), twice)] * 3
        + [(outputs, once), (ow.as_logits(outputs), twice), (outputs, once)]
    ):
        held["p"] = p
        assert [passed(p).item(), captured(labels).item()] == pytest.approx([expected] * 2)


def floored(p):
    p = p.clone()
    p[p < 1e-7] = 1e-7
    return p


def collected(write):
    def run(p):
        write(total := ow.zeros(p.shape, p.dtype), p)
        return total

    return run


ALTERATIONS = {
    "a floor": lambda p: 1e-12 + p,
    "an average": lambda p: sum([p, p.flip(0)]) / 2,
    "a mean": lambda p: ow.stack([p, p * p]).mean(0),
    "a mean of a list": lambda p: ow.mean([p, p * p], 0),
    "a nested list": lambda p: ow.stack([[p, p], [p, p]]).mean((0, 1)),
    "a list as an operand": lambda p: ow.einsum("m,mbc->bc", WEIGHTS, [p] * 3),
    "sharpened": lambda p: p**2 / (p**2).sum(-1, keepdims=True),
    "bounded": lambda p: ow.where(p > 0.1, p, ow.maximum(x2=p, x1=0.05)),
    "times a prior": lambda p: p * np.array([0.2, 0.3, 0.5]),
    "smoothed": lambda p: 0.9 * p + ow.full(p.shape, 0.1 / 3, p.dtype),
    "written to": floored,
    "added to zeros": collected(lambda total, p: total.add_(p)),
    "written to rows": collected(lambda total, p: [total[n].copy_(p[n]) for n in range(6)]),
    "written by index": collected(lambda total, p: total.__setitem__(np.arange(6), p)),
    "after plain rows": lambda p: ow.concat([ow.full((2, 3), 1 / 3, p.dtype), p[2:]]),
    "mixed by a router": lambda p: (p[:, None] @ ow.stack([p] * 3, 1))[:, 0],
    "a complement": lambda p: (-p + 1) / 2,
    "padded": lambda p: ow.pad(p[:, :2], ((0, 0), (0, 1)), constant_values=0.1),
    "averaged over time": lambda p: ow.avg_pool1d(p.T[None], 3, 1, 1)[0].T,
    "accumulated": lambda p: ow.cumsum(p, 0) / np.arange(1.0, 7)[:, None],
    "dropped": lambda p: ow.dropout(p, 1e-9, key=0),
    "rounded": lambda p: ow.ceil(p * 10) / 10,
    "scattered": lambda p: ow.scatter_add(
        ow.zeros((6, 3), p.dtype), np.arange(12) // 2, ow.concat([p, p]) / 2
    ),
    "summed by einsum": lambda p: ow.einsum("mbc->bc", ow.stack([p, p]) / 2),
    "a weighted ensemble": lambda p: (WEIGHTS @ ow.stack([p] * 3).flatten(1)).reshape(6, 3),
    "members last": lambda p: ow.stack([p] * 3, -1) @ WEIGHTS,
    "members next to last": lambda p: WEIGHTS @ ow.stack([p] * 3, 1),
    "members moved last": lambda p: ow.dot(ow.stack([p] * 3).permute(1, 2, 0), WEIGHTS),
    "members joined": lambda p: (ow.concat([p[..., None]] * 3, -1) @ WEIGHTS[:, None])[..., 0],
    "members of one class": lambda p: ow.stack([ow.stack([x] * 3, 1) @ WEIGHTS for x in p.T], 1),
    "members by linear": lambda p: ow.linear(ow.stack([p] * 3, -1), WEIGHTS[None])[..., 0],
    "members out of jit": lambda p: ow.jit(lambda x: ow.stack([x] * 3, 2))(p) @ WEIGHTS,
    "weighted by einsum": lambda p: ow.einsum("m,mbc->bc", WEIGHTS, ow.stack([p] * 3)),
    "a prior by einsum": lambda p: ow.einsum("bc,c->bc", p, WEIGHTS),
    "spread over a graph": lambda p: np.full((6, 6), 1 / 6) @ p,
    "a table": lambda p: ow.embedding(np.arange(6), p),
    "in a scan": lambda p: ow.scan(lambda _, row: (None, row * 0.5), None, p)[1],
}


@pytest.mark.parametrize("wrap", [lambda f: f, ow.jit])
@pytest.mark.parametrize("name", ALTERATIONS)
def test_altered_probabilities_are_never_taken_for_logits(name, wrap):
    network, _, _ = made("softmax")
    altered, loss = wrap(ALTERATIONS[name])(network(X)), wrap(lambda p: ow.cross_entropy(p, LABELS))
    for _ in range(3):
        loss(network(X))
    for refusing in (loss, lambda p: nn.BCEWithLogitsLoss()(p[:, :], ow.tensor(BITS))):
        with pytest.raises(ow.Error, match=r"takes logits.*pass ow\.log\(x\)"):
            refusing(altered)
    values = torch.tensor(altered.numpy())
    assert_close(
        loss(ow.log(altered)), functional.cross_entropy(values.log(), torch.tensor(LABELS))
    )
    assert_close(
        ow.binary_cross_entropy(altered, BITS),
        functional.binary_cross_entropy(values, torch.tensor(BITS)),
    )


def test_gated_logits_and_a_teachers_probabilities_are_plain():
    (gate, z, _), (teacher, _, _) = made("sigmoid"), made("softmax")
    logits = X[:, :3]
    expected = functional.cross_entropy(z.sigmoid() * torch.tensor(logits), z.softmax(-1))
    assert_close(ow.cross_entropy(gate(X) * logits, teacher(X) * 1.0), expected.detach(), 1e-12)


@pytest.mark.parametrize("wrap", [lambda f: f, ow.jit])
def test_logits_that_a_layer_gates_or_mixes_are_plain(wrap):
    (gate, z, _), (router, _, _) = made("sigmoid"), made("softmax")
    experts, labels = normal(6, 3, 3).astype(np.float64), torch.tensor(LABELS)
    x, z, same = ow.tensor(X), z.detach(), torch.tensor(experts)
    for ours, theirs in (
        (
            (wrap(router)(x)[..., None] * experts).sum(1),
            (z.softmax(-1)[..., None] * same).sum(1),
        ),
        ((2 * wrap(gate)(x)) * experts[:, 0], 2 * z.sigmoid() * same[:, 0]),
    ):
        assert_close(ow.cross_entropy(ours, LABELS), functional.cross_entropy(theirs, labels))


@pytest.mark.parametrize("form", ["blueprint", "exported"])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_stored_network_still_gives_probabilities(activation, form, tmp_path):
    network, z, _ = made(activation)
    if form == "blueprint":
        inputs = {"x": {"shape": ["batch", 4], "dtype": "float64"}}
        model, weights = blueprint.from_module(network, inputs)
        (stored := blueprint.load(model.to_dict()).build()).load_state_dict(weights)
    else:
        ow.export(network, tmp_path / "stored", X)
        stored = ow.load_exported(tmp_path / "stored")
    logarithms = z if activation == "softmax" else functional.logsigmoid(z)
    expected = functional.cross_entropy(logarithms, torch.tensor(LABELS)).detach()
    for _ in range(3):
        assert_close(ow.cross_entropy(stored(ow.tensor(X)), LABELS), expected, 1e-12)


def test_an_underflow_without_its_logits_is_an_infinite_loss():
    network, _, _ = made("softmax", 3000)
    loss = ow.cross_entropy(ow.jit(network)(ow.tensor(X)), LABELS)
    assert loss.item() == np.inf and np.isfinite(network.backward(loss)[0].numpy()).all()


@pytest.mark.parametrize("loss", ["cross_entropy", ow.cross_entropy, nn.CrossEntropyLoss()])
def test_fit_reports_the_loss_of_the_logits(loss):
    network, logits, _ = made("softmax")
    (record,) = network.fit(X, LABELS, epochs=1, loss=loss)
    assert record["loss"] == pytest.approx(
        functional.cross_entropy(logits, torch.tensor(LABELS)).item()
    )


def test_cortex_differentiates_by_the_probabilities_too():
    loss, by_p, curvature, binary = Interpreter().run("""
        let z := tensor[log[tensor[1, 3]], requires_grad: true]
        let p := softmax[z]
        let loss := cross_entropy[p, tensor[0]]
        let binary := binary_cross_entropy_with_logits[sigmoid[z], tensor[1, 1]]
        [loss, ∇[loss, p], hessian[loss, z], binary]
    """)
    assert_close(loss, np.log(4))
    assert_close(by_p, [1 - 4, 1])  # Of log(sum(p)) - log(p[0]).
    assert_close(curvature, np.array([[3, -3], [-3, 3]]) / 16)
    assert_close(binary, -np.log([1 / 2, 3 / 4]).mean())


def test_backward_leaves_grad_alone_and_refuses_a_foreign_loss():
    network, _, _ = made("linear")
    weights, bias = network.parameters()
    weights.grad, bias.requires_grad = ow.ones_like(weights), False
    gradient, frozen = network.backward(network(X).sum())
    assert_close(gradient, X.T @ np.ones((6, 3)))
    assert frozen is None and (weights.grad == 1).all()
    with pytest.raises(ow.Error, match="not computed from the network's"):
        network.backward(made("linear")[0](X).sum())


def test_a_file_keeps_probabilities_apart_from_equal_logits(tmp_path):
    network, z, _ = made("softmax")
    p = network(X).detach()
    ow.save({"p": p, "same memory": p.numpy(), "altered": 2 * p}, tmp_path / "outputs")
    stored = ow.load(tmp_path / "outputs")
    for name, logits in (("p", z), ("same memory", z.softmax(-1))):
        expected = functional.cross_entropy(logits, torch.tensor(LABELS)).detach()
        assert_close(ow.cross_entropy(stored[name], LABELS), expected, 1e-12)
    with pytest.raises(ow.Error, match="takes logits"):
        ow.cross_entropy(stored["altered"], LABELS)


def test_the_products_of_two_sigmoid_towers_are_logits():
    tower, z, _ = made("sigmoid")
    expected = functional.cross_entropy(z.sigmoid() @ z.sigmoid().T, torch.arange(6)).detach()
    for scores in (tower(X) @ tower(X).T, ow.einsum("ic,jc->ij", tower(X), tower(X))):
        assert_close(ow.cross_entropy(scores, np.arange(6)), expected, 1e-12)


@pytest.mark.parametrize(("kind", "options"), [("residual", {}), ("transformer", {"pool": True})])
def test_a_shortcut_from_a_hidden_softmax_leaves_logits(kind, options):
    layers = [Layer.dense(4, 3, "softmax"), Layer.dense(3, 3, "linear")]
    network = NeuralNetwork(layers, architecture_type=kind, architecture_options=options)
    x = ow.tensor((X if kind == "residual" else X[:, None]).astype("f"))
    expected = functional.cross_entropy(torch.tensor(network(x).numpy()), torch.tensor(LABELS))
    assert network.fit(x, LABELS, epochs=1)[0]["loss"] == pytest.approx(expected.item())
    model, weights = blueprint.from_module(network, {"x": {"shape": list(x.shape)}})
    (stored := blueprint.load(model.to_dict()).build()).load_state_dict(weights)
    assert_close(ow.cross_entropy(stored(x), LABELS), ow.cross_entropy(network(x), LABELS))


def test_a_total_that_jit_adds_probabilities_to_is_not_logits():
    network, _, _ = made("softmax")
    add = ow.jit(lambda total, x: (total.add_(network(x).detach()), None)[1])
    for _ in range(3):
        add(total := ow.zeros((6, 3), ow.float64), ow.tensor(X))
        with pytest.raises(ow.Error, match="takes logits"):
            ow.cross_entropy(total, LABELS)


MIXTURES = {
    "by a product": lambda p: ow.stack([p] * 3, -1) @ WEIGHTS,
    "by a sum": lambda p: (WEIGHTS[:, None, None] * ow.stack([p] * 3)).sum(0),
}


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("name", MIXTURES)
def test_a_weighted_ensemble_of_sigmoids_is_not_logits(name, classes):
    mixture = MIXTURES[name](made("sigmoid")[0](X)[:, :classes])
    with pytest.raises(ow.Error, match="takes logits"):
        ow.binary_cross_entropy_with_logits(mixture, BITS[:, :classes])


def unfolded(library, p):
    return ow.unfold(p, 0, 3, 1) if library is ow else p.unfold(0, 3, 1)


LAYERS = {
    "rows": lambda m, p, w: p @ w,
    "columns": lambda m, p, w: (w @ p.T).T,
    "einsum": lambda m, p, w: m.einsum("bc,cd->bd", p, w),
    "flattened members": lambda m, p, w: m.stack([p] * 3, 1).flatten(1) @ m.concat([w] * 3),
    "after a mixture": lambda m, p, w: (m.stack([p] * 3, -1) @ w[0]) @ w,
    "after a mean": lambda m, p, w: m.stack([p] * 3).mean(0) @ w,
    "beside features": lambda m, p, w: m.concat([p, p @ w], 1) @ m.concat([w, w]),
    "a mean of members last": lambda m, p, w: m.stack([p[:3]] * 2, -1).mean(-1)[[0, 1, 2] * 2] @ w,
    "looked up": lambda m, p, w: p[LABELS.reshape(2, 3)].reshape(6, 3) @ w,
    "windows": lambda m, p, w: unfolded(m, m.concat([p, p[:2]])).sum(-1) @ w,
    "a diagonal": lambda m, p, w: m.diagonal(m.stack([m.stack([p] * 3)] * 3), 0, 0, 1)[..., 0] @ w,
    "split again": lambda m, p, w: p.flatten().reshape(6, 3) @ w,
    "one unit": lambda m, p, w: m.concat([p[:, :1].reshape(2, 3, 1)[0] @ w[:1]] * 2),
}


@pytest.mark.parametrize("wrap", [lambda f: f, ow.jit])
@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_product_over_the_classes_makes_logits(name, activation, wrap):
    network, z, _ = made(activation)
    p, w = z.detach().softmax(-1) if activation == "softmax" else z.detach().sigmoid(), X[:3, :3]
    expected = functional.cross_entropy(
        LAYERS[name](torch, p, torch.tensor(w)), torch.tensor(LABELS)
    )
    logits = wrap(lambda p: LAYERS[name](ow, p, ow.tensor(w)))(network(X))
    assert_close(ow.cross_entropy(logits, LABELS), expected, 1e-12)


def test_a_file_keeps_the_axis_of_the_classes(tmp_path):
    ow.save(ow.stack([made("softmax")[0](X)] * 3, -1), tmp_path / "members")
    with pytest.raises(ow.Error, match="takes logits"):
        ow.cross_entropy(ow.load(tmp_path / "members") @ WEIGHTS, LABELS)


def test_cortex_may_keep_its_examples_in_columns():
    loss = Interpreter().run("""
        let hidden := sigmoid[tensor[[0.0, 0.0], [0.0, 0.0]]]
        let logits := matmul[tensor[[2.0, 0.0], [0.0, 0.0]], hidden]
        cross_entropy[transpose[logits], tensor[0, 0]]
    """)
    assert_close(loss, np.log1p(np.exp(-1)))
