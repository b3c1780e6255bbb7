"""Layers that people publish and import: a folder of checked entries, shared through git."""

from opwright.registry.checks import ValidationResult
from opwright.registry.entries import Entry
from opwright.registry.errors import (
    ConflictError,
    DamagedError,
    DependencyError,
    NotFoundError,
    RegistryError,
    RemoteError,
    ValidationError,
)
from opwright.registry.manifest import LayerMetadata
from opwright.registry.registry import LayerRegistry

__all__ = [
    "ConflictError",
    "DamagedError",
    "DependencyError",
    "Entry",
    "LayerMetadata",
    "LayerRegistry",
    "NotFoundError",
    "RegistryError",
    "RemoteError",
    "ValidationError",
    "ValidationResult",
]
