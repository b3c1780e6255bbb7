"""Neurons, layers and networks from data that nobody vouches for."""

import os
from typing import Any, cast

import opwright as ow
from opwright import storage
from opwright.networks import configs
from opwright.networks.layer import Layer
from opwright.networks.network import NeuralNetwork
from opwright.networks.neuron import Neuron
from opwright.networks.part import built, restored

_Loaded = Neuron | Layer | NeuralNetwork


def from_config(config: Any) -> _Loaded:
    """What `to_config` described, with fresh weights."""
    return cast(_Loaded, built(configs.parsed(config)))


def load(path: str | os.PathLike[str]) -> _Loaded:
    """What `save` stored, in evaluation mode. It leaves the random stream where it is."""
    saved = ow.load(path)
    with storage.reading(path):
        return cast(_Loaded, restored(saved).eval())
