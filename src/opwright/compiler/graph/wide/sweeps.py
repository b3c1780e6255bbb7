"""Given the digits to cut: what each tile computes, and how many sweeps over the tiles it takes.

An exit that sums over a cut digit is known only when its sweep ends, so whatever needs it waits for
the next. The exception is a sum of exponentials, which can run beside its maximum (`online.py`).
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from opwright.compiler.graph.wide import online
from opwright.compiler.graph.wide.axes import Digit, Place, SplitError, before
from opwright.compiler.graph.wide.chains import Chain
from opwright.ir import ops
from opwright.ir.dtypes import HALF_FLOATS
from opwright.ir.node import Node, Shape


class Part(NamedTuple):
    """A tile of a value."""

    node: Node
    cut: tuple[Place | None, ...]
    """The place of each digit."""

    @property
    def summed(self) -> tuple[bool, ...]:
        return tuple(bool(x and x.axis >= self.node.ndim) for x in self.cut)

    def shape(self, extents: Sequence[int], blocks: Sequence[int]) -> Shape:
        shape = list(self.node.shape)
        for place, extent, block in zip(self.cut, extents, blocks, strict=True):
            if place and place.axis < len(shape):
                shape[place.axis] = shape[place.axis] // extent * block
        return tuple(shape)


@dataclass
class Sweep:
    exits: list[Part]
    computed: dict[Part, list[Part]] = field(default_factory=dict)
    """Each with its sources, which come before it."""
    read: list[Part] = field(default_factory=list)
    running: dict[Part, Part] = field(default_factory=dict)
    """For each sum that follows a growing maximum, the exit that is that maximum."""

    def by_programs(self) -> list["Sweep"]:
        """In parts whose sums can each stay in one program's registers. They repeat some work.

        Keys' gradients sum over the queries, and queries' over the keys, so those two part.
        """
        groups: dict[tuple[bool, ...], list[Part]] = {}
        for part in sorted(self.exits, key=lambda x: sum(x.summed)):
            covered = (x for x in groups if all(map(operator.le, x, part.summed)))
            # Partial sums that followed different maxima could not be added up afterwards.
            is_online = part in self.running or part in self.running.values()
            key = part.summed if is_online else next(covered, part.summed)
            groups.setdefault(key, []).append(part)
        return list(map(self._only, groups.values()))

    def _only(self, exits: list[Part]) -> "Sweep":
        needed = set(exits)
        for part, sources in reversed(self.computed.items()):
            needed.update(sources if part in needed else ())
        computed = {x: y for x, y in self.computed.items() if x in needed}
        running = {x: y for x, y in self.running.items() if x in exits}
        return Sweep(exits, computed, [x for x in self.read if x in needed], running)


class UncuttableError(Exception):
    pass


def sweeps_of(chain: Chain, digits: Sequence[Digit]) -> list[Sweep]:
    return _Sweeper(chain, digits).sweeps()


def sources_of(part: Part, extents: Sequence[int]) -> list[Part] | None:
    cuts: list[list[Place | None]] = [[] for _ in part.node.inputs]
    for place, extent in zip(part.cut, extents, strict=True):
        try:
            places = before(part.node, place, extent) if place else [None] * len(cuts)
        except SplitError:
            return None
        if places is None:
            return None
        for cut, found in zip(cuts, places, strict=True):
            cut.append(found)
    return [Part(x, tuple(cut)) for x, cut in zip(part.node.inputs, cuts, strict=True)]


class _Sweeper:
    def __init__(self, chain: Chain, digits: Sequence[Digit]) -> None:
        self._chain, self._extents = chain, [digit.extent for digit in digits]
        self._exits = {x: Part(x, tuple(digit.places[x] for digit in digits)) for x in chain.exits}
        self._between = set(chain.between)
        products = (x for x in chain.wide if x.op is ops.MATMUL)
        self._narrow = max(y.size for y in (*chain.exits, *(y for x in products for y in x.inputs)))
        self._compared = _compared_extremes(chain)
        self._sources: dict[Part, list[Part] | None] = {}
        self._first: dict[Part, int] = {}
        """The first sweep whose tiles can have each part."""
        self._stored: dict[Node, int] = defaultdict(int)
        """The first sweep that can read each value from memory."""
        self._running: dict[Part, Part] = {}

    def sweeps(self) -> list[Sweep]:
        if not all(map(self._is_disjoint, self._exits.values())):
            raise UncuttableError
        parts: dict[Node, list[Part]] = {x: [] for x in self._between}
        pending = list(self._exits.values())
        while pending:
            if (part := pending.pop()) not in self._sources:
                self._sources[part] = sources = self._expanded(part)
                parts.setdefault(part.node, []).append(part)
                pending += sources or ()
        for node in sorted(parts, key=lambda x: x.serial):
            self._schedule(node, parts[node])
        by_number = defaultdict(list)
        for part in self._exits.values():
            by_number[self._first[part]].append(part)
        return [self._sweep(number, exits) for number, exits in sorted(by_number.items())]

    def _is_disjoint(self, part: Part) -> bool:
        """Two digits may come to one place by two ways, as in `s + s.T`."""
        spans = sorted(zip(filter(None, part.cut), self._extents, strict=True))
        pairs = combinations(spans, 2)
        return all(a.axis != b.axis or b.inner % (a.inner * n) == 0 for (a, n), (b, _) in pairs)

    def _is_never_read(self, node: Node) -> bool:
        if node.op is ops.CAST and node.inputs[0].dtype in HALF_FLOATS:
            return True
        if node in self._chain.free:
            is_cheap = node.op in ops.VIEWS or node.op is ops.CONST or node.dtype.kind == "b"
            return is_cheap or node.size > self._narrow
        return node in self._chain.wide or node in self._compared or node.op is ops.CONST

    def _expanded(self, part: Part) -> list[Part] | None:
        """What a tile may compute the part from."""
        node = part.node
        if not (
            self._is_never_read(node) or node in self._between or part == self._exits.get(node)
        ):
            return None
        sources = sources_of(part, self._extents)
        if sources is None and node in self._chain.wide | self._compared | self._exits.keys():
            raise UncuttableError
        return sources

    def _schedule(self, node: Node, parts: list[Part]) -> None:
        def by_sources(part: Part) -> int:
            return max((self._first[x] for x in self._sources[part] or ()), default=0)

        if own := self._exits.get(node):
            self._first[own] = self._beside_its_peak(own, by_sources(own))
            self._stored[node] = self._first[own] + 1
        elif node in self._between:
            self._stored[node] = max(self._stored[x] for x in node.inputs)
        for part in parts:
            if self._sources[part] is None:
                self._first[part] = self._stored[node]
            elif self._is_never_read(node):
                self._first[part] = by_sources(part)
            elif part != own:
                self._first[part] = min(by_sources(part), self._stored[node])

    def _beside_its_peak(self, part: Part, otherwise: int) -> int:
        term = online.running_term(part.node)
        peak = term and self._exits.get(term.peak)
        if not term or not peak or not any(peak.summed) or peak.summed != part.summed:
            return otherwise
        if term.peak in self._compared:  # Each tile finds it whole, so it never grows.
            return otherwise
        number, step = self._first[peak], part
        for _, n in reversed(term.path):
            sources = self._sources[step] or []
            if any(self._first[x] > number for x in (*sources[:n], *sources[n + 1 :])):
                return otherwise
            step = sources[n]
        if [Part(term.scores, step.cut)] != self._sources[peak]:
            return otherwise
        self._running[part] = peak
        return number

    def _sweep(self, number: int, exits: list[Part]) -> Sweep:
        sweep = Sweep(exits, running={x: y for x, y in self._running.items() if x in exits})
        peaks = {x.node for x in sweep.running.values()}
        seen, pending = set(exits), list(exits)
        for part in pending:
            node, sources = part.node, self._sources[part]
            is_at_hand = self._stored[node] <= number and not self._is_never_read(node)
            if is_at_hand or sources is None:
                sweep.read += [] if node in peaks else [part]
            else:
                sweep.computed[part] = sources
                pending += [x for x in dict.fromkeys(sources) if x not in seen]
                seen.update(sources)
        sweep.computed = dict(sorted(sweep.computed.items(), key=lambda x: x[0].node.serial))
        return sweep


def _compared_extremes(chain: Chain) -> set[Node]:
    """The derivative of a maximum finds it by equality, so one tile must make both sides."""
    found = set()
    for node in chain.wide:
        for x in node.inputs if node.op in ops.COMPARISONS else ():
            while x.op in ops.VIEWS:
                (x,) = x.inputs
            if x.op is ops.REDUCE and x.attr[0] is not ops.ADD and x.inputs[0] in chain.wide:
                found.add(x)
    return found
