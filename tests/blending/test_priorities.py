"""Settings that favour one source. The sources are the lines y = x and y = -x."""

import numpy as np
import pytest

import opwright as ow
from opwright.blending import AccuracyError, BlendConfig, BlendError, auto_config, blend_layers
from opwright.cortex import Interpreter
from opwright.networks import Layer

X = np.random.default_rng(0).normal(size=(256, 1)).astype(np.float32)
DATA = {"data_a": (X, X), "data_b": (X, -X)}


def line(slope):
    layer = Layer.dense(1, 1, "linear")
    with ow.no_grad():
        layer.neurons[0].weights.fill_(slope)
    return layer


def slope_of(layer):
    return layer.neurons[0].weights.item()


def blended(**settings):
    return blend_layers(line(1), line(-1), **{"blend_type": "interpolation", **DATA, **settings})


def test_blend_type_chooses_the_strategy():
    config = auto_config(
        line(1), line(-1), BlendConfig(strategy="adapter"), blend_type="gradual_transfer", **DATA
    )
    assert (config.strategy, config.blend_type, config.bridges) == ("gradual_transfer",) * 2 + (2,)
    assert auto_config(line(1), line(-1)).blend_type == "interpolation"


def test_preserving_the_source_moves_back_just_far_enough():
    with pytest.raises(AccuracyError):
        blended(adaptation_epochs=0)
    blend = blended(adaptation_epochs=0, preserve_source_accuracy=True)
    # R² falls by (1 - slope)², and 13/16 is the first sixteenth at which that is under 0.05.
    assert slope_of(blend) == blend.blend_report.retreat == 13 / 16
    assert not blend.blend_report.validated


def test_a_source_that_is_not_preserved_is_only_measured():
    blend = blended(transfer_weight=0.95, preserve_source_accuracy=False)
    assert slope_of(blend) == pytest.approx(-0.9) and blend.blend_report.scores["a"].loss > 3
    with pytest.raises(AccuracyError):
        blended(transfer_weight=0.05, adaptation_epochs=0, preserve_source_accuracy=False)


@pytest.mark.parametrize("factor", [0.5, 3])
def test_the_target_counts_so_many_times_in_adaptation(factor):
    settings = {"adaptation_epochs": 12, "learning_rate": 0.01, "max_accuracy_loss": None}
    blend = blended(enhance_target_effectiveness=factor, **settings)
    assert slope_of(blend) == pytest.approx((1 - factor) / (1 + factor), abs=0.06)  # Least squares.


def test_cortex_gives_the_stops_of_a_gradual_transfer():
    blend = Interpreter({"a": line(1), "b": line(-1), "x": X}).run("""blend_layers[a, b, {
        "blend_type": "gradual_transfer", "interpolation_weights": [0.9, 0.6, 0.25],
        "adaptation_epochs": 1, "learning_rate": 1e-9, "max_accuracy_loss": 9,
        "preserve_source_accuracy": true, "enhance_target_effectiveness": 2,
    }, data_a: [x, x], data_b: [x, -x]]""")
    path = [*blend.blend_report.bridges, blend]
    assert list(map(slope_of, path)) == pytest.approx([0.8, 0.2, -0.5], abs=1e-5)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("makes strategy 'interpolation'", {"strategy": "adapter"}),
        ("needs data or data_a", {"preserve_source_accuracy": True, "data_a": None}),
        (
            "needs a max_accuracy_loss",
            {"preserve_source_accuracy": True, "max_accuracy_loss": None},
        ),
        ("needs data_a, data_b", {"enhance_target_effectiveness": 2, "data_b": None}),
        ("must fall", {"interpolation_weights": [0.2, 0.5]}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(message, settings):
    with pytest.raises(BlendError, match=message):
        blended(**settings)
