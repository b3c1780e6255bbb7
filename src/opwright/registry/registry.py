"""`LayerRegistry`. See `docs/reference/registry.md`."""

import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import platformdirs

import opwright as ow
from opwright.blueprint import Model
from opwright.nn import Module
from opwright.registry import archives, entries, publishing, remotes, resolving
from opwright.registry import checks as checking
from opwright.registry.checks import Subject, ValidationResult
from opwright.registry.contents import Contents
from opwright.registry.entries import Entry
from opwright.registry.errors import RegistryError, ValidationError
from opwright.registry.git import Remote
from opwright.registry.manifest import LayerMetadata, Manifest
from opwright.registry.names import EntryId, Requirement, name_of, requirement_of
from opwright.registry.publishing import Offer
from opwright.registry.store import Store

Location: TypeAlias = str | os.PathLike[str]
Metadata: TypeAlias = LayerMetadata | Mapping[str, Any] | None


class LayerRegistry:
    """A folder of published layers. It is made when the first one arrives."""

    def __init__(self, folder: Location | None = None) -> None:
        if folder is None:
            default = platformdirs.user_data_path("opwright", appauthor=False) / "registry"
            folder = os.environ.get("OPWRIGHT_REGISTRY") or default
        self.folder = Path(folder).expanduser().resolve()
        if self.folder.exists() and not self.folder.is_dir():
            raise RegistryError(f"A registry is a folder, and {self.folder} is a file.")
        self._store = Store(self.folder)

    def __repr__(self) -> str:
        return f"LayerRegistry({str(self.folder)!r})"

    # Publishing

    def register_layer(
        self,
        layer: Module | Model,
        metadata: Metadata = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        weights: Mapping[str, Any] | Location | None = None,
        example: Any = None,
        lengths: Mapping[str, Sequence[int]] | None = None,
        checks: Sequence[str] = (),
        **fields: Any,
    ) -> Entry:
        """Validates the layer and stores it. `fields` are those of `LayerMetadata`."""
        offer = Offer(layer, metadata, fields, inputs, weights, example, lengths, checks)
        with self._store.draft() as draft:
            result, manifest = publishing.drafted(offer, draft)
            if manifest is None:
                raise ValidationError("\n  ".join(("The layer is not published.", *result.errors)))
            publishing.check_dependencies(self._store, manifest)
            self._store.add(draft, manifest)
        entries.record(self._store, manifest, result)
        return entries.described(self._store, manifest)

    def validate_layer(
        self,
        layer: Module | Model | Entry | str,
        metadata: Metadata = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        weights: Mapping[str, Any] | Location | None = None,
        example: Any = None,
        lengths: Mapping[str, Sequence[int]] | None = None,
        checks: Sequence[str] = (),
        **fields: Any,
    ) -> ValidationResult:
        """What `register_layer` would find. A stored entry is checked again, and gets a status."""
        if isinstance(layer, Entry | str):
            if fields or any(x is not None for x in (metadata, inputs, weights, example, lengths)):
                raise RegistryError(f"{layer} is stored, so only `checks` can be given with it.")
            return self._revalidated(self._find(layer), checks)
        offer = Offer(layer, metadata, fields, inputs, weights, example, lengths, checks)
        with tempfile.TemporaryDirectory() as draft:
            result, manifest = publishing.drafted(offer, Path(draft))
        return result if manifest is None else self._with_dependencies(result, manifest)

    def _revalidated(self, entry: EntryId, further: Sequence[str]) -> ValidationResult:
        manifest = self._store.verified(entry)
        names = checking.demanded(manifest.checks, further)
        try:
            contents = Contents.read(self._store.path(entry), manifest)
            result = checking.run(Subject(contents, manifest.metadata), names)
        except ow.Error as error:
            result = ValidationResult(names, (f"structure: {error.message}",))
        result = self._with_dependencies(result, manifest)
        # Its status is about what it claims, and not about further checks.
        claimed = (*checking.demanded(manifest.checks), "dependencies")
        errors = tuple(x for x in result.errors if x.partition(":")[0] in claimed)
        entries.record(self._store, manifest, replace(result, errors=errors))
        return result

    def _with_dependencies(self, result: ValidationResult, manifest: Manifest) -> ValidationResult:
        try:
            publishing.check_dependencies(self._store, manifest)
        except RegistryError as error:
            return replace(result, errors=(*result.errors, f"dependencies: {error.message}"))
        return result

    # Using

    def import_layer(
        self, name: Entry | str, version: str | None = None, *, as_blueprint: bool = False
    ) -> Module:
        """The newest version in the range, in evaluation mode. Its dependencies must be here."""
        needed = resolving.with_dependencies(self._store, _requirement(name, version))
        *_, manifest = map(self._store.verified, needed)
        try:
            contents = Contents.read(self._store.path(manifest.id), manifest)
            if as_blueprint or contents.config is None:
                return contents.as_blueprint()
        except ow.Error as error:
            raise RegistryError(f"{manifest.id} cannot be built. {error.message}") from error
        try:
            module = contents.as_class()
            if found := contents.departure(module):
                raise RegistryError(f"Here it computes something else than was published: {found}.")
        except ow.Error as error:
            raise RegistryError(
                f"{manifest.id} cannot be built as a {manifest.kind}. {error.message} With "
                "as_blueprint=True it comes as a plain module that computes what was published."
            ) from error
        return module

    def show(self, name: Entry | str, version: str | None = None) -> Entry:
        """The newest version in the range, once it has passed its checksums."""
        return entries.described(self._store, self._store.verified(self._find(name, version)))

    def search(
        self,
        query: str = "",
        *,
        domain: str | None = None,
        capability: str | None = None,
        all_versions: bool = False,
    ) -> list[Entry]:
        """Of each layer, the newest version that fits. One that cannot be read is a warning."""
        if not isinstance(query, str):
            raise RegistryError(f"The query must be text, not {type(query).__name__}.")
        domain = None if domain is None else name_of(domain, "domain")
        capabilities = set() if capability is None else {name_of(capability, "capability")}
        found = {}
        for entry in (x for x in self._store.ids() if domain in (None, x.layer.domain)):
            try:
                manifest = self._store.manifest(entry)
            except RegistryError as error:
                warnings.warn(error.message, stacklevel=2)
                continue
            is_capable = capabilities.issubset(manifest.metadata.capabilities)
            if is_capable and entries.mentions(manifest, query):
                found[entry] = manifest
        newest = {x.layer: x for x in resolving.best_first(list(found), [])[::-1]}
        kept = found if all_versions else sorted(newest.values())
        return [entries.described(self._store, found[x]) for x in kept]

    def resolve(self, *names: Entry | str) -> list[Entry]:
        """These layers and all that they need, each once and after its dependencies."""
        needed = resolving.resolve(self._store, list(map(_requirement, names)))
        return [entries.described(self._store, self._store.verified(x)) for x in needed]

    def _find(self, name: Entry | str, version: str | None = None) -> EntryId:
        return resolving.matching(self._store, _requirement(name, version))[0]

    # Sharing

    def export(self, name: Entry | str, path: Location, version: str | None = None) -> list[str]:
        """Writes the layer and its dependencies as a zip file, and lists them."""
        needed = resolving.with_dependencies(self._store, _requirement(name, version))
        archives.write(self._store, needed, Path(path).expanduser())
        return list(map(str, needed))

    def import_archive(self, path: Location) -> list[str]:
        """Adds the entries of an export, and lists those that are new."""
        return archives.read(self._store, Path(path).expanduser())

    def push(
        self, remote: Location, *names: Entry | str, branch: str = "main", timeout: float = 30
    ) -> list[str]:
        """Sends these layers with their dependencies, or else all. It lists what was new."""
        wanted = list(map(_requirement, names))
        return remotes.push(self._store, Remote(remote, branch, timeout), wanted)

    def pull(
        self, remote: Location, *names: Entry | str, branch: str = "main", timeout: float = 30
    ) -> list[str]:
        """Fetches these layers with their dependencies, or else all. It lists what was new."""
        wanted = list(map(_requirement, names))
        return remotes.pull(self._store, Remote(remote, branch, timeout), wanted)


def _requirement(name: Entry | str, version: str | None = None) -> Requirement:
    return requirement_of(name.id if isinstance(name, Entry) else name, version)
