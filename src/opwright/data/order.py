"""Shuffled orders, of which any stretch is computed without the rest.

They are plain integer arithmetic, with none of NumPy's generators, whose streams may change.
Saved positions rely on the exact values, so nothing here may change either.
"""

import hashlib
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from opwright.distributed import on_first
from opwright.ops.checks import whole
from opwright.runtime.generator import take_keys

Indices: TypeAlias = NDArray[np.int64]
_Words: TypeAlias = NDArray[np.uint64]

_LONGEST_SORTED = 4096
"""A Feistel network of few bits mixes badly, so up to this length hashes are sorted instead."""


def chosen_seed(op: str, seed: int | None, *, shared: bool = True) -> int:
    """`seed`, or for None one from the random stream."""
    if seed is not None:
        return whole(op, "seed", seed)
    drawn = int(take_keys(1)) % 2**63
    # The processes of a job must agree, and their streams may differ.
    return on_first(lambda: drawn) if shared else drawn


def shuffled(length: int, key: str, start: int, stop: int) -> Indices:
    """Places `start` to `stop` of the permutation of `range(length)` that `key` picks."""
    keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")
    if length <= _LONGEST_SORTED:
        hashes = _scrambled(_scrambled(np.arange(length, dtype=np.uint64) ^ keys[0]) + keys[1])
        return np.argsort(hashes)[start:stop].astype(np.int64)
    bits = (length - 1).bit_length()
    values = _feistel(np.arange(start, stop, dtype=np.uint64), bits, keys)
    # The network permutes up to a power of two. Following a value's cycle leads back into range.
    outside = np.flatnonzero(values >= length)
    while outside.size:
        values[outside] = _feistel(values[outside], bits, keys)
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _feistel(values: _Words, bits: int, keys: _Words) -> _Words:
    """A bijection on numbers of `bits` bits. In turn, each half is changed by the other's hash."""
    low_bits = bits // 2
    high, low = values >> low_bits, values & (2**low_bits - 1)
    for first, second in keys.reshape(-1, 2):
        high ^= _scrambled(low ^ first) >> (64 - (bits - low_bits))
        low ^= _scrambled(high ^ second) >> (64 - low_bits)
    joined: _Words = high << low_bits | low
    return joined


def _scrambled(x: _Words) -> _Words:
    """The finaliser of SplitMix64. It is a bijection, so distinct inputs never tie in a sort."""
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    x ^= x >> 31
    return x
