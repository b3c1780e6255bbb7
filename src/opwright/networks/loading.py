"""Neurons, layers and networks from data that nobody vouches for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import opwright as ow
from opwright import storage
from opwright.errors import ArgumentError
from opwright.networks import configs
from opwright.networks.layer import Layer
from opwright.networks.network import NeuralNetwork
from opwright.networks.neuron import Neuron

_Loaded = Neuron | Layer | NeuralNetwork
_CLASSES: dict[type, type[_Loaded]] = {x._config_type: x for x in (Neuron, Layer, NeuralNetwork)}


def from_config(config: Any) -> _Loaded:
    """What `to_config` described, with fresh weights."""
    parsed = configs.parsed(config)
    return _CLASSES[type(parsed)]._built(parsed)


def load(path: str | os.PathLike[str]) -> _Loaded:
    """What `save` stored, in evaluation mode. It leaves the random stream where it is."""
    saved = ow.load(path)
    with storage.reading(path):
        return restored(saved).eval()


@contextmanager
def keeping_the_random_stream() -> Iterator[None]:
    """A seeded program draws the same numbers with or without the block."""
    place = ow.get_rng_state()
    try:
        yield
    finally:
        ow.set_rng_state(place)


@keeping_the_random_stream()
def restored(saved: Any) -> _Loaded:
    if not isinstance(saved, dict) or saved.keys() != {"config", "weights"}:
        raise ArgumentError("It is not a saved neuron, layer or network.")
    config, weights = configs.parsed(saved["config"]), saved["weights"]
    if not isinstance(weights, dict) or not all(
        isinstance(name, str) and isinstance(x, ow.Tensor) for name, x in weights.items()
    ):
        raise ArgumentError("Its weights are not tensors by name.")
    configs.check_filled(config, weights)
    part = _CLASSES[type(config)]._built(config)
    for name, own in part.state_dict().items():
        if name in weights and weights[name].dtype != own.dtype:
            raise ArgumentError(f"'{name}' needs dtype {own.dtype}, not {weights[name].dtype}.")
    part.load_state_dict(weights)
    return part
