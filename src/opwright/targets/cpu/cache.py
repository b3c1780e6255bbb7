"""Compiled code, kept in memory and on disk."""

import contextlib
import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import platformdirs

from opwright.files import replacing
from opwright.targets.cpu import machine

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclass
class Stats:
    compiles: int = 0
    """Kernels that this process built."""
    cache_hits: int = 0
    """Kernels that it found in memory or on disk instead."""


_stats = Stats()
_loaded: dict[Hashable, Any] = {}
_lock = threading.RLock()

# No fork may copy LLVM in the middle of another thread's work.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def stats() -> Stats:
    """How many kernels this process has compiled, and how many it found in a cache."""
    return replace(_stats)


def directory() -> Path:
    return Path(os.environ.get("OPWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("opwright"))


def library(key: Hashable, write: Callable[[], str], symbols: tuple[str, ...]) -> Any:
    """The addresses of `symbols` in the LLVM IR that `write` gives. `key` stands for that text."""
    with _lock:
        if key in _loaded:
            _stats.cache_hits += 1
        else:
            _loaded[key] = machine.load(_object_code(write()), symbols)
        return _loaded[key]


def _object_code(text: str) -> bytes:
    # The name covers everything that the code depends on, so an entry cannot go stale.
    recipe = f"{machine.host()} {machine.llvm_version()} {machine.RECIPE}\n{text}"
    path = directory() / hashlib.sha256(recipe.encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        checksum, code = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
        if checksum == hashlib.sha256(code).digest():
            _stats.cache_hits += 1
            return code
    code = machine.object_code(text, machine.host())
    _stats.compiles += 1
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path, durable=False) as draft:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
    except OSError as error:
        warnings.warn(
            f"Opwright cannot write its cache in {path.parent} ({error.strerror}), so every "
            "process will compile again. Set OPWRIGHT_CACHE_DIR to a writable folder.",
            stacklevel=1,
        )
    return code
