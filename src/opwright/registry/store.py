"""The registry's folder. An entry appears in it by one rename, so readers need no lock."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from opwright.files import flush_to_disk, remove_abandoned, scratch_beside
from opwright.registry import manifest as manifests
from opwright.registry.errors import ConflictError, DamagedError, RegistryError
from opwright.registry.manifest import MANIFEST, Manifest, damaged
from opwright.registry.names import LAYERS, EntryId, LayerId, entry_at


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.local = folder / ".local"
        """What belongs to this copy of the registry alone, and is never shared."""

    def __str__(self) -> str:
        return str(self.folder)

    # Reading

    def ids(self, layer: LayerId | None = None) -> list[EntryId]:
        paths = self.folder.glob(f"{layer.path}/*" if layer else f"{LAYERS}/*/*/*")
        found = (entry_at(path.relative_to(self.folder).as_posix()) for path in paths)
        return sorted(filter(None, found))

    def path(self, entry: EntryId) -> Path:
        path = self.folder
        for part in entry.path.split("/"):
            if (path := path / part).is_symlink():
                raise damaged(entry, self, f"{path} is a link, which could lead outside")
        return path

    def manifest(self, entry: EntryId) -> Manifest:
        with self._reading(entry):
            return manifests.read(self.path(entry), entry, self)

    def verified(self, entry: EntryId) -> Manifest:
        """The manifest, once every file has passed its checksum."""
        manifest = self.manifest(entry)
        with self._reading(entry):
            manifests.verify(self.path(entry), manifest, self)
        return manifest

    @contextmanager
    def _reading(self, entry: EntryId) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise damaged(entry, self, str(error)) from None

    # Writing

    def local_folder(self, name: str) -> Path:
        folder = self.local / name
        if self.local.is_symlink() or folder.is_symlink():
            raise RegistryError(f"{folder} is behind a link, which could lead outside {self}.")
        folder.mkdir(parents=True, exist_ok=True)
        with (
            suppress(FileExistsError),
            (self.local / ".gitignore").open("x", encoding="utf-8") as file,
        ):
            file.write("*\n")  # The registry may be a clone of its remote.
        return folder

    def lock(self, name: str) -> FileLock:
        return FileLock(self.local_folder("locks") / name)

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """An empty folder on the same disk. Its writer holds a lock, which dying gives up."""
        drafts = self.local_folder("drafts")
        remove_abandoned(drafts)
        with scratch_beside(drafts / "entry") as holder:
            (holder / "entry").mkdir()
            yield holder / "entry"

    def holds(self, manifest: Manifest) -> bool:
        """Whether this very content is here and whole. Other content is a conflict."""
        entry = manifest.id
        if not self.path(entry).exists():
            return False
        if self.manifest(entry).checksum != manifest.checksum:
            raise ConflictError(
                f"{entry} is already in {self} with other content, and a version never changes. "
                "Publish one of the two under a new version."
            )
        with suppress(DamagedError):
            return bool(self.verified(entry))
        return False

    def add(self, draft: Path, manifest: Manifest) -> bool:
        """Moves a whole entry in, unless it is here. A damaged copy of it is put aside."""
        for name in (MANIFEST, *manifest.files):
            flush_to_disk(draft / name)
        with self.lock("entries"):
            if self.holds(manifest):
                return False
            target = self.path(manifest.id)
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.exists():
                aside = tempfile.mkdtemp("", f"{target.parent.name}-", self.local_folder("damaged"))
                target.rename(Path(aside, target.name))
            draft.rename(target)
        return True
