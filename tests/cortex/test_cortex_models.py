"""Networks, the registry and blending, as Cortex programs reach them."""

import subprocess

import numpy as np
import pytest

from opwright.cortex import CortexError, Interpreter, check

NETWORK = """
seed[3]
let first := create_neuron[2, 2, "tanh", domain: "left"]
let second := create_neuron[input_size: 2, output_size: 2, activation: "linear"]
let model := compose_network[
  layers: [
    create_layer[neurons: [first], domain: "left", name: "front"],
    create_layer[neurons: [second]],
  ],
  global_optimizer: "sgd",
]
let xs := tensor[[1, 2], [3, 4]]
"""


def started(program):
    assert check(NETWORK + program) == []
    cortex = Interpreter()
    cortex.run(NETWORK)
    return cortex


def test_a_step_of_training_matches_numpy():
    step = """
        for [pass in range[0, 1]] {
          model := update_parameters[model, ∇[sum[model.forward[xs]], model.parameters], 0.5]
        }
        model.layers[1].neurons[0].weights
    """
    cortex = started(step)
    w, b, out, _ = (x.numpy().copy() for x in cortex.run("model.parameters[]"))
    hidden = np.tanh(cortex["xs"].numpy() @ w + b)
    expected = out - 0.5 * hidden.T @ np.ones((2, 2))
    np.testing.assert_allclose(cortex.run(step).numpy(), expected, rtol=1e-12, strict=True)


def test_a_parameter_changes_through_the_list_of_them():
    cortex = started("")
    assert cortex.run("model.parameters[1] -= 2; first.bias.tolist[]") == [-2, -2]
    with pytest.raises(CortexError, match="Only a member's tensors"):
        cortex.run("model.parameters[1] := 0")


def test_fit_takes_whole_floats_as_labels():
    program = """
        let before := cross_entropy[model[xs], [1, 0]].item[]
        model.fit[xs, tensor[1, 0], epochs: 1, loss: "cross_entropy"][0]["loss"] - before
    """
    assert abs(started(program).run(program)) < 1e-12


def test_an_activation_written_in_cortex():
    program = """
        func cube[t] | return t ** 3 ^
        register_activation["cortex_cube", cube, replace: true]
        let unit := create_neuron[2, 2, "cortex_cube"]
        unit.weights[:] := eye[2]; unit.bias += 1
        unit[xs].tolist[]
    """
    assert started(program).run(program) == [[8, 27], [64, 125]]


def test_layers_travel_through_a_remote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPWRIGHT_REGISTRY", str(tmp_path / "mine"))
    subprocess.run(["git", "init", "-q", "--bare", "shared.git"], check=True)
    cortex = started("")
    cortex.run('let layer := model.layers[0]; register_layer[layer, version: "1.2.0", author: "A"]')
    found = cortex.run("""[
        validate_layer[layer].passed, search_layers["front"][0].id,
        resolve_layers["left:front"][0].id, show_layer["left:front"].metadata.author,
        export_layer["left:front", "a.zip"], push_layers["shared.git"],
    ]""")
    name = "left:front:1.2.0"
    assert found == [True, name, name, "A", [name], [name]]
    assert cortex.run('open_registry["third"].import_archive["a.zip"]') == [name]
    monkeypatch.setenv("OPWRIGHT_REGISTRY", str(tmp_path / "theirs"))
    with pytest.raises(CortexError, match="no left:front"):
        cortex.run('import_layer["left:front"]')
    assert cortex.run('pull_layers["shared.git"]; [import_layer["left:front"][xs]] == [layer[xs]]')


def test_a_shape_error_in_a_network_points_at_its_call():
    with pytest.raises(CortexError, match="needs 2 features") as caught:
        started("").run("\nprint[model[ones[3]]]")
    assert (caught.value.line, caught.value.column) == (2, 7)


def test_blending_undoes_a_swap_of_hidden_units():
    program = """
        let twin := compose_network[[dense_layer[2, 2, "tanh"], dense_layer[2, 2, "linear"]]]
        twin.parameters[0][:] := first.weights[:, ::-1]
        twin.parameters[2][:] := second.weights[::-1]
        let blend := blend_layers[model, twin, {"adaptation_epochs": 0}, data: [xs, model[xs]]]
        [blend[xs], model[xs], blend.blend_report.validated, analyze_compatibility[model, twin]]
    """
    blended, original, validated, analysis = started(program).run(program)
    np.testing.assert_allclose(blended.numpy(), original.numpy(), rtol=1e-12)
    assert validated and analysis.feature_alignment == pytest.approx(1)


def test_an_architecture_and_a_strategy_written_in_cortex():
    program = """
        seed[0]
        func both[layers, x] | return layers[0][x] + swish[layers[1][x]] ^
        func halfway[job] | return interpolate_layers[job.a, job.b] ^
        register_architecture["cortex_both", both, replace: true]
        register_strategy["cortex_halfway", halfway, replace: true]
        let a := dense_layer[2, 2, "linear"]; let b := dense_layer[2, 2, "linear"]
        let x := tensor[[1, 2], [3, 4]]
        let joined := compose_network[[a, b], architecture_type: "cortex_both"]
        let blend := blend_layers[a, b, strategy: "cortex_halfway"]
        [a[x], b[x], joined[x], blend[x], auto_config[a, b].strategy]
    """
    *outputs, strategy = Interpreter().run(program)
    a, b, joined, blend = (x.numpy() for x in outputs)
    np.testing.assert_allclose(joined, a + b / (1 + np.exp(-b)), rtol=1e-12)
    np.testing.assert_allclose(blend, (a + b) / 2, rtol=1e-12)
    assert strategy == "interpolation"


def test_backward_gives_what_update_parameters_takes():
    program = """
        let out := create_layer[[create_neuron[2, 2, "softmax", "right"]], null, "out", "right"]
        let net := compose_network[[model.layers[0], out]]
        for i in 40 |
          let loss := cross_entropy[net.forward[xs - 2], [1, 0]]
          net.update_parameters[net.backward[loss], 0.2]
        ^
        loss.item[]
    """
    assert started(program).run(program) < 0.01  # Softmax applied twice stops at 0.31.


def test_an_optimizer_written_in_cortex():
    program = """
        let gain := 1
        func start[w] | return {"v": zeros_like[w]} ^
        func rule[w, g, state, settings] |
          let v := settings["beta"] * state["v"] + gain * g
          return [w - settings["lr"] * v, {"v": v}]
        ^
        let Heavy := register_optimizer["mine", rule, start, settings: {"beta": 0}, replace: true]
        let w := zeros[1, requires_grad: true]
        let own := Heavy[[w], lr: 1, beta: 0.5]
        for gain in [1, 2, 4] | update_parameters[own, [ones[1]]] ^

        let unit := dense_layer[1, 1, "linear"]
        let net := compose_network[[unit], "mine", optimizer_options: {"beta": 0.5}]
        for gain in [1, 0] | net.fit[[[0]], [[1]], epochs: 1, learning_rate: 0.1] ^
        [w.item[], unit.parameters[1].item[]]
    """
    cortex = started(program)
    assert cortex.run(program) == pytest.approx([-(1 + 2.5 + 5.25), 0.1 * (2 + 1)])
    with pytest.raises(CortexError, match="unexpected keyword argument 'betta'"):
        cortex.run("Heavy[[w], betta: 1]")
