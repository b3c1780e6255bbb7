"""How a kernel becomes loops. A schedule changes speed, and results only by rounding."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from opwright.ir import dtypes
from opwright.ir.dtypes import DType


class Schedule(NamedTuple):
    rows: int
    """Of a tile. With 0, rows are no axis of tiles, and go one at a time."""
    columns: int
    threads: tuple[int, int] = (1, 1)
    """How many share the rows of a tile, and how many its columns."""
    depth: int = 0
    """Of each `dot`."""
    sweeps: bool = True
    """The tile goes along the row for each round of reductions. Otherwise it holds its columns."""
    hoists_rows: bool = False
    """What is the same along a row is computed ahead of its sweeps, and so stays in registers."""
    peels_tail: bool = False
    """Whole tiles need no mask, and a second copy of the body does what is left."""
    sum_block: int = 0
    """A long row is summed in blocks of so many tiles, which keeps its rounding error small."""
    widens_sums: bool = False
    """Those blocks are added up in float64."""
    uses_scratch: bool = False
    """For values that a later sweep needs, partial sums, and transposed operands."""
    prefetches: bool = False
    streamed: frozenset[int] = frozenset()
    """The slots whose stores bypass the caches."""


class Binding(NamedTuple):
    """What a kernel's code depends on besides its launch."""

    offsets: DType = dtypes.int64
    precision: str = "ieee"
    """Of `dot`."""
    retries: bool = False
    """It may use plain products for `mul0`, since it can be run again if it meets a NaN."""
    streamed: frozenset[int] = frozenset()
    state: frozenset[str] = frozenset()
    """The memories that it must leave alone once an index check has failed."""
    aligned: frozenset[str] = frozenset()
    allocations: Mapping[str, int] = MappingProxyType({})
    is_spread: bool = False
    """It runs for many iterations of a loop at once, and a table has each one's offsets."""


ALIGNMENT = 16
"""Of the `aligned` memories. A GPU loads whole vectors where it knows of that."""
