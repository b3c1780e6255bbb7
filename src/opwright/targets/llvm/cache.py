"""Machine code in this process. It stays while a program uses it, and for a while after."""

import os
import pickle
import threading
import typing
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

from opwright.targets.llvm import abi, disk_cache, machine

_MOST_RECENT = 512


@dataclass
class Stats:
    compiles: int = 0
    """Kernels that this process built."""
    cache_hits: int = 0
    """Kernels that it found in memory or on disk instead."""


_stats = Stats()
_unused: list[Any] = []
"""Code that waits to be unloaded, since LLVM may only be called under the lock."""
_lock = threading.RLock()

if hasattr(os, "fork"):  # None may copy LLVM in the middle of another thread's work.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class MachineCode:
    """Whoever keeps one of its addresses must keep it too."""

    def __init__(self, linked: Any, note: Any) -> None:
        self._linked, self.note = linked, note
        weakref.finalize(self, _unused.append, linked)

    def __getitem__(self, symbol: str) -> int:
        return int(self._linked[symbol])


_in_use: weakref.WeakValueDictionary[Hashable, MachineCode] = weakref.WeakValueDictionary()
_recent: OrderedDict[Hashable, MachineCode] = OrderedDict()


def stats() -> Stats:
    """How many kernels this process has compiled, and how many it found in a cache."""
    return replace(_stats)


def machine_code(
    key: Hashable,
    write: Callable[[], str | tuple[str, Any]],
    symbols: tuple[str, ...] = (abi.ENTRY,),
) -> MachineCode:
    """`write` gives LLVM IR, for which `key` stands, and perhaps a note to keep with the code."""
    with _lock:
        if found := _in_use.get(key):
            _stats.cache_hits += 1
        else:
            _unused.clear()
            code, note = _object_code(key, write)
            found = _in_use[key] = MachineCode(machine.load(code, symbols), note)
        _recent[key] = found
        _recent.move_to_end(key)
        if len(_recent) > _MOST_RECENT:
            _recent.popitem(last=False)
        return found


def _object_code(key: Hashable, write: Callable[[], str | tuple[str, Any]]) -> tuple[bytes, Any]:
    cpu = machine.host()
    recipe = f"{cpu} {cpu.vector_bytes} {cpu.vector_registers} {machine.llvm_version()} {key}"
    if entry := disk_cache.read(recipe):
        _stats.cache_hits += 1
        return typing.cast(tuple[bytes, Any], pickle.loads(entry))
    text, note = (written, None) if isinstance(written := write(), str) else written
    found = machine.object_code(text, cpu), note
    _stats.compiles += 1
    disk_cache.write(recipe, pickle.dumps(found))
    return found
