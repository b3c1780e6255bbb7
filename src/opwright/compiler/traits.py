"""The little that planning needs to know about a target."""

import math
from typing import NamedTuple

from opwright.compiler.graph import narrow_rows
from opwright.ir.rewrite import Rules

_WIDE_ROWS = range(1 << 13, 1 << 18)
_SHORT_CHUNK = 16
"""A few wide rows would otherwise be one task, for one thread."""


class Traits(NamedTuple):
    """The defaults suit a CPU."""

    fewest_chunk_rows: int = 64
    chunk_elements: int = 0
    tile_elements: int = 1 << 16
    """The size of a block of attention's scores. A few fit a CPU's second-level cache together."""
    most_row_reductions: float = math.inf
    """In one kernel. On a GPU, each needs registers of its own."""
    first_rules: Rules = narrow_rows.RULES
    """More reasons to take an axis apart."""
    last_rules: Rules = Rules()
    """Rewrites into what its kernels can do, or do better."""

    def chunk_rows(self, rows: int, width: int) -> int:
        """How many rows one task adds up before it stores a partial sum of their columns."""
        if rows <= 2 * self.fewest_chunk_rows and width in _WIDE_ROWS:
            return _SHORT_CHUNK
        return max(self.fewest_chunk_rows, self.chunk_elements >> (width - 1).bit_length())
