"""Moving entries between a registry and a remote or an export."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from opwright.registry import manifest as manifests
from opwright.registry.errors import ConflictError, RegistryError
from opwright.registry.manifest import LARGEST_ENTRY, LARGEST_MANIFEST, MANIFEST, Manifest, damaged
from opwright.registry.names import EntryId, LayerId, Requirement, entry_at
from opwright.registry.resolving import Listing, with_dependencies
from opwright.registry.store import Store


class Source(ABC):
    """Files that somebody else wrote. Their paths are looked up, and never written to."""

    def __init__(self, where: str, paths: Iterable[str], sizes: Mapping[str, int]) -> None:
        """`sizes` has those of `paths` that are plain files."""
        self._where, self._sizes = where, sizes
        folders = {"/".join(path.split("/")[:4]) for path in paths}
        self._ids = sorted(filter(None, map(entry_at, folders)))

    def __str__(self) -> str:
        return self._where

    @abstractmethod
    def _read(self, path: str) -> bytes: ...

    @abstractmethod
    def _copy(self, path: str, target: Path) -> None: ...

    def ids(self, layer: LayerId | None = None) -> list[EntryId]:
        return [x for x in self._ids if layer in (None, x.layer)]

    def manifest(self, entry: EntryId) -> Manifest:
        if self._sizes[path := self._file(entry, MANIFEST)] > LARGEST_MANIFEST:
            raise damaged(entry, self, f"{MANIFEST} is too large")
        return manifests.parsed(self._read(path), entry, self)

    def copy(self, manifest: Manifest, folder: Path) -> None:
        paths = {name: self._file(manifest.id, name) for name in (MANIFEST, *manifest.files)}
        if (size := sum(self._sizes[x] for x in paths.values())) > LARGEST_ENTRY:
            raise RegistryError(
                f"{manifest.id} has {size:,} bytes in {self}, over the limit of "
                f"{LARGEST_ENTRY >> 30} GiB."
            )
        for name, path in paths.items():
            self._copy(path, folder / name)
        manifests.verify(folder, manifests.read(folder, manifest.id, self), self)

    def _file(self, entry: EntryId, name: str) -> str:
        if (path := f"{entry.path}/{name}") not in self._sizes:
            raise damaged(entry, self, f"{name} is missing, or is not a plain file")
        return path


class Transfer:
    """Takes each entry that it can, so that one bad entry does not stop the others."""

    def __init__(self, source: Listing, requirements: Sequence[Requirement]) -> None:
        self.source = source
        wanted = (entry for x in requirements for entry in with_dependencies(source, x))
        self.wanted = list(dict.fromkeys(wanted)) if requirements else source.ids()
        self._versions: dict[LayerId, list[EntryId]] = {}
        for entry in self.wanted:
            self._versions.setdefault(entry.layer, []).append(entry)
        self.moved: list[EntryId] = []
        self.refused: dict[EntryId, RegistryError] = {}

    def run(self, move: Callable[[Manifest], bool]) -> None:
        """`move` says whether the entry was new. Dependencies go before what needs them."""
        waiting: dict[EntryId, Manifest] = {}
        for entry in self.wanted:
            try:
                waiting[entry] = self.source.manifest(entry)
            except RegistryError as error:
                self.refused[entry] = error
        needs = {entry: self._providers(x) for entry, x in waiting.items()}
        while waiting:
            ready = [x for x in waiting if not any(y in waiting for z in needs[x] for y in z)]
            # Ranges may form a ring, although no resolution does.
            for entry in ready or [next(iter(waiting))]:
                try:
                    self._check_providers(entry, needs[entry])
                    if move(waiting[entry]):
                        self.moved.append(entry)
                except RegistryError as error:
                    self.refused[entry] = error
                del waiting[entry]

    def _providers(self, manifest: Manifest) -> list[list[EntryId]]:
        return [
            [x for x in self._versions.get(need.layer, ()) if need.allows(x.version)]
            for need in manifest.requirements
        ]

    def _check_providers(self, entry: EntryId, needs: list[list[EntryId]]) -> None:
        """On the other side, it would find other content under its dependency's name."""
        for providers in needs:
            if providers and all(x in self.refused for x in providers):
                raise RegistryError(f"{entry} is held back, since it needs {providers[-1]}.")

    def outcome(self) -> list[str]:
        moved = list(map(str, sorted(self.moved)))
        if not self.refused:
            return moved
        errors = list(self.refused.values())
        lines = [error.message for error in errors]
        lines += [f"The rest went through: {', '.join(moved)}."] * bool(moved)
        is_conflict = any(isinstance(x, ConflictError) for x in errors)
        raise (ConflictError if is_conflict else type(errors[0]))("\n".join(lines))


def conflict(entry: EntryId, store: Store, other: object) -> ConflictError:
    return ConflictError(
        f"{entry} has other content in {other} than here, and each side keeps its own. To agree, "
        f"publish yours under a new version, and move {store.path(entry)} out of the registry."
    )


def receive(store: Store, source: Source, requirements: Sequence[Requirement]) -> list[str]:
    def move(manifest: Manifest) -> bool:
        try:
            if store.holds(manifest):
                return False
            with store.draft() as draft:
                source.copy(manifest, draft)
                return store.add(draft, manifest)
        except ConflictError:
            raise conflict(manifest.id, store, source) from None

    transfer = Transfer(source, requirements)
    transfer.run(move)
    return transfer.outcome()
