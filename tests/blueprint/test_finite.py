"""A blueprint is refused as not finite only if running it, unchecked, shows that it is not."""

import random

import numpy as np
import pytest
from helpers import normal

import opwright as ow
from opwright import blueprint as bp
from opwright.blueprint.builder import model as models
from opwright.blueprint.shapes.certainties import _reshaped

MASK = ("top_k", {"k": 2})
LINEAR = ("linear", {"out_features": 6})
TURN = ("permute", {"axes": [0, 2, 1]})


def chain(*layers, batch="batch"):
    nodes = [
        {"id": f"n{n}", "op": op, "inputs": [f"n{n - 1}" if n else "x"], "options": options}
        for n, (op, options) in enumerate((x, {}) if isinstance(x, str) else x for x in layers)
    ]
    inputs = {"x": {"shape": [batch, 6, 6]}}
    return {"format": 1, "inputs": inputs, "nodes": nodes, "outputs": [nodes[-1]["id"]]}


def computed(document):
    return bp.load(document).build()(ow.tensor(normal(2, 6, 6))).numpy()


def unchecked(document, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(models, "check_finite", lambda solution: None)
        return computed(document)


REFUSED = {
    "linear": [MASK, LINEAR],
    "layer_norm": [MASK, "layer_norm"],
    "scaled and flattened": [
        MASK,
        ("multiply", {"x2": 2}),
        ("reshape", {"shape": [-1, 36]}),
        LINEAR,
    ],
    "another axis, later": [MASK, TURN, LINEAR, ("mean", {"axis": 1})],
    "convolution": [MASK, TURN, ("conv1d", {"out_channels": 2, "kernel_size": 3, "padding": 1})],
    "log_softmax": [MASK, "log_softmax", LINEAR],
    "sin": [MASK, "sin"],
    "by zero": [("divide", {"x2": 0})],
    "log of zeros": ["zeros_like", "log"],
}
ACCEPTED = {
    "the mask itself": [MASK],
    "all kept": [("top_k", {"k": 6}), LINEAR],
    "softmax": [MASK, "softmax", LINEAR],
    "relu": [MASK, "relu", LINEAR],
    "max": [MASK, ("max", {"axis": -1}), LINEAR],
    "logsumexp": [MASK, ("logsumexp", {"axis": -1}), LINEAR],
    "clip": [MASK, ("clip", {"min": -9}), LINEAR],
    "cut": [MASK, ("getitem", {"index": ["...", [0, 1, None]]}), LINEAR],
}


@pytest.mark.parametrize("layers", REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_finite_is_refused(layers, monkeypatch):
    with pytest.raises(bp.BlueprintError, match=r"node 'n\d'") as caught:
        bp.load(chain(*layers))
    assert caught.value.code == "nonfinite"
    is_finite = np.isfinite(unchecked(chain(*layers), monkeypatch))
    assert not (is_finite.all() if "always has" in caught.value.message else is_finite.any())


@pytest.mark.parametrize("layers", ACCEPTED.values(), ids=ACCEPTED)
def test_a_mask_that_is_used_as_one_is_accepted(layers):
    assert np.isfinite(computed(chain(*layers))).any()


def test_the_builder_refuses_it_too():
    model = bp.Model()
    model += bp.models.TopK(2)(input="x")
    model += bp.models.Linear(3)
    with pytest.raises(bp.BlueprintError, match=r"'linear_0'.*'top_k_0'"):
        bp.compile(model, bp.NumpyBackend(), shapes={"x": ["batch", 6]})


def test_a_reshape_keeps_a_masked_element_in_every_line():
    rng = random.Random(0)
    shapes = [(24,), (2, 12), (4, 6), (6, 4), (2, 3, 4), (3, 8), (4, 1, 3, 2), (12, 2), (2, 2, 6)]
    for before in shapes:
        for axis in (n for n, length in enumerate(before) if length > 1):
            for after in shapes:
                axes = tuple(_reshaped(frozenset({axis}), before, after))
                for _ in range(8):
                    x = np.random.default_rng(rng.getrandbits(32)).random(before)
                    assert (x == x.min(axis, keepdims=True)).reshape(after).any(axes).all()
