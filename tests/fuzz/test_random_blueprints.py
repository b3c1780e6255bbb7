"""Compiled values and gradients of random blueprints, against the plain evaluator.

Set OPWRIGHT_TEST_SEEDS to "first:end" for a longer run.
"""

import os
from collections import Counter

import numpy as np
import pytest
from fuzz.random_blueprints import ROUND, RandomBlueprint, disguised

import opwright as ow
from opwright import blueprint

QUICK = range(ROUND)
SEEDS = range(*map(int, os.environ.get("OPWRIGHT_TEST_SEEDS", f"0:{ROUND}").split(":")))
TOLERANCE = 1e-10

KASMINA = """
    linear matmul add multiply divide relu sigmoid tanh gelu swish silu reduce_sum reduce_mean
    reduce_max layer_norm rms_norm reshape view permute transpose concat split convolution_1d
    softmax rotary_pos_embedding fused_add_norm low_rank_matmul top_k group_norm
    telemetry_probe stateful_update dynamic_conv gate_by_metric fourier_transform ifft
"""
WEIGHTS = {
    "linear": ("weight", "bias"),
    "convolution_1d": ("weight", "bias"),
    "layer_norm": ("weight", "bias"),
    "fused_add_norm": ("weight", "bias"),
    "group_norm": ("weight", "bias"),
    "rms_norm": ("weight",),
    "low_rank_matmul": ("a", "b"),
    "stateful_update": ("w", "u"),
}
WEIGHT_OPTIONS = {"out_features", "out_channels", "kernel_size", "rank", "bias"}
SPELLINGS = {
    "reduce_sum": ow.sum,
    "reduce_mean": ow.mean,
    "reduce_max": ow.max,
    "swish": ow.silu,
    "view": ow.reshape,
    "convolution_1d": ow.conv1d,
    "fourier_transform": ow.fft,
    "concat": lambda *parts, axis: ow.concat(parts, axis),
    "split": lambda x, sections, axis: ow.split(x, sections, axis),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "less": lambda a, b: a < b,
    "getitem": lambda x, index: x[..., index[1], slice(*index[2])],
}


def interpret(document, sizes, given):
    """Every value by its reference, from the inputs and weights. It shares no blueprint code."""
    nodes, values = {node["id"]: node for node in document["nodes"]}, dict(given)

    def length(formula):
        if not isinstance(formula, str):
            return formula
        return int(np.prod([sizes.get(x) or int(x) for x in formula.split("*")]))

    def value(ref):
        if not isinstance(ref, str):
            return ref
        if ref not in values:
            run(nodes[ref.partition(".")[0]])
        return values[ref]

    def run(node):
        name, op = node["id"], node["op"]
        options = {key: x for key, x in node["options"].items() if key not in WEIGHT_OPTIONS}
        if "shape" in options:
            options["shape"] = [*map(length, options["shape"])]
        if "start" in options:
            options["start"] = length(options["start"])
        own = {x: given[f"{name}.{x}"] for x in WEIGHTS.get(op, ()) if f"{name}.{x}" in given}
        function = SPELLINGS.get(op) or getattr(ow, op)
        result = function(*map(value, node["inputs"]), **own, **options)
        if isinstance(result, ow.Tensor):
            values[name] = result
        else:
            values.update({f"{name}.{n}": x for n, x in enumerate(result)})

    for ref in document["outputs"]:
        value(ref)
    return values


def results_and_gradients(outputs, cotangents, leaves):
    ow.primitive(lambda ys, ws: sum((y * w).sum() for y, w in zip(ys, ws, strict=True)))(
        outputs, cotangents
    ).backward()
    found = {f"output {n}": y.numpy() for n, y in enumerate(outputs)}
    for name, x in leaves.items():
        found[f"gradient of {name}"] = np.zeros(x.shape) if x.grad is None else x.grad.numpy()
    return found


@pytest.mark.parametrize("seed", SEEDS)
def test_random_blueprint(seed):
    drawn, rng = RandomBlueprint(seed), np.random.default_rng(seed)
    document, sizes = drawn.document, drawn.sizes
    model = blueprint.load(document)
    assert blueprint.load(model.to_dict()).hash() == model.hash(), drawn
    assert blueprint.load(disguised(document, drawn.rng)).hash() == model.hash(), drawn

    # A norm's first weights, ones and zeros, would hide their own absence.
    module = model.build()
    weights = {name: rng.normal(0, 0.5, x.shape) for name, x in module.named_parameters()}
    module.load_state_dict(weights)
    inputs = {x.ref: rng.standard_normal(drawn.real(x.shape)) for x in drawn.inputs}

    with ow.portable():
        leaves = {name: ow.tensor(x).requires_grad_() for name, x in (inputs | weights).items()}
        values = interpret(document, sizes, leaves)
        outputs = [values[ref] for ref in document["outputs"]]
        cotangents = [rng.standard_normal(y.shape) for y in outputs]
        expected = results_and_gradients(outputs, cotangents, leaves)

    solved = model.shapes(**sizes)
    read = {x for node in document["nodes"] for x in node["inputs"] if isinstance(x, str)}
    for ref in {*read, *document["outputs"], *leaves}:
        assert tuple(solved[ref]) == values[ref].shape, f"{ref}\n{drawn}"
    assert all(values[x.ref].shape == drawn.real(x.shape) for x in drawn.values), drawn
    assert model.cost(**sizes).parameters == sum(x.size for x in weights.values()), drawn

    leaves = {name: ow.tensor(x).requires_grad_() for name, x in inputs.items()}
    outputs = module(*leaves.values())
    outputs = outputs if isinstance(outputs, tuple) else [outputs]
    found = results_and_gradients(outputs, cotangents, leaves | dict(module.named_parameters()))
    assert found.keys() == expected.keys()
    for name, exact in expected.items():
        assert (found[name].shape, found[name].dtype) == (exact.shape, np.float64), name
        allowed = TOLERANCE * max(1, np.abs(exact).max())
        assert np.abs(found[name] - exact).max() <= allowed, f"{name}\n{drawn}"


def test_the_quick_sample_has_every_kasmina_primitive_and_way_of_wiring():
    documents = [RandomBlueprint(seed).document for seed in QUICK]
    nodes = [node for document in documents for node in document["nodes"]]
    assert set(KASMINA.split()) <= {node["op"] for node in nodes}
    inputs = [x for node in nodes for x in node["inputs"]]
    assert {type(x) for x in inputs} == {str, int, float, type(None)}
    assert any(str(x).startswith("n") and x.endswith(".1") for x in inputs)
    uses = [Counter(x for node in y["nodes"] for x in node["inputs"]) for y in documents]
    assert any(counts["p0"] > 1 for counts in uses)
