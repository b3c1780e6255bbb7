"""Data-parallel training under `torchrun`. In a single process, all of it does nothing."""

from opwright.distributed.place import get_rank, get_world_size

__all__ = ["get_rank", "get_world_size"]
