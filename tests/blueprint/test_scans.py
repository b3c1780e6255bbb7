"""A blueprint's scan, against loops in PyTorch."""

import copy
import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from helpers import assert_close, normal

import opwright as ow
from opwright import blueprint as bp
from opwright import nn
from opwright.registry import LayerRegistry

FIXTURE = Path(__file__).parents[1] / "fixtures" / "blueprint-format-1-scan.json"
RNN = json.loads(FIXTURE.read_text())


def changed(change):
    document = copy.deepcopy(RNN)
    change(document, document["nodes"][1], document["nodes"][1]["body"])
    return document


def by_hand(x, w, u, reverse=False):
    state, states = torch.zeros(len(x), len(u), dtype=x.dtype), []
    for row in x.unbind(1)[:: -1 if reverse else 1]:
        states.append(state := torch.tanh(row @ w.T + state @ u.T))
    return state, torch.stack(states[:: -1 if reverse else 1], 1)


def leaf(x):
    return torch.tensor(np.array(x), requires_grad=True)


@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoint_every": 2}])
def test_values_and_gradients_pass_through_time(options):
    module = bp.load(changed(lambda _, scan, __: scan["options"].update(options))).build()
    for time in (7, 1):
        x = ow.tensor(normal(2, time, 3), requires_grad=True)
        ours = [x, module.cell.w, module.cell.u]
        theirs = [leaf(y.detach()) for y in ours]
        results = module(x), by_hand(*theirs, reverse="reverse" in options)
        module.zero_grad()
        for last, states in results:
            (last.sum() + (states * states).sum()).backward()
        for found, expected in zip(*results, strict=True):
            assert_close(found, expected)
        for found, expected in zip(ours, theirs, strict=True):
            assert_close(found.grad, expected.grad)


def test_a_converted_module_carries_the_wider_dtype():
    module, x = bp.load(RNN).build().to(ow.float64), normal(2, 5, 3).astype(np.float64)
    expected = by_hand(*(leaf(y) for y in (x, module.cell.w.detach(), module.cell.u.detach())))
    np.testing.assert_allclose(module(x)[1].detach(), expected[1].detach(), rtol=1e-12)


def test_shapes_and_cost_follow_the_named_length():
    jsonschema.validate(RNN, bp.schema())
    model = bp.load(RNN)
    assert model.shapes()["rnn.1"] == ("batch", "time", 4)
    assert model.shapes()["row"] == ("batch", 3)
    cost = model.cost(batch=2, time=10)
    assert (cost.parameters, cost.flops) == (4 * 7, 10 * 2 * (2 * 4 * 7 + 2 * 4))
    assert "| cell" in str(model)
    assert "in rnn" in model.draw()


def test_the_hash_sees_the_body_and_not_its_names():
    model, text = bp.load(RNN), json.dumps(RNN)
    assert bp.load(model.to_dict()).hash() == model.hash()
    assert bp.load(json.loads(text.replace("cell", "unit"))).hash() == model.hash()
    noise = {"id": "noise", "op": "randn", "options": {"shape": [4]}}

    def noisy(is_inside):
        def change(document, scan, body):
            (body if is_inside else document)["nodes"].append(noise)
            body["outputs"] = ["noise"]

        return bp.load(changed(change))

    others = [
        bp.load(changed(lambda _, scan, __: scan["options"].update(reverse=True))),
        bp.load(changed(lambda _, __, body: body["carries"][0].update(next="h"))),
        noisy(True),
        noisy(False),
    ]
    assert len({x.hash() for x in (model, *others)}) == 5
    inside, outside = (x.build()(ow.ones((1, 3, 3)))[1].numpy() for x in others[2:])
    assert len(np.unique(inside)) == 12
    assert len(np.unique(outside)) == 4


def test_a_length_alone_repeats_a_layer_whose_width_the_carry_settles():
    body = {
        "carries": [{"id": "h", "start": "x", "next": "layer"}],
        "nodes": [{"id": "layer", "op": "linear", "inputs": ["h"], "options": {"bias": False}}],
    }
    nodes = [{"id": "y", "op": "scan", "options": {"length": "n+1"}, "body": body}]
    inputs = {"x": {"shape": ["n", 5]}}
    model = bp.load({"format": 1, "inputs": inputs, "nodes": nodes, "outputs": ["y"]})
    module, x = bp.load(model.to_dict()).build(), normal(2, 5)
    assert_close(module(x), x @ np.linalg.matrix_power(module.layer.weight.numpy().T, 3))
    assert model.cost(n=2).flops == 3 * 2 * 2 * 25


def inner(op, *inputs, **options):
    def change(document, scan, body):
        body["nodes"].append({"id": "extra", "op": op, "inputs": [*inputs], "options": options})
        body["carries"][0]["next"] = "extra"

    return change


REFUSED = {
    "shape": (inner("concat", "h", "h", axis=1), "shape", r"\[batch, 8\].*\[batch, 4\]"),
    "dtype": (inner("astype", "h", dtype="float64"), "dtype", "must keep its dtype"),
    "state": (inner("batch_norm", "h"), "wiring", "inside a scan"),
    "own result": (inner("add", "h", "rnn.0"), "cycle", "feed each other"),
    "escape": (lambda x, *_: x.update(outputs=["cell.0"]), "dangling", "only inside the scan"),
    "inner start": (lambda _, __, x: x["carries"][0].update(start="row"), "dangling", "inside"),
    "lengths": (lambda _, x, __: x["options"].update(length=3), "shape", "one length"),
    "axis": (lambda _, x, __: x["options"].update(axis=3), "shape", "axis"),
    "no body": (lambda _, x, __: x.pop("body"), "format", "a scan has a body"),
    "name": (lambda _, __, x: x["slices"][0].update(id="x"), "duplicate", "'x'"),
}


@pytest.mark.parametrize(("change", "code", "words"), REFUSED.values(), ids=REFUSED)
def test_a_faulty_scan_is_refused(change, code, words):
    with pytest.raises(bp.BlueprintError, match=words) as caught:
        bp.load(changed(change))
    assert caught.value.code == code


def test_deep_nesting_is_refused():
    for depth in (12, 5000):
        node = {"id": "leaf", "op": "relu", "inputs": ["x"]}
        for n in range(depth):
            body = {"nodes": [node], "outputs": [node["id"]]}
            node = {"id": f"s{n}", "op": "scan", "options": {"length": 1}, "body": body}
        with pytest.raises(bp.BlueprintError, match="nested"):
            bp.load(RNN | {"nodes": [node], "outputs": [node["id"]]})


@pytest.mark.parametrize("backend", [bp.NumpyBackend, bp.TorchBackend, bp.JaxBackend])
def test_the_builder_makes_the_same_scan_on_every_backend(backend):
    cell, model = bp.Model(), bp.Model()
    cell |= bp.models.StatefulUpdate(name="cell")(
        input="input", state="h", output=["output", "new"]
    )
    model |= bp.models.Zeros(shape=["batch", 4])(output="start")
    scan = bp.Scan(cell, {"h": "new"}, axis=1, name="rnn")
    model |= scan(input="x", h="start", h_last="last", output="states")
    backend = backend()
    compiled = bp.compile(model, backend, shapes={"x": ["batch", "time", 3]})
    params, x = compiled.randomize_params(), normal(2, 6, 3)
    seed = {"last": backend.array(np.ones((2, 4)))}
    outputs, gradients = compiled.evaluate(params, {"x": backend.array(x)}, seed)
    w, u = (leaf(backend.to_numpy(params[f"rnn.cell.{name}"])) for name in "wu")
    last, states = by_hand(torch.tensor(x), w, u)
    last.sum().backward()
    assert_close(backend.to_numpy(outputs["states"]), states)
    assert_close(backend.to_numpy(gradients["rnn.cell.u"]), u.grad)
    model.declare("x", ["batch", "time", 3])
    assert bp.load(model.to_dict()).hash() == model.hash()


def test_a_recurrent_layer_from_the_registry_takes_any_length(tmp_path):
    registry, gru = LayerRegistry(tmp_path), nn.GRU(3, 4, batch_first=True)
    inputs = {"x": {"shape": ["batch", "time", 3]}}
    registry.register_layer(gru, domain="text", name="gru", inputs=inputs)
    x = ow.randn(2, 13, 3)
    assert_close(registry.import_layer("text:gru")(x)[0], gru(x)[0])
