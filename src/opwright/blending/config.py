"""The settings of a blend."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from opwright.blending.errors import BlendError
from opwright.networks.values import fields_of

_Name = Annotated[str, Meta(min_length=1, max_length=200)]
_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]


class BlendConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The first five settings are chosen automatically where they are None."""

    strategy: _Name | None = None
    alignment: Literal["weights", "activations", "none"] | None = None
    adaptation_epochs: _Count | None = None
    bridges: _Count | None = None
    bridge_neurons: _Count | None = None
    transfer_weight: Annotated[float, Meta(ge=0, le=1)] = 0.5
    align_outputs: bool = False
    max_accuracy_loss: Annotated[float, Meta(ge=0, le=1e300)] | None = 0.05
    holdout: Annotated[float, Meta(gt=0, lt=1)] = 0.25
    learning_rate: Annotated[float, Meta(gt=0, le=1e300)] | None = None
    seed: _Count = 0
    name: _Name | None = None
    domain: _Name | None = None

    def __post_init__(self) -> None:
        for field in fields_of(type(self)):
            value = getattr(self, field.name)
            plain = value.item() if isinstance(value, np.generic) else value
            try:
                msgspec.structs.force_setattr(self, field.name, msgspec.convert(plain, field.type))
            except msgspec.ValidationError as error:
                raise BlendError(f"{field.name} cannot be {value!r}: {error}.") from None
        if self.align_outputs and self.alignment == "none":
            raise BlendError("align_outputs has no effect with alignment='none'.")


def configured(config: Any, options: Mapping[str, Any]) -> BlendConfig:
    """`config`, with `options` in place of its own settings."""
    if isinstance(config, BlendConfig):
        config = msgspec.structs.asdict(config)
    if not isinstance(config, Mapping | None):
        raise BlendError(f"A config is a BlendConfig or a mapping, not {type(config).__name__}.")
    settings, known = {**(config or {}), **options}, BlendConfig.__struct_fields__
    if unknown := [x for x in settings if x not in known]:
        raise BlendError(f"There is no setting {unknown[0]!r}. They are {', '.join(known)}.")
    return BlendConfig(**settings)
