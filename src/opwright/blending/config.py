"""The settings of a blend."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from opwright.blending.errors import BlendError
from opwright.networks.values import fields_of

_Name = Annotated[str, Meta(min_length=1, max_length=200)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_SYNONYMS = {"strategy", "blend_type"}


class BlendConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The first five settings are chosen automatically where they are None."""

    strategy: _Name | None = None
    alignment: Literal["weights", "activations", "none"] | None = None
    adaptation_epochs: _Count | None = None
    bridges: _Count | None = None
    bridge_neurons: _Count | None = None
    transfer_weight: _Share = 0.5
    align_outputs: bool = False
    max_accuracy_loss: Annotated[float, Meta(ge=0, le=1e300)] | None = 0.05
    holdout: Annotated[float, Meta(gt=0, lt=1)] = 0.25
    learning_rate: Annotated[float, Meta(gt=0, le=1e300)] | None = None
    seed: _Count = 0
    name: _Name | None = None
    domain: _Name | None = None
    blend_type: _Name | None = None
    """Cortex's name for `strategy`. Each is set from the other."""
    preserve_source_accuracy: bool | None = None
    enhance_target_effectiveness: Annotated[float, Meta(ge=1 / 16, le=16)] = 1.0
    interpolation_weights: Annotated[tuple[_Share, ...], Meta(min_length=2)] | None = None

    def __post_init__(self) -> None:
        for field in fields_of(type(self)):
            value = getattr(self, field.name)
            plain = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            try:
                msgspec.structs.force_setattr(self, field.name, msgspec.convert(plain, field.type))
            except msgspec.ValidationError as error:
                raise BlendError(f"{field.name} cannot be {value!r}: {error}.") from None
        if self.align_outputs and self.alignment == "none":
            raise BlendError("align_outputs has no effect with alignment='none'.")
        if self.preserve_source_accuracy and self.max_accuracy_loss is None:
            raise BlendError("preserve_source_accuracy needs a max_accuracy_loss to keep to.")
        self._imply("strategy", self.blend_type, "blend_type")
        self._imply("blend_type", self.strategy, "strategy")
        if shares := self.interpolation_weights:
            if any(later >= earlier for earlier, later in pairwise(shares)):
                raise BlendError(
                    f"interpolation_weights are a's share at each stop, so they must fall, unlike "
                    f"{list(shares)}."
                )
            self._imply("bridges", len(shares) - 1, "interpolation_weights")
            self._imply("transfer_weight", round(1 - shares[-1], 12), "interpolation_weights", 0.5)

    def _imply(self, name: str, value: Any, cause: str, default: Any = None) -> None:
        if value is None:
            return
        if (given := getattr(self, name)) not in (default, value):
            raise BlendError(f"{cause} makes {name} {value!r}, but it is given as {given!r}.")
        msgspec.structs.force_setattr(self, name, value)


def configured(config: Any, options: Mapping[str, Any]) -> BlendConfig:
    """`config`, with `options` in place of its own settings."""
    if isinstance(config, BlendConfig):
        config = msgspec.structs.asdict(config)
    if not isinstance(config, Mapping | None):
        raise BlendError(f"A config is a BlendConfig or a mapping, not {type(config).__name__}.")
    replaced = _SYNONYMS if _SYNONYMS & options.keys() else set()
    kept = {name: x for name, x in (config or {}).items() if name not in replaced}
    settings, known = {**kept, **options}, BlendConfig.__struct_fields__
    if unknown := [x for x in settings if x not in known]:
        raise BlendError(f"There is no setting {unknown[0]!r}. They are {', '.join(known)}.")
    return BlendConfig(**settings)
