"""Data-parallel training under `torchrun`. In a single process, nothing is sent."""

from opwright.distributed.gradients import average_gradients, broadcast
from opwright.distributed.messages import gather, on_first
from opwright.distributed.place import get_rank, get_world_size

__all__ = ["average_gradients", "broadcast", "gather", "get_rank", "get_world_size", "on_first"]
