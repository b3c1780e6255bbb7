"""Chooses a chain's tiles by their cost: operations done again, against elements moved."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opwright.compiler.graph.half_products import is_half_product
from opwright.compiler.graph.wide.axes import Digit, Place, digits_of
from opwright.compiler.graph.wide.chains import Chain, work
from opwright.compiler.graph.wide.registers import MOST_LIGHT_PRODUCTS
from opwright.compiler.graph.wide.sweeps import Part, Sweep, UncuttableError, sweeps_of
from opwright.compiler.traits import Costs
from opwright.ir import ops
from opwright.ir.assumptions import estimating
from opwright.ir.sizes import divides, is_symbolic, magnitude

_SIDES = (1 / 8, 1 / 2, 1, 2, 4, 8)
"""Those to try, beside that of a square that fills the nearest cache."""
_ALL = 1 << 62
_MARGIN = 1.05
"""Tiles must promise this much. A layer's hidden values promise less, and gain nothing."""
_FEWEST_TASKS = 4
_BOUNDS_PER_TILE = 32
"""As elements, what it is worth to keep the tables of `skipping.py` small."""


class Tiling(NamedTuple):
    digits: list[Digit]
    """Outermost first. With none, the wide values are stored."""
    blocks: list[int]
    sweeps: list[Sweep]
    skips: bool = False

    @property
    def extents(self) -> list[int]:
        return [digit.extent for digit in self.digits]

    @property
    def counts(self) -> list[int]:
        return [-(-x // y) for x, y in zip(self.extents, self.blocks, strict=True)]

    def size(self, part: Part) -> int:
        return math.prod(part.shape(self.extents, self.blocks))


def best_tiling(chain: Chain, costs: Costs) -> Tiling:
    """The fastest that keeps within the budget or, if none does, the smallest."""
    may_skip = costs.is_native and chain.is_masked
    known: dict[tuple[int, ...], list[Sweep] | None] = {}
    scored = []
    plane = _plane(chain)
    with estimating():
        candidates = list(_candidates(*plane, costs))
    for digits, blocks, is_square in candidates:
        if (key := tuple(map(id, digits))) not in known:
            try:
                known[key] = sweeps_of(chain, digits)
            except UncuttableError:
                known[key] = None
        if sweeps := known[key]:
            tiling = Tiling(digits, blocks, sweeps, may_skip and is_square)
            with estimating():
                held = int(max(_held(chain, tiling, sweep) for sweep in sweeps))
                time = float(sum(_time(chain, tiling, sweep, costs) for sweep in sweeps))
            scored.append(
                (
                    max(held, costs.budget, costs.loop_budget),
                    time * (_MARGIN if digits else 1),
                    tiling,
                )
            )
    return _with_enough_tasks(chain, min(scored, key=lambda x: x[:2])[2], costs)


def kernel_tiling(chain: Chain, costs: Costs) -> Tiling | None:
    """Square tiles of one matrix each, for a target that keeps them in registers."""
    if not (side := costs.kernel_side):
        return None
    side = costs.half_side if is_half_product(chain.anchor) else side
    rows, columns, batch = _plane(chain)
    digits = [*columns, *rows, *batch]
    if not rows or not columns or not all(x.places for x in digits):
        return None
    blocks = [1] * len(digits)
    for n in (0, len(columns)):
        dividing = (x for x in range(side, side * 3 // 4 - 1, -1) if divides(x, digits[n].extent))
        blocks[n] = min(next(dividing, side), digits[n].extent)
    try:
        return Tiling(digits[::-1], blocks[::-1], sweeps_of(chain, digits[::-1]), chain.is_masked)
    except UncuttableError:
        return None


def with_fitting_steps(tiling: Tiling, sweep: Sweep, grid: Sequence[int], costs: Costs) -> Tiling:
    """With so many products, two sums and two whole squares would not fit in registers."""
    if sum(x.node.op is ops.MATMUL for x in sweep.computed) <= MOST_LIGHT_PRODUCTS:
        return tiling
    blocks = enumerate(tiling.blocks)
    is_large = costs.half_side > costs.kernel_side
    halved = [
        x // 2 if is_large and n not in grid and x == costs.half_side else x for n, x in blocks
    ]
    return tiling._replace(blocks=halved)


def _plane(chain: Chain) -> tuple[list[Digit], list[Digit], list[Digit]]:
    """The digits of the anchor's rows, of its columns and of its batch, innermost first."""
    anchor, digits = chain.anchor, digits_of(chain)
    axes = range(anchor.ndim)
    by_length = (
        axes if anchor.op is ops.MATMUL else sorted(axes, key=lambda n: magnitude(anchor.shape[n]))
    )
    plane = sorted(by_length[-2:])
    batch = [x for axis in reversed(axes) if axis not in plane for x in digits[axis]]
    return digits[plane[0]] if plane[1:] else [], digits[plane[-1]], batch


def _candidates(
    rows: list[Digit], columns: list[Digit], batch: list[Digit], costs: Costs
) -> Iterator[tuple[list[Digit], list[int], bool]]:
    yield [], [], False
    sides = [max(2, round(math.sqrt(costs.tile) * x)) for x in _SIDES]
    shapes = [(x, _ALL) for x in sides] + [(_ALL, x) for x in sides] + [(x, x) for x in sides[1:]]
    seen = set()
    for height, width in [*shapes, (sides[1], sides[2])]:
        down, across = _blocks(rows, height), _blocks(columns, width)
        room = max(costs.tile // 4 // int(math.prod([*down, *across])), 1)
        pairs = [
            *zip([*columns, *rows, *batch], [*across, *down, *_blocks(batch, room)], strict=True)
        ]
        cut = [(digit, block) for digit, block in reversed(pairs) if block < digit.extent]
        if cut and (key := tuple(block for _, block in pairs)) not in seen:
            seen.add(key)
            is_square = all(any(x is y for x, _ in cut for y in side) for side in (rows, columns))
            yield [digit for digit, _ in cut], [block for _, block in cut], is_square


def _blocks(digits: Sequence[Digit], wanted: int) -> list[int]:
    """Whose product is about `wanted`. The inner digits fill up first."""
    blocks = []
    wanted = max(wanted // int(math.prod(x.extent for x in digits if not x.places)), 1)
    for extent, places in digits:
        blocks.append(_block(extent, wanted) if places else extent)
        wanted = max(wanted // int(blocks[-1]), 1) if places else wanted
    return blocks


def _block(extent: int, wanted: int) -> int:
    """A remainder needs kernels of its own, and a ragged block needs masks."""
    if extent <= wanted * 3 // 2:
        return extent
    dividing = [n for n in range(wanted // 2 + 1, wanted * 3 // 2 + 1) if divides(n, extent)]
    return min(dividing, key=lambda n: (n % 16 > 0, n % 8 > 0, abs(n - wanted)), default=wanted)


def _stored(chain: Chain, sweep: Sweep) -> set[Part]:
    """The wide parts that pass from one kernel to another."""
    products = [(x, y) for x, y in sweep.computed.items() if x.node.op is ops.MATMUL]
    parts = {part for x, sources in products for part in (x, *sources)}
    parts.update(x for x in sweep.computed if x.node is chain.anchor)
    for part, sources in reversed(sweep.computed.items()):
        if part in parts and part.node.op in ops.VIEWS:
            parts.update(sources)
    return {x for x in parts if x.node in chain.wide and x.node.op not in ops.VIEWS}


def _copied(tiling: Tiling, sweep: Sweep) -> int:
    """The size of the exits whose tiles do not lie in their result one after another."""
    total = 0
    for part in sweep.exits:
        shape, tile = part.node.shape, part.shape(tiling.extents, tiling.blocks)
        cuts = zip(part.cut, tiling.extents, tiling.blocks, strict=True)
        kept = [(x.axis, n % m) for x, n, m in cuts if x and x.axis < len(shape)]
        total += part.node.size * any(rest or math.prod(tile[:axis]) > 1 for axis, rest in kept)
    return total


def _held(chain: Chain, tiling: Tiling, sweep: Sweep) -> int:
    masks = (x.node.size for x in sweep.read if x.node in chain.free)
    bounds = _BOUNDS_PER_TILE * math.prod(tiling.counts) * tiling.skips
    return max(
        *map(tiling.size, _stored(chain, sweep)), *masks, _copied(tiling, sweep) // 2, bounds
    )


def _time(chain: Chain, tiling: Tiling, sweep: Sweep, costs: Costs) -> float:
    size, computed = tiling.size, sweep.computed
    time = sum(
        work(x.node.op, size(x), sources[0].shape(tiling.extents, tiling.blocks))
        for x, sources in computed.items()
        if sources
    )
    time += costs.step * (1 + sum(x.node.op is ops.MATMUL for x in computed))
    for part in (*sweep.read, *sweep.exits):
        each = max(costs.pack, costs.move * (part.node.size > costs.cache))
        time += size(part) * (1 + any(part.summed)) * each
    stored = sum(map(size, _stored(chain, sweep)))
    time += 2 * stored * costs.traffic(stored)
    tiles = math.prod(x / y for x, y in zip(tiling.extents, tiling.blocks, strict=True))
    if tiling.skips:  # As for a causal mask: half of them, and those on the diagonal.
        tiles *= (1 + 1 / min(tiling.counts[-2:])) / 2
    return time * tiles + 2 * costs.move * _copied(tiling, sweep)


def _with_enough_tasks(chain: Chain, tiling: Tiling, costs: Costs) -> Tiling:
    """If sums leave too few independent iterations, deals a digit's blocks out to several."""
    if not tiling.digits or not costs.is_native:
        return tiling
    with estimating():
        counts = list(map(int, tiling.counts))
    tasks = min(math.prod(counts[n] for n in independent(tiling, x, costs)) for x in tiling.sweeps)
    for n, ((extent, places), block) in enumerate(zip(tiling.digits, tiling.blocks, strict=True)):
        if is_symbolic(extent):
            continue
        groups = math.gcd(extent // block, _FEWEST_TASKS // tasks or 1)
        if block > 1 and extent % block == 0 and 1 < groups < extent // block:
            halves = [
                Digit(length, {x: Place(y.axis, y.inner * inner) for x, y in places.items()})
                for length, inner in [(groups, block), (extent // block // groups, block * groups)]
            ]
            digits = [*tiling.digits[:n], *halves, *tiling.digits[n + 1 :]]
            blocks = [*tiling.blocks[:n], 1, 1, *tiling.blocks[n + 1 :]]
            return Tiling(digits, blocks, sweeps_of(chain, digits), tiling.skips)
    return tiling


@estimating()
def independent(tiling: Tiling, sweep: Sweep, costs: Costs) -> list[int]:
    """The digits whose blocks can run at the same time.

    An exit that sums over one gets a partial sum for each block, if those are small enough.
    """
    chosen: list[int] = []
    counts, tasks = tiling.counts, 1
    copies = dict.fromkeys(sweep.exits, 1)
    for n in sorted(range(len(counts)), key=lambda n: any(x.summed[n] for x in sweep.exits)):
        more = {x: k * counts[n] if x.summed[n] else k for x, k in copies.items()}
        partial = sum(x.node.size * k for x, k in more.items() if k > 1)
        room = costs.budget // 2 if tasks * counts[n] <= _FEWEST_TASKS else costs.tile
        if more == copies or (partial <= room and not any(x.summed[n] for x in sweep.running)):
            chosen.append(n)
            copies, tasks = more, tasks * counts[n]
    return sorted(chosen)
