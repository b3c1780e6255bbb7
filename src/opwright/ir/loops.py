"""The one op with a graph inside. Scans, checkpoints and loops over tiles are all made of it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from opwright.errors import Origin
from opwright.ir import build, ops
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.node import Bundle, Node, Shape, placeholder
from opwright.ir.strides import Strides, contiguous

_FREE = frozenset({ops.CONST, ops.IOTA, ops.ARRAY})


@dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """Runs `body` for each index of the shape `counts`.

    The body takes the carried values, then one slice of each sliced operand, then the fixed
    operands. It gives the next carried values, then one slice of each stacked result. The node
    has the same inputs and results, but with `counts` as the leading axes of whatever is sliced.
    """

    body: Graph
    carried: int
    sliced: int
    counts: Shape
    reverse: bool = False

    @property
    def iterations(self) -> int:
        return math.prod(self.counts)

    def is_sliced(self, operand: int) -> bool:
        return self.carried <= operand < self.carried + self.sliced

    def leading(self, operand: int) -> Shape:
        """The axes that an operand has before those of the body's input."""
        return self.counts * self.is_sliced(operand)

    @property
    def serial_iterations(self) -> int:
        """So many in a row must take their turns. Such runs do not depend on one another."""
        return self.iterations if self.carried else 1

    @property
    def stacked(self) -> range:
        """The positions of the body's outputs that are stacked."""
        return range(self.carried, len(self.body.outputs))

    def stacked_shape(self, output: int) -> Shape:
        """The loop's axes, and then those of a slice."""
        return self.counts + self.body.outputs[output].shape

    def stacking(self, output: int) -> Sequence[int]:
        """The order in which a stacked result has the loop's axes and then those of its slices."""
        return range(len(self.counts) + self.body.outputs[output].ndim)

    def stacked_strides(self, output: int) -> Strides:
        """Along the loop's axes, and then along those of a slice."""
        lengths, order = self.stacked_shape(output), self.stacking(output)
        strides = contiguous(tuple(lengths[axis] for axis in order))
        return tuple(strides[order.index(axis)] for axis in range(len(order)))

    @property
    def operand_forms(self) -> list[tuple[Shape, DType]]:
        return [(self.leading(n) + x.shape, x.dtype) for n, x in enumerate(self.body.inputs)]

    def over(self, operands: Sequence[Node], origin: Origin | None = None) -> Bundle:
        stacked = [
            (tuple(self.stacked_shape(n)[x] for x in self.stacking(n)), self.body.outputs[n].dtype)
            for n in self.stacked
        ]
        forms = self.operand_forms[: self.carried] + stacked
        return Bundle(ops.LOOP, operands, forms, self, origin)

    def __repr__(self) -> str:
        head = f"{self.counts} carried={self.carried} sliced={self.sliced} reverse={self.reverse}"
        return f"{head} {self.body}".replace("\n", "\n  ")


@dataclass(frozen=True, eq=False, repr=False)
class TileLoop(Loop):
    """A loop that the compiler makes, after differentiation, over the tiles of some values."""

    spans: tuple[Shape, ...] = ()
    """The leading axes of each operand: `counts`, but for a 1 where iterations share a slice. A
    carried value has them too, and an iteration updates its own slice."""
    skips: bool = False
    """Whether its last operand, which is sliced, is false for iterations that change nothing."""
    is_fallback: bool = False
    """Whether it is skipped for all but rare values."""
    programs: int | None = None
    """If it is one kernel: how many of its axes are the grid. What it carries spans just those."""
    stackings: tuple[Shape, ...] = ()
    finals: int = 0
    """So many of a kernel's last results are computed once, from what it has carried to the end."""
    is_ranged: bool = False
    """Whether a kernel's body has `turns` as its last outputs."""

    @property
    def turns(self) -> tuple[Node, ...]:
        """A program's first tile, how many it runs, and the start and length of a gap in them."""
        return self.body.outputs[self.stacked.stop :]

    @property
    def stacked(self) -> range:
        return range(self.carried, len(self.body.outputs) - 4 * self.is_ranged)

    def is_final(self, output: int) -> bool:
        return output < self.carried or output >= self.stacked.stop - self.finals

    def stacked_shape(self, output: int) -> Shape:
        counts = self.counts[: self.programs] if self.is_final(output) else self.counts
        return (*counts, *[1] * (len(self.counts) - len(counts)), *self.body.outputs[output].shape)

    def leading(self, operand: int) -> Shape:
        return self.spans[operand]

    @property
    def serial_iterations(self) -> int:
        shared = (
            n
            for span in self.spans[: self.carried]
            for n, x in enumerate(span)
            if x < self.counts[n]
        )
        return math.prod(self.counts[min(shared, default=len(self.counts)) :])

    def stacking(self, output: int) -> Sequence[int]:
        return self.stackings[output - self.carried] if self.stackings else super().stacking(output)

    def __repr__(self) -> str:
        own = f"spans={self.spans} skips={self.skips} programs={self.programs}"
        own += f" finals={self.finals} is_ranged={self.is_ranged}"
        return f"{own} stackings={self.stackings} {super().__repr__()}"


def is_one_kernel(spec: Loop) -> bool:
    return isinstance(spec, TileLoop) and spec.programs is not None


def each_block(
    runs: Node,
    body: Callable[..., Sequence[Node]],
    operands: Sequence[Node],
    axes: int,
    carried: int = 0,
    **options: Any,
) -> Sequence[Node]:
    """`body` along the leading `axes` of the first sliced operand. The others have those, or ones.

    Unless it `runs`, what it carries is unchanged, and its other results are undefined. It is for
    a core alone.
    """
    operands = [*operands, build.reshape(runs, (1,) * axes)]
    inputs = tuple(placeholder(x.shape[axes:], x.dtype) for x in operands)
    graph, spans = Graph(inputs, (*body(*inputs[:-1]),)), tuple(x.shape[:axes] for x in operands)
    spec = TileLoop(graph, carried, len(inputs) - carried, spans[carried], spans=spans, skips=True)
    return replace(spec, **options).over(operands).results


def fallback(
    runs: Node, body: Callable[..., Sequence[Node]], operands: Sequence[Node], carried: int = 0
) -> list[Node]:
    """The same for one block, which only rare values need."""
    blocks = [build.reshape(x, (1, *x.shape)) for x in operands]
    results = each_block(runs, body, blocks, 1, carried, is_fallback=True)
    return [build.reshape(y, y.shape[1:]) for y in results]


class Carry(NamedTuple):
    variable: Node
    """The body's input."""
    first: Node
    following: Node


def loop(
    counts: Shape,
    carries: Sequence[Carry],
    sliced: Mapping[Node, Node],
    fixed: Mapping[Node, Node],
    stacked: Sequence[Node],
    *,
    reverse: bool = False,
    effects: Sequence[Node] = (),
) -> Bundle:
    """`sliced` and `fixed` map the body's inputs to operands. Those that it never reads go."""
    outputs = (*(carry.following for carry in carries), *stacked)
    used = set(ordered([*outputs, *effects]))
    sliced, fixed = ({x: given[x] for x in given if x in used} for given in (sliced, fixed))
    operands = {carry.variable: carry.first for carry in carries} | sliced | fixed
    body = Graph(tuple(operands), outputs, effects=tuple(effects))
    return Loop(body, len(carries), len(sliced), counts, reverse).over(list(operands.values()))


def enclosed(
    roots: Sequence[Node], is_outside: Callable[[Node], bool], oldest: int
) -> tuple[list[Node], dict[Node, Node]]:
    """Cuts a body loose: `roots` over new inputs, and the outside value that each stands for.

    Views and constants stay inside, so that a broadcast weight's gradient has the weight's size.
    Nodes before the serial number `oldest` are all outside, and are not searched.
    """
    cut: dict[Node, Node] = {}
    seen, pending = set(roots), list(roots)
    while pending:
        node = pending.pop()
        if node.op in _FREE:
            continue
        if node.op not in ops.VIEWS and (node.serial < oldest or is_outside(node)):
            cut[node] = placeholder(node.shape, node.dtype)
            continue
        fresh = [source for source in node.inputs if source not in seen]
        seen.update(fresh)
        pending += fresh
    return substitute(roots, cut), {inner: outer for outer, inner in cut.items()}


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The graph's nodes, and those in the bodies of its loops."""
    for node in ordered(graph.results):
        yield node
        if node.op is ops.LOOP:
            yield from all_nodes(node.attr.body)


def with_body(node: Node, change: Callable[[Graph], Graph], operands: Sequence[Node]) -> Bundle:
    spec: Loop = node.attr
    return replace(spec, body=change(spec.body)).over(operands, node.origin)


def in_blocks(node: Bundle, size: int, kept: int) -> tuple[list[Node], list[Bundle]]:
    """The first `kept` results of a loop over one axis, from a loop over blocks of `size`.

    A gradient then needs what is carried into each block, and the steps of one block at a time.
    Also gives the loops that took this one's place.
    """
    spec: Loop = node.attr
    (length,), count = spec.counts, spec.carried
    spans = [(0, length // size, size), (length - length % size, 1, length % size)]
    carried, pieces, made = list(node.inputs[:count]), [], []
    for start, blocks, steps in spans[:: -1 if spec.reverse else 1]:
        if not blocks * steps:
            continue
        block = replace(spec, counts=(steps,))
        inputs = [placeholder(*form) for form in block.operand_forms]
        inner = block.over(inputs, node.origin)
        carries = list(map(Carry, inputs, carried, inner.results))
        operands = list(zip(inputs, node.inputs, strict=True))[count:]
        sliced = {
            x: build.reshape(build.slice_axis(whole, 0, start, blocks * steps), (blocks, *x.shape))
            for x, whole in operands[: spec.sliced]
        }
        fixed, stacked = (
            dict(operands[spec.sliced :]),
            [*inner.results[count:kept], *inputs[:count]],
        )
        effects = [inner] if spec.body.effects else []
        outer = loop(
            (blocks,), carries, sliced, fixed, stacked, reverse=spec.reverse, effects=effects
        )
        made.append(outer)
        carried = list(outer.results[:count])
        pieces.append(
            [build.reshape(y, (blocks * steps, *y.shape[2:])) for y in outer.results[count:kept]]
        )
    joined = [
        build.concat(parts, 0) for parts in zip(*pieces[:: -1 if spec.reverse else 1], strict=True)
    ]
    return [*carried, *joined], made
