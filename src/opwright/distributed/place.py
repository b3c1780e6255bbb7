"""Which process of a job this is. `torchrun` says so in the environment."""

import os


def get_rank() -> int:
    """The number of this process, from 0."""
    return int(os.environ.get("RANK", 0)) if get_world_size() > 1 else 0


def get_world_size() -> int:
    """How many processes train together: 1 unless `torchrun` started them."""
    return int(os.environ.get("WORLD_SIZE", 1))
