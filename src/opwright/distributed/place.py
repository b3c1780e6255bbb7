"""Which process of a job this is, by the script's process group or `torchrun`'s environment."""

import os
import sys


def get_rank() -> int:
    """The number of this process, from 0."""
    return _place()[0]


def get_world_size() -> int:
    """How many processes train together: 1 unless `torchrun` or a process group joins them."""
    return _place()[1]


def _place() -> tuple[int, int]:
    library = sys.modules.get("torch.distributed")
    if library and library.is_available() and library.is_initialized():
        return library.get_rank(), library.get_world_size()
    size = int(os.environ.get("WORLD_SIZE", 1))
    return int(os.environ.get("RANK", 0)) if size > 1 else 0, size
