"""Turns each materialised value into statements. Views disappear here, into index arithmetic."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from opwright.compiler.graph.operands import COPY, PROLOGUE, prologue_behind
from opwright.compiler.graph.reductions import COLUMN_REDUCTION, ROW_REDUCTION, Reduction
from opwright.compiler.schedule import indexing
from opwright.compiler.schedule.indexing import Index, Term
from opwright.compiler.schedule.materialisation import CALLS, choose_materialised
from opwright.compiler.schedule.statements import (
    POSITION,
    READ,
    Buffer,
    Call,
    Kind,
    Product,
    Read,
    Statement,
    View,
)
from opwright.ir import build, dtypes, ops
from opwright.ir.build import without_reshapes
from opwright.ir.graph import Graph, ordered
from opwright.ir.loops import is_one_kernel
from opwright.ir.node import Bundle, Node, const, where
from opwright.ir.ops import GIVEN
from opwright.ir.sizes import magnitude
from opwright.ir.strides import (
    Layout,
    Strides,
    contiguous,
    is_contiguous,
    reshape_groups,
    strides_from,
    through_view,
    undone,
)

Indices = tuple[Index, ...]

_REDUCTIONS = {
    ROW_REDUCTION: Kind.ROW_REDUCTION,
    COLUMN_REDUCTION: Kind.COLUMN_REDUCTION,
    ops.CUMSUM: Kind.CUMSUM,
}
_NO_OFFSET = const(0, dtypes.int64)
_ALWAYS = const(True, dtypes.boolean)


class Lowered(NamedTuple):
    statements: list[Statement]
    """Each comes after those whose targets it reads."""
    inputs: list[Buffer]
    results: list[Buffer]
    """The outputs, then the new state. A check that is only an effect runs, but is not stored."""


def lower(graph: Graph, strides: Sequence[Strides], *, scatters_tiles: bool) -> Lowered:
    """`strides` are the inputs', and then those of any outputs that are not contiguous.

    With `scatters_tiles`, an epilogue may store a product in any order of its axes.
    """
    nodes = ordered(graph.results)
    uses = Counter([*graph.results, *(source for node in nodes for source in node.inputs)])
    materialised = choose_materialised(nodes, graph.results, is_serial=not scatters_tiles)
    lowering = _Lowering(materialised, uses, scatters_tiles)
    for node, given in zip(graph.inputs, strides, strict=False):
        lowering.stored[node] = View(Buffer(node.size, node.dtype), Layout(0, given))
    for node in nodes:
        if node.op in (ops.ARRAY, ops.LIVE):
            lowering.store(node).buffer.constant = node.attr.array

    lowering.place_results(nodes, graph.results)

    # Users go first, because lowering one may find that an earlier value has to be stored.
    backwards: list[Statement] = []
    results: dict[Buffer, None] = {}
    wanted = (*graph.outputs, *graph.updates.values())
    for result, given in zip_longest(wanted, strides[len(graph.inputs) :]):
        buffer = lowering.stored[node := without_reshapes(result)].buffer
        if given and not is_contiguous(result.shape, given):
            buffer = Buffer(node.size, node.dtype)
            backwards += lowering.write(result, View(buffer, Layout(0, given)))
        elif node.op in GIVEN or buffer in results:
            buffer = Buffer(node.size, node.dtype)
            backwards += lowering.write(node, View(buffer, Layout(0, contiguous(node.shape))))
        results[buffer] = None
    for node in reversed(nodes):
        if node in lowering.stored and node.op not in GIVEN:
            backwards += reversed(lowering.define(node))
    inputs = [lowering.stored[node].buffer for node in graph.inputs]
    checked = [lowering.stored[without_reshapes(node)].buffer for node in graph.effects]
    return Lowered(_useful(backwards, {*results, *checked})[::-1], inputs, list(results))


def _useful(backwards: list[Statement], needed: set[Buffer]) -> list[Statement]:
    """Index arithmetic may show that nothing reads a value, as when a slice takes only padding."""
    kept = []
    for statement in backwards:
        if not needed.isdisjoint(statement.targets):
            kept.append(statement)
            needed.update(read.buffer for read in statement.reads)
    return kept


def copy(source: Buffer, target: View, shape: tuple[int, ...]) -> Statement:
    """A statement that copies a contiguous buffer to any layout."""
    read = Read(source, indexing.counter(source.size))
    index = indexing.flatten(indexing.coordinates(shape), target.layout.strides)
    value = Node(READ, (_NO_OFFSET, _ALWAYS), (), source.dtype, read)
    return Statement(Kind.MAP, source.size, target.buffer, index, value, [read], index.cuts())


class _Lowering:
    def __init__(self, materialised: set[Node], uses: Counter[Node], scatters_tiles: bool) -> None:
        self.uses, self.scatters_tiles = uses, scatters_tiles
        self.stored: dict[Node, View] = {}
        self.products: set[Buffer] = set()
        self.read_in_loops: set[Buffer] = set()
        self.written_in_place: set[Node] = set()
        for node in materialised:
            self.store(node)

    def store(self, node: Node) -> View:
        view = View(Buffer(node.size, node.dtype), Layout(0, contiguous(node.shape)))
        self.stored[node] = view
        if node.op in ops.PRODUCTS or (node.op is ops.CUMSUM and self.scatters_tiles):
            self.products.add(view.buffer)
        return view

    def view(self, node: Node, *, or_store: bool = False) -> View | None:
        """`node` as a strided view of a buffer, if it is one."""
        views = []
        while node not in self.stored:
            if node.op not in ops.STRIDED_VIEWS:
                return None
            views.append(node)
            node = node.inputs[0]
        found = self.stored[node]
        for step in reversed(views):
            if (layout := through_view(step, found.layout)) is not None:
                found = View(found.buffer, layout)
            elif or_store:
                found = self.store(step)
            else:
                return None
        return found

    def in_memory(self, node: Node) -> View:
        view = self.view(node, or_store=True)
        assert view is not None, "`choose_roots` stores what lies behind an operand"
        return view

    def define(self, value: Node) -> list[Statement]:
        target = self.stored[value]
        if value.size == 0 or value.op is ops.RESULT or value in self.written_in_place:
            return []
        if value.op in CALLS:
            return self._loop(value) if isinstance(value, Bundle) else self._routine(value, target)
        if value.op in ops.PRODUCTS:
            return [self._matmul(value, target.buffer)]
        if value.op in _REDUCTIONS:
            return [self._reduction(value, target.buffer)]
        if value.op in ops.SCATTERS:
            if (base := value.inputs[0]).op in ops.SCATTERS and self.uses[base] == 1:
                self.stored[base] = target  # Nothing else needs it, so both work in one buffer.
                return [self._scatter(value, target)]
            return [*self.write(base, target), self._scatter(value, target)]
        if value.op is ops.RESHAPE or value.op is COPY:
            (source,) = value.inputs
            if (joined := without_reshapes(source)).op is ops.CONCAT and joined not in self.stored:
                source = joined
            return self.write(source, View(target.buffer, Layout(0, contiguous(source.shape))))
        return self.write(value, target, defining=True)

    def write(self, node: Node, target: View, *, defining: bool = False) -> list[Statement]:
        """Statements that put `node` into `target`: one for each piece of a concat."""
        if node.size == 0:
            return []
        buffer, (offset, strides) = target
        if node.op is ops.CONCAT and (defining or node not in self.stored):
            statements = []
            for start, piece in build.placed_pieces(node):
                layout = Layout(offset + start * strides[node.attr], strides)
                statements += self.write(piece, View(buffer, layout))
            return statements

        def at(indices: Indices) -> Statement:
            index = indexing.flatten(indices, strides, offset)
            body = self._body([node], indices, index.cuts(), node if defining else None)
            return body.statement(Kind.MAP, node.size, buffer, index)

        statement = at(indexing.coordinates(node.shape))
        if buffer not in self.read_in_loops and (order := self._product_order(statement)):
            indices = indexing.unflatten(order, node.shape)
            statement = statement if indices is None else at(tuple(indices))
        self.read_in_loops.update(read.buffer for read in statement.reads)
        return [statement]

    def _product_order(self, statement: Statement) -> Index | None:
        """A loop order that follows a permuted matmul or running sum, so the two can fuse."""
        for buffer, index in statement.reads:
            if index and buffer in self.products and buffer.size == statement.size:
                is_transposed = index.stride_at(1) != 1 and not self.scatters_tiles
                if index == indexing.counter(buffer.size) or is_transposed:
                    return None
                if _is_permutation(index):
                    return Index.of(0, [Term(t.scale, t.radix, t.place) for t in index.terms])
        return None

    def _body(
        self, nodes: list[Node], indices: Indices, cuts: set[int], defining: Node | None = None
    ) -> "_Body":
        while True:
            body = _Body(self, cuts)
            try:
                body.values = [body.element(x, indices, _ALWAYS, x is defining) for x in nodes]
                if indexing.nests(body.cuts):
                    return body
                blamed = body.regrouped
            except _UnindexableError as error:
                blamed = [error.reshape]
            assert blamed, "only a reshape can cut a loop in two ways"
            for reshape in blamed:
                self.store(reshape)

    def _reduction(self, value: Node, target: Buffer) -> Statement:
        (source,) = value.inputs
        kind, reduction = _REDUCTIONS[value.op], value.attr or Reduction(ops.ADD, value.shape[-1])
        body = self._body([source], indexing.coordinates(source.shape), {reduction.width})
        index = indexing.counter(reduction.width if kind is Kind.COLUMN_REDUCTION else value.size)
        statement = body.statement(kind, source.size, target, index)
        statement.reduction = reduction
        statement.covered.append(value)
        self.read_in_loops.update(read.buffer for read in statement.reads)
        return statement

    def _scatter(self, value: Node, target: View) -> Statement:
        _, positions, updates = value.inputs
        indices = indexing.coordinates(updates.shape)
        strides = target.layout.strides
        index = indexing.flatten(indices, build.resized(strides, value.attr, 0))
        body = self._body([updates, positions], indices, index.cuts())
        statement = body.statement(Kind.SCATTER, updates.size, target.buffer, index)
        statement.data_offset = body.values[1] * strides[value.attr]
        statement.colliding = math.prod(updates.shape[value.attr :])
        statement.combine = ops.SCATTERS[value.op]
        statement.reads.append(Read(target.buffer, None))
        statement.covered.append(value)
        return statement

    def _loop(self, value: Bundle) -> list[Statement]:
        """The carried values start in their results' buffers, and are updated there."""
        if is_one_kernel(value.attr):
            return [self._kernel(value)]
        results = [self.stored.get(result) or self.store(result) for result in value.results]
        carried = results[: value.attr.carried]
        firsts = list(zip(value.inputs, carried, strict=False))
        starts = [statement for x, to in firsts for statement in self._start(x, to)]
        operands = [*carried, *map(self.in_memory, value.inputs[len(carried) :])]
        return [*starts, _call(Call(value, operands, [view.buffer for view in results]))]

    def _start(self, first: Node, carried: View) -> list[Statement]:
        """Another loop's result that nothing else needs is made in this buffer, and not copied."""
        source = first
        while source.op is ops.RESHAPE and self.uses[source] == 1 and source not in self.stored:
            source = source.inputs[0]
        if source.op is not ops.RESULT or self.uses[source] > 1:
            return self.write(first, carried)
        self.stored[source] = View(carried.buffer, Layout(0, contiguous(source.shape)))
        return []

    def _kernel(self, value: Bundle) -> Statement:
        inputs = enumerate(value.inputs)
        given = {n: x for n, x in inputs if n >= value.attr.carried or x.op is not ops.CONST}
        views = {n: self.in_memory(x) for n, x in given.items()}
        results = enumerate(value.results, len(value.inputs))
        made = {n: self.stored[x] for n, x in results if x in self.stored}
        targets = [view.buffer for view in made.values()]
        return _call(Call(value, [*views.values(), *made.values()], targets, (*views, *made)))

    def place_results(self, nodes: Sequence[Node], results: Sequence[Node]) -> None:
        """A kernel stores in any order. So it does that of a copy, which is then not needed."""
        fixed = set(map(without_reshapes, results))
        for node in (x for x in nodes if x in self.stored and x.op in ops.REARRANGEMENTS):
            views, source = [node], node.inputs[0]
            while source.op in ops.REARRANGEMENTS and source not in self.stored:
                views, source = [source, *views], source.inputs[0]
            if source.op is not ops.RESULT or not is_one_kernel(source.inputs[0].attr):
                continue
            if source not in fixed and (strides := strides_from(undone(node, views), node)):
                self.stored[source] = View(self.stored[node].buffer, Layout(0, strides))
                self.written_in_place.add(node)
                fixed.add(source)

    def _routine(self, value: Node, target: View) -> list[Statement]:
        """A library's operand is contiguous."""
        (source,) = value.inputs
        operand, copies = self.view(source), []
        if operand is None or not is_contiguous(source.shape, operand.layout.strides):
            operand = View(Buffer(source.size, source.dtype), Layout(0, contiguous(source.shape)))
            copies = self.write(source, operand)
        return [*copies, _call(Call(value, [operand], [target.buffer]))]

    def _operand(self, node: Node) -> tuple[View, Statement | None]:
        if not (marker := prologue_behind(node)):
            return self.in_memory(node), None
        (source,), buffer = marker.inputs, Buffer(marker.size, marker.dtype)
        *batch, down, across = contiguous(source.shape)
        is_transposed = node is not marker and down != across
        width = node.shape[-2 if is_transposed else -1]
        layout = Layout(0, (*batch, 1, width) if is_transposed else (*batch, width, 1))
        body = self._body([source], indexing.coordinates(source.shape), {width})
        index = indexing.counter(source.size)
        return View(buffer, layout), body.statement(Kind.MAP, source.size, buffer, index)

    def _matmul(self, value: Node, target: Buffer) -> Statement:
        (left, first), (right, second) = map(self._operand, value.inputs[:2])
        *batch, rows, columns = value.shape
        bounds = self.in_memory(value.inputs[2]) if value.op is ops.GROUPED_MATMUL else None
        depth = value.inputs[0].shape[-1]
        skips_padding = any(x.op is PROLOGUE and x.attr is True for x in value.inputs[:2])
        product = Product(
            left, right, tuple(batch), rows, depth, columns, (first, second), bounds, skips_padding
        )
        longest_sum = value.attr.longest_sum if value.op is ops.MATMUL and value.attr else None
        product = product._replace(longest_sum=longest_sum, is_paired=value.op is ops.PAIRED_MATMUL)
        reads, covered = [Read(bounds.buffer, None)] if bounds else [], [value]
        for view, prologue in zip(product.operands, product.prologues, strict=True):
            sources = [x.buffer for x in prologue.reads] if prologue else [view.buffer]
            reads += [Read(buffer, None) for buffer in sources]
            covered += prologue.covered if prologue else []
        index, unused = indexing.counter(value.size), const(0, value.dtype)
        return Statement(
            Kind.MATMUL,
            value.size,
            target,
            index,
            unused,
            reads,
            {columns},
            covered,
            product=product,
        )


def _call(call: Call) -> Statement:
    count = len(call.operands) - len(call.targets) * bool(call.places)
    reads = [Read(operand.buffer, None) for operand in call.operands[:count]]
    target, covered = call.targets[0], [call.node]
    return Statement(Kind.CALL, 1, target, Index(), _NO_OFFSET, reads, set(), covered, call=call)


def _is_permutation(index: Index) -> bool:
    expected = 1
    for term in sorted(index.terms, key=lambda term: magnitude(term.scale)):
        if term.scale != expected:
            return False
        expected *= term.radix
    return index.offset == 0


def _lie_within(indices: Indices, node: Node, view: View) -> bool:
    axes = zip(map(Index.bounds, indices), node.shape, view.layout.strides, strict=True)
    return all(not stride or (least >= 0 and most < n) for (least, most), n, stride in axes)


class _UnindexableError(Exception):
    def __init__(self, reshape: Node) -> None:
        self.reshape = reshape


class _Body:
    """The scalar expressions of one statement, and what they read."""

    def __init__(self, lowering: _Lowering, cuts: set[int]) -> None:
        self.lowering = lowering
        self.cuts = set(cuts)
        self.values: list[Node] = []
        self.reads: dict[Read, None] = {}
        self.regrouped: list[Node] = []
        self._known: dict[tuple[Node, Indices, Node], Node] = {}

    def statement(self, kind: Kind, size: int, target: Buffer, index: Index) -> Statement:
        covered = list({node: None for node, _, _ in self._known})
        return Statement(
            kind, size, target, index, self.values[0], list(self.reads), self.cuts, covered
        )

    def element(self, node: Node, indices: Indices, mask: Node, defining: bool = False) -> Node:
        """One element of `node`. Where `mask` is false the indices may lie outside it."""
        if node.op is ops.CONST:
            return Node(ops.CONST, (), (), node.dtype, node.attr)
        if not defining and (view := self.lowering.view(node)):
            # A padded axis may be one along which the value is only broadcast.
            is_safe = mask is _ALWAYS or (node.size and _lie_within(indices, node, view))
            return self._read(view, indices, _ALWAYS if is_safe else mask)
        key = (node, indices, mask)
        if key not in self._known:
            self._known[key] = self._compute(node, indices, mask)
        return self._known[key]

    def _compute(self, node: Node, indices: Indices, mask: Node) -> Node:
        if node.op.elementwise:
            inputs = tuple([self.element(source, indices, mask) for source in node.inputs])
            return Node(node.op, inputs, (), node.dtype, node.attr)
        if node.op is ops.IOTA:
            return self._position(indices[0])
        if node.op is ops.PAD:
            return self._padded(node, indices, mask)
        if node.op is ops.GATHER:
            buffer, (offset, strides) = self.lowering.in_memory(node.inputs[0])
            chosen = self.element(node.inputs[1], indices, mask) * strides[node.attr]
            others = View(buffer, Layout(offset, build.resized(strides, node.attr, 0)))
            return self._read(others, indices, mask, chosen)
        return self.element(node.inputs[0], self._before_view(node, indices), mask)

    def _before_view(self, view: Node, indices: Indices) -> Indices:
        old = view.inputs[0].shape
        found = list(indices)
        if view.op is ops.PERMUTE:
            found = [indices[view.attr.index(axis)] for axis in range(view.ndim)]
        elif view.op is ops.BROADCAST:
            found = [Index() if n == 1 else index for index, n in zip(indices, old, strict=True)]
        elif view.op is ops.SLICE:
            axis, start, step = view.attr
            found[axis] = indices[axis].affine(step, start)
        elif view.op is ops.WINDOW:
            axis, taps, *steps = view.attr
            found[axis], found[taps] = indexing.flatten((found[axis], found[taps]), steps), Index()
        else:
            found = [Index()] * len(old)
            for olds, news in reshape_groups(old, view.shape):
                strides = contiguous(tuple(view.shape[axis] for axis in news))
                flat = indexing.flatten([indices[axis] for axis in news], strides)
                parts = indexing.unflatten(flat, [old[axis] for axis in olds])
                if parts is None:
                    raise _UnindexableError(view)
                if len(olds) > 1 and view not in self.regrouped:
                    self.regrouped.append(view)
                for axis, part in zip(olds, parts, strict=True):
                    found[axis] = part
        return tuple(found)

    def _padded(self, node: Node, indices: Indices, mask: Node) -> Node:
        (source,) = node.inputs
        axis, before = node.attr
        inner, length = indices[axis].affine(1, -before), source.shape[axis]
        shifted = (*indices[:axis], inner, *indices[axis + 1 :])
        least, greatest = inner.bounds()
        if greatest < 0 or least >= length:
            return const(0, node.dtype)
        if least >= 0 and greatest < length:
            return self.element(source, shifted, mask)
        position = self._position(inner)
        inside = (position >= 0) & (position < length)
        mask = inside if mask is _ALWAYS else mask & inside
        value = self.element(source, shifted, mask)
        is_masked = value.op is READ and value.inputs[1] is not _ALWAYS
        return value if is_masked else where(inside, value, 0)

    def _position(self, index: Index) -> Node:
        self.cuts |= index.cuts()
        return Node(POSITION, (), (), dtypes.int64, index)

    def _read(self, view: View, indices: Indices, mask: Node, chosen: Node = _NO_OFFSET) -> Node:
        """A masked read gives zero."""
        index = indexing.flatten(indices, view.layout.strides, view.layout.offset)
        self.cuts |= index.cuts()
        exact = chosen is _NO_OFFSET and mask is _ALWAYS
        self.reads[Read(view.buffer, index if exact else None)] = None
        return Node(READ, (chosen, mask), (), view.buffer.dtype, Read(view.buffer, index))
