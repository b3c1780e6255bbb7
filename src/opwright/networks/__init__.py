"""Neurons, layers and networks that carry their own metadata and ways to learn."""

from opwright.networks.algorithm import LearningAlgorithm, MetaLearning, register_optimizer
from opwright.networks.architectures import register_architecture
from opwright.networks.layer import Layer
from opwright.networks.loading import from_config, load
from opwright.networks.network import NeuralNetwork
from opwright.networks.neuron import Neuron, register_activation

__all__ = [
    "Layer",
    "LearningAlgorithm",
    "MetaLearning",
    "NeuralNetwork",
    "Neuron",
    "from_config",
    "load",
    "register_activation",
    "register_architecture",
    "register_optimizer",
]
