"""Models as data: built in Python or read from JSON, checked, and run on any backend."""

from importlib.util import find_spec
from typing import Any

from opwright import Tensor
from opwright.blueprint import backends, models
from opwright.blueprint.backends import NumpyBackend
from opwright.blueprint.compiled import compile
from opwright.blueprint.document import schema
from opwright.blueprint.entries import catalogue, register
from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.extraction import from_module
from opwright.blueprint.grafting import graft
from opwright.blueprint.layers import Operator, PrimitiveModel
from opwright.blueprint.model import Model, load
from opwright.blueprint.ports import IOKey, Updates, UpdateType

_EXTRAS = {"JaxBackend": "jax", "MlxBackend": "mlx", "TorchBackend": "torch"}

__all__ = [
    "BlueprintError",
    "IOKey",
    "Model",
    "NumpyBackend",
    "Operator",
    "PrimitiveModel",
    "Tensor",
    "UpdateType",
    "Updates",
    "catalogue",
    "compile",
    "from_module",
    "graft",
    "load",
    "models",
    "register",
    "schema",
]
__all__ += [name for name, library in _EXTRAS.items() if find_spec(library)]


def __getattr__(name: str) -> Any:
    """A backend exists only where its library does, so that `hasattr` can ask."""
    if name in __all__:
        return getattr(backends, name)
    advice = f" Install it: pip install 'opwright[{_EXTRAS[name]}]'" if name in _EXTRAS else ""
    raise AttributeError(f"opwright.blueprint has no {name}.{advice}")
