"""The stream of random keys. Draw n after a seed gets the same key, compiled or not."""

import hashlib
import operator
import os
import threading

import numpy as np
from numpy.typing import NDArray

from opwright.errors import TraceError
from opwright.frontend.context import current
from opwright.ir.node import Node

_lock = threading.Lock()
_next_key = int.from_bytes(os.urandom(8), "little")


def seed(n: int) -> None:
    """Makes the random draws that follow repeatable."""
    # Hashed, so that the streams of neighbouring seeds do not overlap.
    digest = hashlib.sha256(str(operator.index(n)).encode()).digest()
    set_rng_state(int.from_bytes(digest[:8], "little"))


def get_rng_state() -> int:
    """The place in the stream of random draws."""
    return _next_key


def set_rng_state(new_state: int) -> None:
    """Returns to a place that `get_rng_state` gave."""
    if current.trace:
        raise TraceError("Seeding would only act while the function is traced. Do it outside.")
    _move_to(operator.index(new_state))


def _move_to(key: int) -> None:
    global _next_key
    _next_key = key % 2**64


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
    with _lock:
        first = _next_key
        _move_to(first + count)
    return np.array(first, np.uint64)
