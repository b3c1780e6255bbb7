"""What a registry tells of an entry, and the record of how it fared in validation here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from opwright.files import replacing
from opwright.registry.checks import ValidationResult
from opwright.registry.manifest import LayerMetadata, Manifest
from opwright.registry.names import folded
from opwright.registry.store import Store

_RECORDS = "validations"


@dataclass(frozen=True)
class Entry:
    """One published version of a layer. It may stand for its name."""

    id: str
    metadata: LayerMetadata
    kind: str
    parameters: int
    checks: tuple[str, ...]
    """Those that it passed for its publisher."""
    status: Literal["pending", "validated", "failed"]
    """In this registry. What came from elsewhere is pending until it is validated here."""
    errors: tuple[str, ...]
    checksum: str
    folder: Path

    def __str__(self) -> str:
        return self.id


def record(store: Store, manifest: Manifest, result: ValidationResult) -> None:
    with replacing(store.local_folder(_RECORDS) / manifest.checksum) as draft:
        draft.write_bytes(msgspec.json.encode(result))


def described(store: Store, manifest: Manifest) -> Entry:
    try:
        text = (store.local / _RECORDS / manifest.checksum).read_bytes()
        result = msgspec.json.decode(text, type=ValidationResult)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        result = None
    return Entry(
        id=str(manifest.id),
        metadata=manifest.metadata,
        kind=manifest.kind,
        parameters=manifest.parameters,
        checks=manifest.checks,
        status="pending" if result is None else "validated" if result.passed else "failed",
        errors=() if result is None else result.errors,
        checksum=manifest.checksum,
        folder=store.path(manifest.id),
    )


def mentions(manifest: Manifest, query: str) -> bool:
    """Whether each word is somewhere in the metadata."""
    said = manifest.metadata
    texts = (said.author, said.description, said.license, said.documentation, *said.capabilities)
    text = folded("\n".join((str(manifest.id), *texts)))
    return all(word in text for word in folded(query).split())
