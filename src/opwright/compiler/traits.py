"""What the compiler needs to know about a target. It asks for nothing else."""

import math
from typing import NamedTuple

from opwright.ir.rewrite import Rules

_WIDE_ROWS = range(1 << 13, 1 << 18)
_SHORT_CHUNK = 16
"""A few wide rows would otherwise be one task, for one thread."""
_SHORTEST_CHUNK, _FEW_ROWS = 4, 256


class Core(NamedTuple):
    """One thread does a task, a vector at a time, with scratch memory in its own cache."""

    vector_bytes: int
    streams_from: float = math.inf
    """The bytes that a kernel must move for its stores to bypass the caches."""


class ThreadGroup(NamedTuple):
    """A group of threads does a task, and holds a tile in their registers."""

    threads: int = 128
    """The usual number. A long row or a matmul takes twice as many."""
    most_threads: int = 512
    elements: int = 8
    """For each thread, usually. Eight make two loads of 16 bytes."""
    most_elements: int = 160
    """For each thread, so that a whole row fits."""
    multiplies_half_floats: bool = True


class Costs(NamedTuple):
    """Times, in the operations that a matmul does meanwhile. Sizes count elements.

    They are the same for all machines of a kind, since they decide the order of sums.
    """

    move: float = 20
    """To read or write one element in main memory."""
    pack: float = 8
    """To copy one into a matmul's panels."""
    term: float = 4
    """To multiply and add one element in a row kernel."""
    step: float = 30_000
    """To start a kernel."""
    tile: int = 1 << 16
    """What the nearest cache holds, beside the operands."""
    cache: int = 1 << 22
    """What no cache holds."""
    budget: int = 1 << 23
    """No wide value of more than this is stored, if it can be tiled at all."""
    kernel_side: int = 0
    """Of the tiles that one kernel can hold in registers. With 0, a loop runs several kernels."""
    half_side: int = 0
    """The same for 16-bit products, if those go to tensor cores."""
    halves: tuple[str, ...] = ()
    """The names of the dtypes whose products run faster once their operands are rounded."""
    loop_budget: int = 0
    """A greater budget for the tiles of a loop that runs several kernels."""
    programs: int = 1
    """Of a launch that keeps the machine busy."""
    lanes: int = 1024
    """The elements of a recurrence's state that keep the machine busy."""
    fewest_chunks: int = 128
    """That repay a second pass over a recurrence, and the kernels between the two."""

    @property
    def is_native(self) -> bool:
        """Whether loops run on threads of ours, which can skip a tile and need work dealt out."""
        return not self.kernel_side

    def prefers_sums(self, uses: int, *, copies: int) -> bool:
        """Whether a row kernel beats a matmul, if each element of a matrix meets so few numbers.

        A matmul's tile takes six rows for a matrix that it packs, or else a vector of columns.
        Packing costs one of the `copies`, and transposing two more.
        """
        return uses * self.term < (copies * self.pack + 2 * 6 if copies else 2 * 8)

    def traffic(self, size: float) -> float:
        """To move one element of a working set of this size."""
        beyond = math.log(max(size / self.tile, 1)) / math.log(self.cache / self.tile)
        return self.move * min(beyond, 1)


class Traits(NamedTuple):
    processor: Core | ThreadGroup
    costs: Costs
    first_rules: Rules = Rules()
    """More reasons to take an axis of the graph apart."""
    last_rules: Rules = Rules()
    """They rewrite the graph into what the target's kernels can do, or do better."""
    kernel_rules: Rules = Rules()
    """They spell a kernel in the ops that the target prints."""
    fewest_chunk_rows: int = 64
    chunk_elements: int = 0
    most_row_reductions: float = math.inf
    """In one kernel. On a GPU, each needs registers of its own."""
    most_buffers: int | None = None
    deepest_fused_product: float = math.inf
    """In 32 or 64 bits. Beyond it, a library's matmul saves more than a fused epilogue would."""
    shares_launches: bool = False
    """It needs tiles that any number of threads can hold."""
    uses_winograd: bool = False
    """It needs loops that can be skipped, and a cache that holds a block's transforms."""
    widest_finished_sum: int = 1 << 14
    """A weight's gradient always gets a finishing stage, so a larger batch needs no new kernel."""

    def chunk_rows(self, rows: int, width: int) -> int:
        """How many rows one task adds up before it stores a partial sum of their columns."""
        if _WIDE_ROWS.start <= width < _WIDE_ROWS.stop and rows <= 2 * self.fewest_chunk_rows:
            return _SHORT_CHUNK
        chunk = self.fewest_chunk_rows
        while 2 * chunk * width <= self.chunk_elements:
            chunk *= 2
        while chunk > _SHORTEST_CHUNK and _FEW_ROWS < rows < self.costs.programs * chunk:
            chunk //= 2
        return chunk


GRID = Traits(
    ThreadGroup(),
    Costs(step=1e8, kernel_side=32, loop_budget=1 << 27, programs=132, lanes=1 << 16),
    fewest_chunk_rows=16,
    chunk_elements=4096,
    most_row_reductions=24,
)
"""What GPUs have in common. Short chunks give thousands of rows enough programs."""
