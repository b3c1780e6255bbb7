"""Neurons, layers and networks as data, and the limits on data from elsewhere."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from opwright.errors import ArgumentError
from opwright.networks.algorithm import LearningAlgorithm, MetaLearning
from opwright.networks.architectures import most_extra_parameters
from opwright.networks.specs import Float, ListedSpecs
from opwright.networks.values import Count, Name, Names, Options, Text, checked

FORMAT = 1
MOST_LAYERS = 256
MOST_NEURONS = 16_384
MOST_PARAMETERS = 2**28


class _Config(Struct, tag_field="kind", forbid_unknown_fields=True):
    pass


class NeuronConfig(_Config, tag="neuron"):
    input_size: Count
    output_size: Count
    activation: Name
    domain: Name
    version: Name
    author: Text
    custom_params: Options
    dtype: Float


class LayerConfig(_Config, tag="layer"):
    neurons: Annotated[list[NeuronConfig], Meta(min_length=1)]
    learning_algorithm: LearningAlgorithm
    name: Name
    domain: Name
    capabilities: Names
    version: Name
    dependencies: Names
    api_version: Name


class NetworkConfig(_Config, tag="network"):
    layers: Annotated[list[LayerConfig], Meta(min_length=1, max_length=MOST_LAYERS)]
    global_optimizer: Name
    architecture_type: Name
    meta_learning: MetaLearning | None
    input_specs: ListedSpecs
    validation_required: bool
    compliance_level: Literal["general", "audited", "regulated"]
    optimizer_options: Options
    architecture_options: Options


Config = NeuronConfig | LayerConfig | NetworkConfig


def parsed(data: Any) -> Config:
    """Checks the types and the sizes, before any weight takes memory."""
    if not isinstance(data, dict):
        raise ArgumentError(f"A config is a dictionary, not {type(data).__name__}.")
    if type(found := data.get("format")) is not int or found != FORMAT:
        shown = found if isinstance(found, int) and abs(found) < 2**31 else "unknown"
        raise ArgumentError(f"The config's format is {shown}, and this release reads {FORMAT}.")
    config: Config = checked("config", {k: x for k, x in data.items() if k != "format"}, Config)
    parameters = _neuron_parameters(config)
    if isinstance(config, NetworkConfig):
        widths = [
            (x.neurons[0].input_size, sum(neuron.output_size for neuron in x.neurons))
            for x in config.layers
        ]
        parameters += most_extra_parameters(config.architecture_type, widths)
    for what, count, most in (
        ("neurons", len(_neurons(config)), MOST_NEURONS),
        ("parameters", parameters, MOST_PARAMETERS),
    ):
        if count > most:
            raise ArgumentError(f"The config has {count:,} {what}, and the limit is {most:,}.")
    return config


def check_filled(config: Config, weights: Mapping[str, Any]) -> None:
    """Before it is built, so that a small file cannot ask for much memory."""
    if (held := sum(x.size for x in weights.values())) < (needed := _neuron_parameters(config)):
        raise ArgumentError(f"Its neurons need {needed:,} weights, but it holds {held:,}.")


def _neuron_parameters(config: Config) -> int:
    return sum((x.input_size + 1) * x.output_size for x in _neurons(config))


def _neurons(config: Config) -> list[NeuronConfig]:
    if isinstance(config, NetworkConfig):
        return [neuron for layer in config.layers for neuron in layer.neurons]
    return config.neurons if isinstance(config, LayerConfig) else [config]
