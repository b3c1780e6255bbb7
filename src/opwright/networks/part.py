"""What neurons, layers and networks share."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

import opwright as ow
from opwright import nn
from opwright.errors import ArgumentError, DTypeError, ShapeError
from opwright.networks import configs
from opwright.networks.random_stream import keeping_the_random_stream
from opwright.networks.specs import check_array
from opwright.networks.values import plain

_CLASSES: dict[type, type["Part"]] = {}
"""The class that loads each type of config: the first to declare it, so never a user's subclass."""


class Part(nn.Module):
    """Each field of `_config_type` is an attribute, and an argument of the constructor."""

    _config_type: ClassVar[type[configs.Config]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_config_type" in vars(cls):
            _CLASSES.setdefault(cls._config_type, cls)

    @property
    def input_size(self) -> int:
        """The length that the input's last axis must have."""
        raise NotImplementedError

    @property
    def dtype(self) -> Any:
        """That of the weights."""
        return next(self.parameters()).dtype

    def example_inputs(self) -> dict[str, dict[str, Any]]:
        """The inputs, in the form that `blueprint.from_module` takes."""
        return {"x": {"shape": ["batch", self.input_size], "dtype": self.dtype.name}}

    def required_checks(self) -> tuple[str, ...]:
        """The names of the checks that publishing demands."""
        return ("structure", "metadata")

    def to_config(self) -> dict[str, Any]:
        """Everything but the weights, as JSON data."""
        config: dict[str, Any] = plain({"format": configs.FORMAT} | self._fields())
        return config

    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"kind": self._config_type.__struct_config__.tag}
        for name in self._config_type.__struct_fields__:
            value = self.dtype.name if name == "dtype" else getattr(self, name)
            fields[name] = [x._fields() for x in value] if name in ("neurons", "layers") else value
        return fields

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """With fresh weights. The data is checked, and can only name code that is registered."""
        parsed = configs.parsed(config)
        if not isinstance(parsed, cls._config_type):
            raise ArgumentError(f"The config is of a {config['kind']}, not of a {cls.__name__}.")
        return cls._built(parsed)

    @classmethod
    def _built(cls, config: Any) -> Self:
        return cls(**cls._arguments(config))

    @classmethod
    def _arguments(cls, config: Any) -> dict[str, Any]:
        return msgspec.structs.asdict(config)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the config and the weights, for `networks.load`."""
        contents = {"config": self.to_config(), "weights": self.state_dict()}
        try:
            restored(contents)  # A file that cannot be loaded must not replace one that can.
        except ow.Error as error:
            raise ArgumentError(
                f"Cannot save {path}, as it would not load: {error.message}"
            ) from None
        ow.save(contents, path)

    def _check_features(self, owner: str, x: Any) -> None:
        check_array(f"The input of {owner}", x)
        if tuple(x.shape[-1:]) != (self.input_size,):
            raise ShapeError(
                f"The input of {owner} needs {self.input_size} features on its last axis, but has "
                f"shape {tuple(x.shape)}."
            )


def built(config: configs.Config) -> Part:
    return _CLASSES[type(config)]._built(config)


@keeping_the_random_stream()
def restored(saved: Any) -> Part:
    if not isinstance(saved, dict) or saved.keys() != {"config", "weights"}:
        raise ArgumentError("It is not a saved neuron, layer or network.")
    config, weights = configs.parsed(saved["config"]), saved["weights"]
    if not isinstance(weights, dict) or not all(
        isinstance(name, str) and isinstance(x, ow.Tensor) for name, x in weights.items()
    ):
        raise ArgumentError("Its weights are not tensors by name.")
    configs.check_filled(config, weights)
    part = built(config)
    for name, own in part.state_dict().items():
        if name in weights and weights[name].dtype != own.dtype:
            raise ArgumentError(f"'{name}' needs dtype {own.dtype}, not {weights[name].dtype}.")
    part.load_state_dict(weights)
    return part


def float_dtype(dtype: Any) -> Any:
    choices = (ow.float16, ow.bfloat16, ow.float32, ow.float64)
    try:
        found = np.dtype(ow.float32 if dtype is None else dtype)
    except TypeError:
        found = None
    if found is None or found not in choices:
        raise DTypeError(f"Weights need a float dtype, such as ow.float32, not {dtype!r}.")
    return found


def members(owner: str, given: Any, kind: type[Part], dtype: Any) -> nn.ModuleList:
    """The parts of a layer or a network: at least one, none twice, and all of one dtype."""
    if isinstance(given, Part) or not hasattr(given, "__iter__"):
        raise DTypeError(f"{owner} takes a list of {kind.__name__}s, not {type(given).__name__}.")
    parts: Sequence[Any] = list(given)
    if not parts:
        raise ArgumentError(f"{owner} needs at least one {kind.__name__}.")
    if strangers := [x for x in parts if not isinstance(x, kind)]:
        raise DTypeError(f"{owner} holds {kind.__name__}s, not {type(strangers[0]).__name__}.")
    weights = [weight for part in parts for weight in part.parameters()]
    if len(set(map(id, weights))) < len(weights):
        raise ArgumentError(f"{owner} got the same neuron twice. Make another, or a deep copy.")
    if dtype is None and len(dtypes := {x.dtype.name for x in weights}) > 1:
        raise DTypeError(f"{owner} got weights of {' and '.join(sorted(dtypes))}. Pass a dtype.")
    return nn.ModuleList(parts)
