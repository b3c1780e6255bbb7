"""Exports: entries in a zip file, under the paths that they have in a registry."""

import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from opwright.files import replacing
from opwright.registry.errors import DamagedError, RegistryError
from opwright.registry.manifest import LARGEST_MANIFEST, MANIFEST
from opwright.registry.names import EntryId, entry_at
from opwright.registry.store import Store
from opwright.registry.transfers import Source, receive

_UNREADABLE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""`zipfile` unpacks the others with no bound on the memory that they take."""


def write(store: Store, entries: Sequence[EntryId], path: Path) -> None:
    with (
        replacing(path) as draft,
        zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive,
    ):
        for entry in entries:
            for name in (MANIFEST, *store.verified(entry).files):
                archive.write(store.path(entry) / name, f"{entry.path}/{name}")


def read(store: Store, path: Path) -> list[str]:
    try:
        archive = zipfile.ZipFile(path)
    except _UNREADABLE as error:
        raise RegistryError(f"{path} is damaged, or is not an export: {error}.") from None
    with archive:
        if not (source := _Export(archive)).ids():
            raise RegistryError(f"{path} is not an export, since it holds no entry.")
        return receive(store, source, [])


class _Export(Source):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        plain = (x for x in archive.infolist() if not stat.S_ISLNK(x.external_attr >> 16))
        sizes = {x.filename: x.file_size for x in plain if 0 <= x.header_offset < archive.start_dir}
        super().__init__(str(archive.filename), archive.namelist(), sizes)

    @contextmanager
    def _opened(self, path: str) -> Iterator[IO[bytes]]:
        if self._archive.getinfo(path).compress_type not in _METHODS:
            raise RegistryError(f"{path} in {self} is neither stored nor deflated. Zip it again.")
        try:
            with self._archive.open(path) as file:
                yield file
        except _UNREADABLE as error:
            entry = entry_at(path.rpartition("/")[0])
            raise DamagedError(f"{entry} is damaged in {self}: {error}.") from None

    def _read(self, path: str) -> bytes:
        with self._opened(path) as file:
            return file.read(LARGEST_MANIFEST)

    def _copy(self, path: str, target: Path) -> None:
        with self._opened(path) as file, target.open("wb") as copy:
            shutil.copyfileobj(file, copy)
