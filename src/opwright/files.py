"""Writing a file so that a crash leaves the old one or the new one, and checking UTF-8 text."""

import errno
import functools
import glob
import os
import platform
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from opwright.errors import ArgumentError

_DRAFT = ".opwright.partial"
_NAME_KEPT = 40
"""Characters, so that a draft's folder fits wherever the file's own name does."""
_SECONDS_UNTIL_STALE = 24 * 3600
_NOT_TEXT = re.compile("[\ud800-\udfff\0]")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` if the block ends without an error.

    A `durable` file reaches the disk first, so a power cut too leaves one of the two.
    """
    path = path.expanduser().resolve()  # A link should go on pointing at the file.
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}, since there is no folder {path.parent}.")
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists() and not path.is_file():
        raise OSError(f"Cannot write {path}, since it is a device or a pipe.")
    with scratch_beside(path) if durable else _hidden_folder(path) as folder:
        draft = Path(folder, path.name)
        yield draft
        if durable:
            flush_to_disk(draft)
            with suppress(OSError):
                shutil.copymode(path, draft)  # A private file stays private.
        draft.replace(path)


def flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden folder on the same disk, for as long as the block and its process last."""
    with _hidden_folder(path) as name, ExitStack() as held:
        _lock(Path(name), held, timeout=-1)
        yield Path(name)


def remove_drafts(path: Path) -> None:
    """Clears away what killed writers of `path` left behind. No other may be at work."""
    for folder in path.parent.glob(f".{glob.escape(path.name[:_NAME_KEPT])}.*.partial"):
        shutil.rmtree(folder, ignore_errors=True)


def remove_abandoned(parent: Path) -> None:
    """Clears away the hidden folders of dead writers. Other writers may be at work."""
    for folder in parent.glob(f".*{_DRAFT}"):
        with suppress(OSError):
            if not folder.is_symlink() and _is_abandoned(folder):
                shutil.rmtree(folder)


def _hidden_folder(path: Path) -> tempfile.TemporaryDirectory[str]:
    _sweep(path.parent, os.getpid())
    prefix = f".{path.name[:_NAME_KEPT]}."
    # Windows cannot delete a file that is still mapped.
    return tempfile.TemporaryDirectory(_DRAFT, prefix, path.parent, ignore_cleanup_errors=True)


def _lock_in(folder: Path) -> Path:
    """Named for this machine, since a shared disk need not show it the locks of others."""
    return folder / f".{zlib.crc32(ascii(platform.node()).encode()):08x}.lock"


def _lock(folder: Path, held: ExitStack, timeout: float) -> bool:
    """Fails if another has it, and on a disk that has no locks."""
    from filelock import FileLock  # Here, since it takes 0.1 s.

    with suppress(OSError, NotImplementedError):
        held.enter_context(FileLock(_lock_in(folder), timeout))
        return True
    return False


@functools.lru_cache(maxsize=256)
def _sweep(parent: Path, process: int) -> None:
    """Once in each process, since listing a large folder takes longer than saving a small file."""
    remove_abandoned(parent)


def _is_abandoned(folder: Path) -> bool:
    contents = list(folder.iterdir())
    # A writer has its lock before it writes anything else.
    if _lock_in(folder) in contents and len(contents) > 1:
        with ExitStack() as held:
            return _lock(folder, held, timeout=0)
    return time.time() - max(x.stat().st_mtime for x in (folder, *contents)) > _SECONDS_UNTIL_STALE


def check_text(text: str, name: str, first_line: int, *, prefer_nul: bool = False) -> None:
    """Refuses NULs, and the bytes that reading UTF-8 with "surrogateescape" could not decode.

    The error names the first fault or, with `prefer_nul`, a NUL anywhere in the text.
    """
    if found := _NOT_TEXT.search(text):
        has_nul = "\0" in (text if prefer_nul else found[0])
        fault = "holds NUL bytes, as UTF-16 and binary files do" if has_nul else "is not UTF-8"
        line = first_line + text.count("\n", 0, found.start())
        raise ArgumentError(f"{name} {fault} (see line {line}). Save it as UTF-8.")
