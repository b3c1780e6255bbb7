"""`NeuralNetwork`: layers, the way that they connect, and their training."""

import warnings
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Self

import opwright as ow
from opwright.data import DataLoader
from opwright.errors import ArgumentError, DTypeError, GradientError, ShapeError
from opwright.networks import fitting
from opwright.networks.algorithm import MetaLearning, check_optimizer
from opwright.networks.architectures import (
    BUILT_IN,
    Attention,
    Graph,
    input_names,
    layout,
    made_architecture,
)
from opwright.networks.configs import NetworkConfig
from opwright.networks.gradients import finite_loss, matched
from opwright.networks.layer import Layer
from opwright.networks.learner import Learner, Schedules
from opwright.networks.losses import Loss, objective
from opwright.networks.part import Part, float_dtype, members
from opwright.networks.specs import by_name, check_inputs, check_possible, checked_specs, listed
from opwright.networks.values import Amount, Count, Options, checked, plain
from opwright.signals import uninterrupted
from opwright.train import Trainer

_VALIDATION = ("forward_backward", "gradients")
_COMPLIANCE = {
    "general": (),
    "audited": (*_VALIDATION, "deterministic", "documented"),
    "regulated": (*_VALIDATION, "deterministic", "documented", "input_specs"),
}


class NeuralNetwork(Part):
    """What a layer's learning algorithm sets wins over `global_optimizer` and the given rate."""

    _config_type = NetworkConfig

    def __init__(
        self,
        layers: Iterable[Layer],
        global_optimizer: str = "adam",
        architecture_type: str = "sequential",
        *,
        meta_learning: MetaLearning | Mapping[str, Any] | bool | None = None,
        input_specs: Mapping[str, Any] | None = None,
        validation_required: bool = False,
        compliance_level: str = "general",
        optimizer_options: Mapping[str, Any] | None = None,
        architecture_options: Mapping[str, Any] | None = None,
        dtype: Any = None,
    ) -> None:
        self.layers = members("A network", layers, Layer, dtype)
        self.global_optimizer = global_optimizer
        self.optimizer_options = checked("optimizer_options", optimizer_options or {}, Options)
        check_optimizer(global_optimizer, self.optimizer_options)
        if isinstance(meta_learning, bool):
            meta_learning = MetaLearning() if meta_learning else None
        self.meta_learning = checked("meta_learning", meta_learning, MetaLearning | None)
        self.validation_required = checked("validation_required", validation_required, bool)
        self.compliance_level = checked("compliance_level", compliance_level, str)
        self.required_checks()
        options = checked("architecture_options", architecture_options or {}, Options)
        self._architecture_type, self._architecture_options = architecture_type, options
        self.architecture = made_architecture(architecture_type, list(self.layers), options)
        self._layout = layout(self.architecture, list(self.layers))
        self.input_specs = checked_specs(input_specs or {})
        if self._is_built_in:
            check_possible(self.input_specs, self._usual_inputs(), architecture_type)
        first = next(self.parameters())
        self.to(first.device, first.dtype if dtype is None else float_dtype(dtype))
        self.reset_training()

    @classmethod
    def _arguments(cls, config: Any) -> dict[str, Any]:
        layers = [Layer._built(x) for x in config.layers]
        return super()._arguments(config) | {
            "layers": layers,
            "input_specs": by_name(config.input_specs),
        }

    def _fields(self) -> dict[str, Any]:
        self._check_layout()
        return super()._fields() | {"input_specs": listed(self.input_specs)}

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts to learn afresh, since a compiled step holds the original's tensors."""
        return vars(self) | {"_learning": None, "_trainer": None}

    @property
    def architecture_type(self) -> str:
        """The name of the way in which the layers connect. It cannot be changed."""
        return self._architecture_type

    @property
    def architecture_options(self) -> Mapping[str, Any]:
        """A read-only view of the options that the architecture was made with."""
        return MappingProxyType(self._architecture_options)

    def _check_layout(self) -> None:
        """Otherwise a file would hold another function than the one that was trained."""
        if layout(self.architecture, list(self.layers)) != self._layout:
            raise ShapeError(
                f"The layers no longer fit what this {self.architecture_type} network was made "
                "for. Make a new NeuralNetwork of them."
            )

    @property
    def input_size(self) -> int:
        return int(self.layers[0].input_size)

    @property
    def output_size(self) -> int:
        """That of the last layer."""
        return int(self.layers[-1].output_size)

    @property
    def input_names(self) -> tuple[str, ...]:
        """Of the inputs that a call needs, in order: as declared, or as the architecture has it."""
        own = input_names(self.architecture.forward) or ("x",)
        return (*self.input_specs, *own[len(self.input_specs) :])

    @property
    def _is_built_in(self) -> bool:
        return self.architecture_type in BUILT_IN

    def forward(self, *inputs: Any) -> Any:
        return self._through(list(self.layers), inputs)

    def _through(self, layers: list[Any], inputs: tuple[Any, ...]) -> Any:
        self._check_layout()
        if self._is_built_in and len(inputs) != len(names := self.input_names):
            raise DTypeError(
                f"The network takes {' and '.join(names)}, but got {len(inputs)} inputs."
            )
        check_inputs(self.input_specs, inputs)
        return self.architecture(layers, *inputs)

    def extra_repr(self) -> str:
        """What printing shows between its brackets."""
        return f"{self.global_optimizer!r}, {self.architecture_type!r}"

    # Publishing

    def _usual_inputs(self) -> list[dict[str, Any]]:
        leading = ["batch", "time"] if isinstance(self.architecture, Attention) else ["batch"]
        if isinstance(self.architecture, Graph):
            features = {"shape": ["nodes", self.input_size], "dtype": self.dtype.name}
            return [features, {"shape": [2, "edges"], "dtype": "int64"}]
        return [{"shape": [*leading, self.input_size], "dtype": self.dtype.name}]

    def example_inputs(self) -> dict[str, dict[str, Any]]:
        usual, inputs = self._usual_inputs(), {}
        for n, name in enumerate(self.input_names):
            declared = {k: x for k, x in self.input_specs.get(name, {}).items() if x is not None}
            inputs[name] = plain(
                (usual[n] if n < len(usual) else {"dtype": self.dtype.name}) | declared
            )
            if "shape" not in inputs[name]:
                raise ArgumentError(f"The shape of {name!r} is unknown. Declare it in input_specs.")
        return inputs

    def required_checks(self) -> tuple[str, ...]:
        if self.compliance_level not in _COMPLIANCE:
            raise ArgumentError(
                f"compliance_level is {' or '.join(_COMPLIANCE)}, not {self.compliance_level!r}."
            )
        asked = _VALIDATION if self.validation_required else ()
        return (*super().required_checks(), *(_COMPLIANCE[self.compliance_level] or asked))

    # Training

    def reset_training(self) -> None:
        """Forgets the optimizers' state, the schedules' places and which layers have stopped."""
        self._learning: tuple[Any, Learner] | None = None
        self._trainer: tuple[Any, Trainer] | None = None

    def _learner(self, learning_rate: float | None) -> Learner:
        rate = checked("learning_rate", learning_rate, Amount | None)
        fallback, layers = (self.global_optimizer, self.optimizer_options), list(self.layers)
        basis = (
            plain([fallback, [x.learning_algorithm for x in layers]]),
            [neuron.domain for layer in layers for neuron in layer.neurons],
            [(id(x), x.dtype) for x in self.parameters()],
        )
        if self._learning is None or self._learning[0] != basis:
            self._learning, self._trainer = (basis, Learner(self, layers, fallback)), None
        self._learning[1].set_rate(rate)
        return self._learning[1]

    def backward(self, loss: Any, *, retain_graph: bool = False) -> list[ow.Tensor | None]:
        """The gradients of `loss`, as `update_parameters` takes them. None for an unused parameter.

        The parameters' `.grad` stays as it is.
        """
        if not hasattr(loss, "backward"):
            raise DTypeError(f"backward needs the loss as a tensor, not {type(loss).__name__}.")
        weights = list(self.parameters())
        earlier = [x.grad for x in weights]
        try:
            self.zero_grad()
            loss.backward(retain_graph=retain_graph)
            gradients = [x.grad for x in weights]
        finally:
            for weight, gradient in zip(weights, earlier, strict=True):
                weight.grad = gradient
        if all(x is None for x in gradients):
            raise GradientError("This loss was not computed from the network's parameters.")
        return gradients

    @uninterrupted()
    def update_parameters(
        self, gradients: Any, learning_rate: float | None = None, *, loss: Any = None
    ) -> Self:
        """One step, from gradients in the order of `parameters()`, or by name.

        `loss` is the one that gave them. Early stopping and plateau schedules watch it.
        """
        pairs, learner = matched(self, gradients), self._learner(learning_rate)
        if learner.has_stopped:
            message = "Every layer has stopped early, so nothing changes until reset_training()."
            warnings.warn(message, stacklevel=2)
        elif loss is not None:
            learner.observe(finite_loss(loss))
        elif learner.needs_loss:
            message = "Early stopping and plateau schedules need update_parameters(..., loss=)."
            warnings.warn(message, stacklevel=2)
        try:
            for weight, gradient in pairs:
                weight.grad = gradient
            learner.step()
        finally:
            self.zero_grad()
        learner.advance_schedules()
        return self

    def fit(
        self,
        inputs: Any,
        targets: Any = None,
        *,
        epochs: int = 10,
        learning_rate: float | None = None,
        batch_size: int | None = None,
        loss: str | Loss | None = None,
        validation: Any = None,
        shuffle: bool = True,
    ) -> list[dict[str, Any]]:
        """Trains with a compiled step, and returns a record for each epoch.

        `inputs` is an array, a tuple of them, or a `DataLoader` that has the targets too. With
        `meta_learning`, it may be a dictionary that gives each domain's `(inputs, targets)`.
        """
        count, size = (
            checked("epochs", epochs, Count),
            checked("batch_size", batch_size, Count | None),
        )
        batcher = fitting.Batcher(self.dtype, size, shuffle, isinstance(self.architecture, Graph))
        if validation is not None:
            validation = batcher.loader("validation data", validation, trains=False)
        learner = self._learner(learning_rate)
        is_plain = self._is_built_in and type(self).forward is NeuralNetwork.forward
        model, measure = objective(self, loss, is_plain)
        # A trace fixes what it reads from Python, such as an activation's settings.
        basis = (type(model), measure, self.to_config())
        if self._trainer is None or self._trainer[0] != basis:
            self._trainer = basis, Trainer(model, learner, measure, scheduler=Schedules(learner))
        trainer = self._trainer[1]
        if isinstance(inputs, Mapping | DataLoader) and targets is not None:
            raise ArgumentError("A DataLoader or a dictionary of domains holds its own targets.")
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, DataLoader) else (inputs, targets)
            loader = batcher.loader("training data", given)
            batcher.check_size([loader])
            loop, is_one_step = fitting.plain_epochs(trainer, loader), len(loader) == 1
        elif self.meta_learning is None or not inputs:
            raise ArgumentError(
                "Training across domains needs meta_learning, and a domain or more."
            )
        else:
            domains = {k: batcher.loader(f"data of {k!r}", x) for k, x in inputs.items()}
            batcher.check_size(domains.values())
            loop = fitting.reptile_rounds(trainer, learner, domains, self.meta_learning)
            is_one_step = False
        return fitting.run_epochs(loop, count, trainer, learner, validation, is_one_step)
