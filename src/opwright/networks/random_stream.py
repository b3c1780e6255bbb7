"""Making throwaway weights without disturbing a seeded program."""

from collections.abc import Iterator
from contextlib import contextmanager

import opwright as ow


@contextmanager
def keeping_the_random_stream() -> Iterator[None]:
    """A seeded program draws the same numbers with or without the block."""
    place = ow.get_rng_state()
    try:
        yield
    finally:
        ow.set_rng_state(place)
