"""A layer or a network as data, so that work on it cannot reach the original."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright import networks
from opwright.blending.errors import BlendError
from opwright.networks import Layer, NeuralNetwork
from opwright.networks.random_stream import keeping_the_random_stream
from opwright.networks.specs import is_float

Array = NDArray[Any]
Config = dict[str, Any]
Model = Layer | NeuralNetwork


def as_array(x: ow.Tensor) -> Array:
    """A copy, with floats in float64."""
    return np.array(x.detach().to("cpu").numpy(), np.float64 if is_float(x) else None)


@dataclass(frozen=True)
class Draft:
    """Layer n has the tensors `weights.n` and `bias.n`, in which its neurons are joined."""

    config: Config
    tensors: dict[str, Array]

    @classmethod
    def of(cls, model: Any, what: str) -> "Draft":
        if not isinstance(model, Layer | NeuralNetwork):
            raise BlendError(
                f"{what} must be a Layer or a NeuralNetwork, not {type(model).__name__}."
            )
        state = {name: as_array(x) for name, x in model.state_dict().items()}
        for name, _ in model.named_parameters():
            if not np.isfinite(state[name]).all():
                raise BlendError(f"{what} has values in {name!r} that are not finite.")
        draft = cls(model.to_config(), state)
        for joined, names, _ in draft._neuron_tensors():
            state[joined] = np.concatenate([state.pop(x) for x in names], -1)
        return draft

    def _neuron_tensors(self) -> Iterator[tuple[str, list[str], list[int]]]:
        for n, layer in enumerate(self.layers):
            prefix = f"layers.{n}." if self.is_network else ""
            sizes = [x["output_size"] for x in layer["neurons"]]
            for part in ("weights", "bias"):
                names = [f"{prefix}neurons.{k}.{part}" for k in range(len(sizes))]
                yield f"{part}.{n}", names, sizes

    def built(self) -> Any:
        """A new model on the CPU, in evaluation mode."""
        state = dict(self.tensors)
        for joined, names, sizes in self._neuron_tensors():
            parts = np.split(state.pop(joined), np.cumsum(sizes)[:-1], -1)
            state.update(zip(names, parts, strict=True))
        with keeping_the_random_stream():
            model = networks.from_config(self.config)
        model.load_state_dict(
            {name: state[name].astype(x.dtype, "C") for name, x in model.state_dict().items()}
        )
        return model.eval()

    @cached_property
    def model(self) -> Any:
        """Shared by all that measure this draft, so it is never trained."""
        return self.built()

    @property
    def is_network(self) -> bool:
        return "layers" in self.config

    @property
    def layers(self) -> list[Config]:
        return list(self.config["layers"]) if self.is_network else [self.config]

    def with_layers(self, layers: list[Config]) -> Config:
        return self.config | {"layers": layers} if self.is_network else layers[0]

    @property
    def architecture(self) -> str:
        return str(self.config.get("architecture_type", "sequential"))

    @property
    def dtype(self) -> str:
        return str(self.layers[0]["neurons"][0]["dtype"])

    @property
    def input_size(self) -> int:
        return len(self.tensors["weights.0"])

    @property
    def output_size(self) -> int:
        return len(self.tensors[f"bias.{len(self.layers) - 1}"])
