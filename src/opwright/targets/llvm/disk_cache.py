"""Object code and plans, for later processes. Those run them, so only the owner may write here."""

import contextlib
import errno
import functools
import hashlib
import os
import stat
import sys
import warnings
from pathlib import Path

import platformdirs

from opwright.errors import ArgumentError
from opwright.files import replacing

_DEFAULT_MEGABYTES = 256
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096
_SHELVES = 64
"""Each is a folder with its share of the limit, so a write looks at only a few entries."""


def read(recipe: str) -> bytes | None:
    """None if the entry is absent, damaged or not to be trusted."""
    path = _entry(recipe)
    with contextlib.suppress(OSError):
        _check_private(_folder())
        entry = path.read_bytes()
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(code).digest():
            with contextlib.suppress(OSError):  # A read-only cache is still of use.
                os.utime(path)
            return code
    return None


def write(recipe: str, code: bytes) -> None:
    path, room = _entry(recipe), _limit() // _SHELVES
    if not room:
        return
    try:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _check_private(_folder())
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with replacing(path, durable=False) as draft:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
        _trim(path.parent, room)
    except OSError as error:
        warnings.warn(
            f"Opwright cannot write its cache in {_folder()} ({error.strerror}), so every "
            "process will compile again. Set OPWRIGHT_CACHE_DIR to a folder of your own.",
            stacklevel=1,
        )


def _folder() -> Path:
    chosen = os.environ.get("OPWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("opwright")
    return Path(os.path.expanduser(chosen), "kernels")


def _entry(recipe: str) -> Path:
    digest = hashlib.sha256(_compiler_digest() + recipe.encode(errors="surrogatepass")).digest()
    return _folder() / f"{digest[0] % _SHELVES:02}" / f"{digest.hex()}.kernel"


@functools.cache
def _compiler_digest() -> bytes:
    """With it, a recipe covers all that its entry depends on, so none can go stale."""
    digest, root = hashlib.sha256(sys.version.encode()), Path(__file__).parents[2]
    for package in ("ir", "compiler", "targets", "runtime"):
        for path in sorted((root / package).rglob("*.[pl][yl]")):
            digest.update(path.read_bytes())
    return digest.digest()


def _limit() -> int:
    text = os.environ.get("OPWRIGHT_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ArgumentError(f"OPWRIGHT_CACHE_MB must be a whole number, not {text!r}.")
    return int(text) << 20


def _check_private(folder: Path) -> None:
    if os.name == "nt":  # There, the folder inherits the access list of the user's profile.
        return
    status = folder.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(errno.EPERM, "another user could change it")


def _trim(shelf: Path, room: int) -> None:
    """Keeps the entries that were used last. Other processes may be trimming too."""
    entries = []
    for entry in os.scandir(shelf):
        with contextlib.suppress(FileNotFoundError):
            if entry.name.endswith(".kernel"):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        room -= -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
        if room < 0:
            Path(path).unlink(missing_ok=True)
