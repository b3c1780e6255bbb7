"""`entry.json`: an entry's metadata, and the checksums of itself and of the other files."""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec

from opwright.registry.errors import DamagedError, RegistryError
from opwright.registry.names import (
    EntryId,
    LayerId,
    Requirement,
    name_of,
    requirement_of,
    shown,
    version_of,
)

FORMAT = 1
MANIFEST = "entry.json"
BLUEPRINT = "blueprint.json"
WEIGHTS = "weights.safetensors"
EXAMPLE = "example.safetensors"
CONFIG = "config.json"
LARGEST_MANIFEST = 4 << 20
LARGEST_CONFIG = 64 << 20
LARGEST_ENTRY = 256 << 30
_ALWAYS = {BLUEPRINT, WEIGHTS, EXAMPLE}


class LayerMetadata(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a publisher says of a layer."""

    domain: str
    name: str
    version: str = ""
    """Left empty, it is the layer's own, or else 1.0.0."""
    author: str = ""
    description: str = ""
    license: str = ""
    documentation: str = ""
    capabilities: tuple[str, ...] = ()
    dependencies: tuple[str, ...] = ()


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: int
    metadata: LayerMetadata
    kind: str
    """The class that an import gives: "Module", or one of `opwright.networks`."""
    parameters: int
    frozen: tuple[str, ...]
    """The parameters that require no gradient."""
    checks: tuple[str, ...]
    """Those that it passed when it was published."""
    files: dict[str, str]
    checksum: str = ""

    @property
    def id(self) -> EntryId:
        return id_of(self.metadata)

    @property
    def requirements(self) -> list[Requirement]:
        return list(map(requirement_of, self.metadata.dependencies))


def id_of(metadata: LayerMetadata) -> EntryId:
    layer = LayerId(name_of(metadata.domain, "domain"), name_of(metadata.name))
    return EntryId(layer, version_of(metadata.version))


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_checksum(data: dict[str, Any]) -> str:
    rest = {key: value for key, value in data.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def write_json(data: Any, path: Path) -> None:
    """As bytes, so that every platform writes the same."""
    path.write_bytes(json.dumps(data, indent=1, allow_nan=False).encode() + b"\n")


def seal(manifest: Manifest, folder: Path) -> Manifest:
    """Writes it beside the files that it lists."""
    checksum = _own_checksum(msgspec.to_builtins(manifest))
    manifest = msgspec.structs.replace(manifest, checksum=checksum)
    write_json(msgspec.to_builtins(manifest), folder / MANIFEST)
    if (folder / MANIFEST).stat().st_size > LARGEST_MANIFEST:
        raise RegistryError(f"The metadata of {manifest.id} is over {LARGEST_MANIFEST >> 20} MiB.")
    return manifest


def damaged(entry: EntryId, where: object, cause: str) -> DamagedError:
    return DamagedError(f"{entry} is damaged in {where}: {cause}.")


def parsed(text: bytes, entry: EntryId, where: object) -> Manifest:
    """The manifest that was found in the folder of `entry`."""
    try:
        data = msgspec.json.decode(text, type=dict[str, Any])
        if type(number := data.get("format")) is int and number > FORMAT:
            raise RegistryError(
                f"{entry} has format {number}, and this release reads {FORMAT}. Upgrade Opwright."
            )
        manifest = msgspec.convert(data, Manifest)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise damaged(entry, where, f"{MANIFEST} cannot be read ({str(error)[:200]})") from None
    if manifest.checksum != _own_checksum(data):
        raise damaged(entry, where, f"{MANIFEST} fails its checksum")
    if manifest.files.keys() != _ALWAYS | ({CONFIG} if manifest.kind != "Module" else set()):
        raise damaged(entry, where, f"it lists the files {shown(list(manifest.files))}")
    try:
        found, _ = manifest.id, manifest.requirements
    except RegistryError as error:
        raise damaged(entry, where, error.message.removesuffix(".")) from None
    if found != entry:
        raise damaged(entry, where, f"its folder holds {found}")
    return manifest


def read(folder: Path, entry: EntryId, where: object) -> Manifest:
    with _regular(folder / MANIFEST, entry, where).open("rb") as file:
        return parsed(file.read(LARGEST_MANIFEST), entry, where)


def verify(folder: Path, manifest: Manifest, where: object) -> None:
    for name, checksum in manifest.files.items():
        if file_checksum(_regular(folder / name, manifest.id, where)) != checksum:
            raise damaged(manifest.id, where, f"{name} fails its checksum")


def _regular(path: Path, entry: EntryId, where: object) -> Path:
    if path.is_symlink() or not path.is_file():
        raise damaged(entry, where, f"{path.name} is missing, or is not a plain file")
    return path
