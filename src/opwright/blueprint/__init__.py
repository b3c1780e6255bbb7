"""Models as data: built in Python or read from JSON, checked, and run on any backend."""

from importlib.util import find_spec
from typing import Any

from opwright import Tensor
from opwright.blueprint import models
from opwright.blueprint.builder.compiling import compile
from opwright.blueprint.builder.grafting import graft
from opwright.blueprint.builder.layers import Operator, PrimitiveModel
from opwright.blueprint.builder.model import Model, load
from opwright.blueprint.builder.scanning import Scan
from opwright.blueprint.errors import BlueprintError
from opwright.blueprint.extract.extraction import from_module
from opwright.blueprint.format.document import schema
from opwright.blueprint.format.entries import catalogue, register
from opwright.blueprint.run import backends
from opwright.blueprint.run.backends import NumpyBackend
from opwright.blueprint.shapes.ports import IOKey, Updates, UpdateType

_EXTRAS = {"JaxBackend": "jax", "MlxBackend": "mlx", "TorchBackend": "torch"}

__all__ = [
    "BlueprintError",
    "IOKey",
    "Model",
    "NumpyBackend",
    "Operator",
    "PrimitiveModel",
    "Scan",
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
