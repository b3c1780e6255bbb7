"""`Layer`: neurons side by side."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any, Self

import opwright as ow
from opwright.errors import ArgumentError, ShapeError
from opwright.networks.algorithm import LearningAlgorithm
from opwright.networks.configs import LayerConfig
from opwright.networks.neuron import Neuron
from opwright.networks.part import Part, float_dtype, members
from opwright.networks.values import Name, Names, checked, checked_version

_API_VERSIONS = ("cortex.v1.0",)


class Layer(Part):
    """Its neurons all see the same input, and their outputs are joined on the last axis."""

    _config_type = LayerConfig

    def __init__(
        self,
        neurons: Iterable[Neuron],
        learning_algorithm: LearningAlgorithm | Mapping[str, Any] | None = None,
        name: str = "layer",
        domain: str = "general",
        *,
        capabilities: Sequence[str] = (),
        version: str = "1.0.0",
        dependencies: Sequence[str] = (),
        api_version: str = _API_VERSIONS[-1],
        dtype: Any = None,
    ) -> None:
        if api_version not in _API_VERSIONS:
            raise ArgumentError(
                f"The layer {name!r} is written for the API {api_version!r}, and this release has "
                f"{', '.join(_API_VERSIONS)}."
            )
        self.neurons = members("A layer", neurons, Neuron, dtype)
        if len(sizes := {x.input_size for x in self.neurons}) > 1:
            raise ShapeError(f"A layer's neurons need one input_size, not {sorted(sizes)}.")
        self.learning_algorithm = learning_algorithm
        self.name, self.domain = checked("name", name, Name), checked("domain", domain, Name)
        self.capabilities: tuple[str, ...] = checked("capabilities", capabilities, Names)
        self.dependencies: tuple[str, ...] = checked("dependencies", dependencies, Names)
        self.version, self.api_version = checked_version(version), api_version
        if dtype is not None:
            self.to(dtype=float_dtype(dtype))

    @classmethod
    def dense(
        cls,
        input_size: int,
        output_size: int,
        activation: str = "relu",
        learning_algorithm: LearningAlgorithm | Mapping[str, Any] | None = None,
        *,
        author: str = "",
        custom_params: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Self:
        """A layer of one neuron, which shares the layer's domain and version."""
        shared = {x: settings[x] for x in ("domain", "version", "dtype") if x in settings}
        neuron = Neuron(
            input_size,
            output_size,
            activation,
            author=author,
            custom_params=custom_params,
            **shared,
        )
        return cls([neuron], learning_algorithm, **settings)

    @classmethod
    def _arguments(cls, config: Any) -> dict[str, Any]:
        return super()._arguments(config) | {"neurons": [Neuron._built(x) for x in config.neurons]}

    @property
    def learning_algorithm(self) -> LearningAlgorithm:
        """It may be assigned, also as a mapping. The network's optimizers then start afresh."""
        return self._algorithm

    @learning_algorithm.setter
    def learning_algorithm(self, given: LearningAlgorithm | Mapping[str, Any] | None) -> None:
        self._algorithm: LearningAlgorithm = checked(
            "learning_algorithm", given or {}, LearningAlgorithm
        )

    @property
    def input_size(self) -> int:
        return int(self.neurons[0].input_size)

    @property
    def output_size(self) -> int:
        """That of all its neurons together."""
        return sum(x.output_size for x in self.neurons)

    def _sums(self, x: Any) -> Any:
        self._check_features(f"the layer {self.name!r}", x)
        if self.learning_algorithm.dropout:
            x = ow.dropout(x, self.learning_algorithm.dropout, self.training)
        weights, biases = [n.weights for n in self.neurons], [n.bias for n in self.neurons]
        return x @ _joined(weights) + _joined(biases)

    def _logits(self, x: Any) -> Any:
        """Of a layer that is one softmax."""
        return self._sums(x) / self.neurons[0].custom_params.get("temperature", 1)

    def forward(self, x: Any) -> Any:
        sums, neurons = self._sums(x), list(self.neurons)
        runs = [list(run) for _, run in groupby(neurons, Neuron._activation_key)]
        ends = list(accumulate(sum(n.output_size for n in run) for run in runs))
        parts = ow.split(sums, ends[:-1], axis=-1) if len(runs) > 1 else [sums]
        return _joined([run[0]._activate(part) for run, part in zip(runs, parts, strict=True)])

    def _gives_probabilities(self) -> bool:
        return [x.activation for x in self.neurons] == ["softmax"]

    def extra_repr(self) -> str:
        """What printing shows between its brackets."""
        return f"name={self.name!r}, domain={self.domain!r}, version={self.version!r}"


def _joined(arrays: list[Any]) -> Any:
    return ow.concat(arrays, axis=-1) if len(arrays) > 1 else arrays[0]
