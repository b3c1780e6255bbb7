"""Layers, with PyTorch's names, defaults and weight layouts."""

from opwright.nn import init, utils
from opwright.nn.containers import ModuleList, Sequential
from opwright.nn.layers import GELU, Dropout, Embedding, LayerNorm, Linear, ReLU
from opwright.nn.module import Module, Parameter

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "ReLU",
    "Sequential",
    "init",
    "utils",
]
