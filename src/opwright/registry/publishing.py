"""Making an entry's folder from a layer, and checking what was written."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import opwright as ow
from opwright.blueprint import Model
from opwright.errors import DTypeError
from opwright.networks.random_stream import keeping_the_random_stream
from opwright.nn import Module
from opwright.registry import checks, describing, manifest
from opwright.registry.checks import Subject, ValidationResult
from opwright.registry.contents import Contents, captured
from opwright.registry.manifest import FORMAT, Manifest, file_checksum
from opwright.registry.names import EntryId, LayerId, exactly
from opwright.registry.resolving import resolve
from opwright.registry.store import Store


class Offer(NamedTuple):
    """What `register_layer` was given."""

    layer: Module | Model
    metadata: Any
    fields: Mapping[str, Any]
    inputs: Mapping[str, Any] | None
    weights: Any
    example: Any
    lengths: Mapping[str, Sequence[int]] | None
    checks: Sequence[str]


def drafted(offer: Offer, folder: Path) -> tuple[ValidationResult, Manifest | None]:
    """There is a manifest only if every check passed."""
    layer = offer.layer
    if not isinstance(layer, Module | Model):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise DTypeError(f"A layer is an opwright.nn.Module or a blueprint Model, not {kind}.")
    original = layer if isinstance(layer, Module) else None
    parts = () if original is None else original.modules()
    required = [x.required_checks() for x in parts if hasattr(type(x), "required_checks")]
    names = checks.demanded(offer.checks, *required)
    metadata = describing.gathered(layer, offer.metadata, offer.fields)
    if faults := [f"metadata: {x}" for x in describing.faults(metadata, layer)]:
        return ValidationResult(names, tuple(faults)), None
    spelled, metadata = metadata, describing.canonical(metadata)
    try:
        with keeping_the_random_stream():
            made = captured(layer, offer.inputs, offer.weights, offer.example, offer.lengths or {})
        if made.config is not None:
            made = replace(made, config=describing.stamped(made.config, spelled))
        made.write(folder)
        counted = made.as_blueprint() if original is None else original
        draft = Manifest(
            format=FORMAT,
            metadata=metadata,
            kind="Module" if made.config is None else type(layer).__name__,
            parameters=sum(x.numpy().size for x in counted.parameters()),
            frozen=made.frozen,
            checks=names,
            files={path.name: file_checksum(path) for path in sorted(folder.iterdir())},
        )
        subject = Subject(Contents.read(folder, draft), metadata, original)
    except ow.Error as error:
        return ValidationResult(names, (f"structure: {error.message}",)), None
    result = checks.run(subject, names)
    return result, manifest.seal(draft, folder) if result else None


class _Joined:
    """The store as it will be with one more entry."""

    def __init__(self, store: Store, added: Manifest) -> None:
        self.store, self.added = store, added

    def __str__(self) -> str:
        return str(self.store)

    def ids(self, layer: LayerId | None = None) -> list[EntryId]:
        own = [self.added.id] if layer in (None, self.added.id.layer) else []
        return sorted({*self.store.ids(layer), *own})

    def manifest(self, entry: EntryId) -> Manifest:
        return self.added if entry == self.added.id else self.store.manifest(entry)


def check_dependencies(store: Store, added: Manifest) -> None:
    for entry in resolve(_Joined(store, added), [exactly(added.id)]):
        if entry != added.id:
            store.verified(entry)
