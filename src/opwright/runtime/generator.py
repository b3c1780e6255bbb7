"""The stream of random keys. Draw n after a seed gets the same key, compiled or not."""

import hashlib
import operator
import os
import sys
import threading

import numpy as np
from numpy.typing import NDArray

from opwright.errors import TraceError
from opwright.ir.node import Node
from opwright.runtime.context import current

_lock = threading.Lock()
_next_key: int | None = None
"""None until the first draw or seed."""
_is_seeded = False
_forks = 0


def _hashed(*numbers: int) -> int:
    """A place in the stream, such that those of neighbouring numbers do not overlap."""
    digest = hashlib.sha256(" ".join(map(str, numbers)).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def seed(n: int) -> None:
    """Makes the random draws that follow repeatable."""
    set_rng_state(_hashed(operator.index(n)))


def get_rng_state() -> int:
    """The place in the stream of random draws."""
    global _next_key
    if current.watch:
        current.watch.prefer_eager("reads the place in the random stream")
    if _next_key is None:
        # A worker of PyTorch's loader has a seed of its own, which follows `torch.manual_seed`.
        data = sys.modules.get("torch.utils.data")
        worker = data and data.get_worker_info()
        _next_key = _hashed(worker.seed) if worker else int.from_bytes(os.urandom(8), "little")
    return _next_key


def set_rng_state(new_state: int) -> None:
    """Returns to a place that `get_rng_state` gave."""
    global _next_key, _forks, _is_seeded
    if current.trace:
        raise TraceError("Seeding would only act while the function is traced. Do it outside.")
    _next_key, _forks, _is_seeded = operator.index(new_state) % 2**64, 0, True


def _count_fork() -> None:
    global _forks
    _forks += 1


def _branch_off() -> None:
    """Each forked child gets a stream of its own, which follows from its parent's seed."""
    global _lock, _next_key, _forks
    _next_key = _hashed(get_rng_state(), _forks) if _is_seeded else None
    _lock, _forks = threading.Lock(), 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_branch_off)


class Key:
    """A whole number given as `key=`. Unlike other ints it is a run-time value."""

    def __init__(self, number: int) -> None:
        # In two halves, since JAX may have no 64-bit integers.
        self.array = np.array(divmod(number % 2**64, 2**32), np.uint32)


def scrambled(x: Node) -> Node:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


def take_keys(count: int) -> NDArray[np.uint64]:
    """The first of `count` consecutive keys."""
    global _next_key
    with _lock:
        first = get_rng_state()
        _next_key = (first + count) % 2**64
    return np.array(first, np.uint64)
