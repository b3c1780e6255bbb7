"""Batches, in an order that depends only on a seed and the number of the epoch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opwright.data.datasets import Indexable, batch_of, length_of
from opwright.data.order import Indices, chosen_seed, shuffled
from opwright.distributed import get_rank, get_world_size
from opwright.errors import ArgumentError
from opwright.ops.checks import at_least, whole

_BLOCK = 8192
"""About this many indices are computed together, to spread the cost of NumPy's calls."""


class Counts(NamedTuple):
    """How many real items a batch has in this process, and in all of them together."""

    own: int
    total: int


@dataclass
class _Place:
    """How far an epoch has come."""

    epoch: int
    batches: int = 0
    has_iterator: bool = False


class DataLoader:
    """Each `iter()` runs one epoch over `dataset`.

    Among several processes, each loads its own part of a global batch, which has `batch_size`
    items for every process. With `shard=False` each loads everything.
    """

    def __init__(
        self,
        dataset: Indexable,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        seed: int | None = None,
        shard: bool = True,
    ) -> None:
        length_of("DataLoader", dataset)
        self.dataset, self.collate_fn = dataset, collate_fn
        self.batch_size = at_least("DataLoader", "batch_size", batch_size, 1)
        self.shuffle, self.drop_last = bool(shuffle), bool(drop_last)
        self.shard = shard
        self._rank, self._ranks = (get_rank(), get_world_size()) if shard else (0, 1)
        if not 0 <= self._rank < self._ranks:
            raise ArgumentError(
                f"DataLoader cannot shard for RANK={self._rank} with WORLD_SIZE={self._ranks}."
            )
        self._seed = chosen_seed("DataLoader", seed, shared=shard) if shuffle else 0
        self._place = _Place(epoch=0)
        self.counts = Counts(0, 0)

    @property
    def _global_batch_size(self) -> int:
        return self.batch_size * self._ranks

    def __len__(self) -> int:
        full, rest = divmod(len(self.dataset), self._global_batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self._place.has_iterator:
            self._place = _Place(self._place.epoch + 1)
        self._place.has_iterator = True
        return self._batches(self._place, f"epoch {self._place.epoch} of {self._seed}")

    def _batches(self, place: _Place, key: str) -> Iterator[Any]:
        for indices in self._global_batches(key, place.batches):
            each, extra = divmod(len(indices), self._ranks)
            start, own = self._rank * each + min(self._rank, extra), each + (self._rank < extra)
            # A process without items gets a filler, since the others wait for it at every step.
            batch = self._load(indices[start : start + own] if own else indices[:1])
            self.counts = Counts(own, len(indices))
            place.batches += 1
            yield batch

    def _global_batches(self, key: str, skipped: int) -> Iterator[Indices]:
        length, size = len(self.dataset), self._global_batch_size
        end, block_size = min(len(self) * size, length), size * max(_BLOCK // size, 1)
        for start in range(skipped * size, end, block_size):
            stop = min(start + block_size, end)
            block = shuffled(length, key, start, stop) if self.shuffle else np.arange(start, stop)
            for offset in range(0, len(block), size):
                yield block[offset : offset + size]

    def _load(self, indices: Indices) -> Any:
        if self.collate_fn is None:
            return batch_of(self.dataset, indices)
        return self.collate_fn([self.dataset[index] for index in indices.tolist()])

    def _settings(self) -> dict[str, int]:
        """What a saved place means nothing without."""
        return {
            "dataset_length": len(self.dataset),
            "global_batch_size": self._global_batch_size,
            "shuffle": self.shuffle,
            "drop_last": self.drop_last,
        }

    def state_dict(self) -> dict[str, int]:
        """The place of the next batch, by the newest iterator. All processes have the same."""
        epoch, batches = self._place.epoch, self._place.batches
        if batches and batches >= len(self):
            epoch, batches = epoch + 1, 0
        return self._settings() | {"seed": self._seed, "epoch": epoch, "batches": batches}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Makes the next `iter()` go on from a saved place, with the saved seed."""
        op = "DataLoader.load_state_dict"
        if missing := [name for name in self.state_dict() if name not in state_dict]:
            raise ArgumentError(f"{op} got no loader's state: it lacks {', '.join(missing)}.")
        if differences := [
            f"{name} is {state_dict[name]} there and {value} here"
            for name, value in self._settings().items()
            if state_dict[name] != value
        ]:
            raise ArgumentError(f"{op} got another loader's state: {'; '.join(differences)}.")
        seed = whole(op, "seed", state_dict["seed"])
        epoch, batches = (at_least(op, name, state_dict[name], 0) for name in ("epoch", "batches"))
        if batches and batches >= len(self):
            raise ArgumentError(f"{op} cannot skip {batches} batches in an epoch of {len(self)}.")
        self._seed, self._place = seed, _Place(epoch, batches)
