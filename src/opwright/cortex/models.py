"""Builtins for networks, the registry and blending, whose packages load on first use."""

import importlib
import inspect
import operator
from typing import Any

import numpy as np

import opwright as ow
from opwright import metrics, nn, optim
from opwright.cortex.conversion import as_indices
from opwright.cortex.native import Builtin, Native
from opwright.cortex.optimizers import register_optimizer
from opwright.cortex.tensors import in_float64
from opwright.cortex.values import kind_of, leaves_of
from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.tensor import Array

_FUNCTIONS = {
    "create_neuron": "networks.Neuron",
    "create_layer": "networks.Layer",
    "dense_layer": "networks.Layer.dense",
    "compose_network": "networks.NeuralNetwork",
    "learning_algorithm": "networks.LearningAlgorithm",
    "register_activation": "networks.register_activation",
    "register_architecture": "networks.register_architecture",
    "load_network": "networks.load",
    "open_registry": "registry.LayerRegistry",
    "analyze_compatibility": "blending.analyze_compatibility",
    "blend_layers": "blending.blend_layers",
    "auto_config": "blending.auto_config",
    "interpolate_layers": "blending.interpolate",
    "register_strategy": "blending.register_strategy",
}
_OF_THE_DEFAULT_REGISTRY = {
    "register_layer": "register_layer",
    "import_layer": "import_layer",
    "validate_layer": "validate_layer",
    "search_layers": "search",
    "show_layer": "show",
    "resolve_layers": "resolve",
    "export_layer": "export",
    "import_archive": "import_archive",
    "push_layers": "push",
    "pull_layers": "pull",
}
NAMES = frozenset(
    {*_FUNCTIONS, *_OF_THE_DEFAULT_REGISTRY, "accuracy", "update_parameters", "register_optimizer"}
)


def builtin(name: str) -> Builtin:
    if name == "update_parameters":
        return Builtin(name, _update_parameters)
    if name == "register_optimizer":
        return Builtin(name, register_optimizer, traceable=False)
    if name == "accuracy":
        return Native(name, _accuracy)
    function = _found(_FUNCTIONS[name]) if name in _FUNCTIONS else _of_the_default_registry(name)
    makes_weights = name in ("create_neuron", "dense_layer")
    return Native(name, in_float64(function) if makes_weights else function, traceable=False)


def _found(path: str) -> Any:
    package, _, attribute = path.partition(".")
    return operator.attrgetter(attribute)(importlib.import_module(f"opwright.{package}"))


def _accuracy(predictions: Array, targets: Array, *, ignore_index: int = -100) -> Any:
    """Whole floats serve as labels, as they do in the losses."""
    if np.shape(predictions) == np.shape(targets):
        predictions = as_indices(predictions)
    labels = as_indices(targets)
    share = metrics.accuracy(predictions, labels, ignore_index=ignore_index)
    # The library's ratio is float32. From the counts again, 9 of 10 is Cortex's own 0.9.
    count = ow.maximum((labels.astype(ow.int64) != ignore_index).sum(), 1).astype(ow.float64)
    return ow.round(share * count) / count


def _of_the_default_registry(name: str) -> Any:
    registry = _found("registry.LayerRegistry")
    method = getattr(registry, _OF_THE_DEFAULT_REGISTRY[name])

    def call(*args: Any, **kwargs: Any) -> Any:
        return method(registry(), *args, **kwargs)

    signature = inspect.signature(method)
    vars(call)["__signature__"] = signature.replace(parameters=[*signature.parameters.values()][1:])
    return call


def _update_parameters(
    target: Any, gradients: Any, learning_rate: Any = None, *, loss: Any = None
) -> Any:
    """One step of a network or of an optimizer, which is given back."""
    if isinstance(target, optim.Optimizer):
        if learning_rate is not None or loss is not None:
            raise ArgumentError("An optimizer takes only gradients. It has its own learning rate.")
        _step(target, leaves_of(gradients))
    elif isinstance(target, nn.Module) and hasattr(target, "update_parameters"):
        step = Native("A network's update_parameters", target.update_parameters, traceable=False)
        step.invoke([gradients, learning_rate], {"loss": loss})
    else:
        raise DTypeError(
            f"update_parameters needs a network or an optimizer, not {kind_of(target)}."
        )
    return target


def _step(optimizer: optim.Optimizer, gradients: list[Any]) -> None:
    parameters = optimizer._parameters()
    if len(gradients) != len(parameters) or not all(
        isinstance(x, ow.Tensor | None) for x in gradients
    ):
        raise ArgumentError(f"This optimizer needs {len(parameters)} gradients, each a tensor.")
    try:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.detach()
        optimizer.step()
    finally:
        optimizer.zero_grad()
