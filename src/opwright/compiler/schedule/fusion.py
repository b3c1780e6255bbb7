"""Gathers statements into groups that can run as one kernel.

A group is one loop over `size` elements, seen as rows of `width`. Its statements run either for
each element or once for each row, and may only read what the same element or row produced.
"""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise

from opwright.compiler.schedule.indexing import Index, nests
from opwright.compiler.schedule.statements import Buffer, Kind, Statement
from opwright.compiler.traits import Traits
from opwright.ir.sizes import divides, estimate, exact_quotient, magnitude

_MOST_NODES = 1500
"""LLVM's time grows faster than a kernel's length."""
_PARTNERS_TRIED = 8


class Group:
    def __init__(self, statement: Statement, position: int, traits: Traits) -> None:
        self.traits = traits
        self.statements = {position: statement}
        self.size = statement.size
        self.width = statement.reduction.width if statement.reduction else None
        self.group_rows = statement.reduction.group_rows if statement.reduction else 0
        self.cuts = statement.cuts | {1, statement.size}
        self.product = statement.product
        self.transposed_widths = _transposed_widths(statement, traits)
        self.scatters = statement.kind is Kind.SCATTER
        self.call = statement.call
        self.row_reductions = int(statement.kind is Kind.ROW_REDUCTION)
        self.nodes = len(statement.covered) + 1
        # For each later group, how many of its steps share one value read; None if not in step.
        self.readers: dict[Group, set[int | None]] = {}
        self.writers: dict[Group, None] = {}
        self.bit = 1 << position
        self.descendants = 0
        self.merged_into: Group | None = None

    def in_order(self) -> list[Statement]:
        return [self.statements[position] for position in sorted(self.statements)]

    def current(self) -> "Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        if group is not self:
            self.merged_into = group
        return group


def fuse(statements: Sequence[Statement], traits: Traits) -> list[Group]:
    """Groups in an order in which they can run."""
    groups = [Group(statement, n, traits) for n, statement in enumerate(statements)]
    _link(statements, groups)
    # Last to first, so that a value needed only by the backward pass is computed there.
    later = []
    for _ in range(2):
        for group in reversed(groups):
            if group.merged_into is None:
                for reader in list(group.readers):
                    if _would_delay_larger(group.current(), reader.current()):
                        later.append((group, reader))
                    else:
                        _try_merge(group.current(), reader.current())
    for relation in (_shared_buffers, _shared_sweeps):
        related: dict[Hashable, list[Group]] = defaultdict(list)
        for statement, group in zip(statements, groups, strict=True):
            if not (group.current().product or group.call):
                for key in relation(statement, group.current()):
                    related[key].append(group)
        for siblings in sorted(related.values(), key=lambda x: -magnitude(x[0].size)):
            _merge_siblings(siblings)
    for group, reader in later:
        _try_merge(group.current(), reader.current())
    return _run_order([group for group in groups if group.merged_into is None])


def _would_delay_larger(group: Group, reader: Group) -> bool:
    """Whether a larger kernel needs `group`, and would then wait for all that `reader` needs.

    That could part it from a sibling, as when a weight's gradient is finished in `reader`.
    """
    size = max(magnitude(group.size), magnitude(reader.size))
    return any(magnitude(x.size) > size for x in group.readers) and len(reader.writers) > 1


def obstacle(a: Group, b: Group) -> str | None:
    """Why two groups cannot be one kernel."""
    if a.scatters or b.scatters:
        return "a scatter runs alone"
    if call := a.call or b.call:
        return f"the {call.node.op} runs alone"
    steps = a.readers.get(b, set()) | b.readers.get(a, set())
    if None in steps:
        return "it needs that result whole, or in another order"
    small, large = sorted((a, b), key=lambda group: magnitude(group.size))
    is_multiple = divides(small.size, large.size)
    widths = _widths(small, large) if is_multiple else set()
    if product := a.product or b.product:
        if (a.product and b.product) or widths or a.size != b.size:
            return "only elementwise work can follow a matmul inside its kernel"
        if any(1 < magnitude(x) < magnitude(product.columns) for x in a.cuts | b.cuts):
            return "it splits the matmul's rows"
        is_deep = estimate(product.depth) > a.traits.deepest_fused_product
        if is_deep and product.left.buffer.dtype.itemsize > 2 and product.is_plain:
            return "the library's matmul saves more than fusing would"
    if not is_multiple or len(widths) > 1 or (small.size != large.size and small.width):
        return "their rows differ"
    if len({a.group_rows, b.group_rows} - {0}) > 1:
        return "they reduce over different groups of rows"
    if large.size in widths and large.width is None:
        return "it would leave a single row, for a single thread"
    if not nests(_cuts(small, large) | widths):
        return "they cut their axes differently"
    if (banded := a.transposed_widths | b.transposed_widths) and (
        banded != {_only_column_axis(_cuts(small, large), next(iter(widths), None))}
    ):
        return "it would have to gather what is now transposed in bands"
    if (
        a.nodes + b.nodes > _MOST_NODES
        or a.row_reductions + b.row_reductions > a.traits.most_row_reductions
    ):
        return "the kernel would be too long"
    if a.traits.most_buffers and len(_buffers(a) | _buffers(b)) > a.traits.most_buffers:
        return "the kernel would take too many arrays"
    if _reaches_indirectly(a, b) or _reaches_indirectly(b, a):
        return "another kernel must run between them"
    return None


def _transposed_widths(statement: Statement, traits: Traits) -> set[int]:
    """Those of the large arrays that it reads in bands. Gathering one would cost several passes."""
    if not traits.costs.is_native or magnitude(statement.size) <= traits.costs.tile:
        return set()
    width = statement.reduction.width if statement.reduction else None
    found = {index.transposed_width() for _, index in statement.reads if index}
    return {x for x in found if x and x == _only_column_axis(statement.cuts, width)}


def _only_column_axis(cuts: set[int], width: int | None) -> int | None:
    """The length of a kernel's rows, if they are not cut into several axes."""
    first = min({*cuts, width or 1} - {1}, key=magnitude, default=None)
    return first if width in (None, first) else None


def _buffers(group: Group) -> set[Buffer]:
    statements = group.statements.values()
    return {x.target for x in statements} | {read.buffer for x in statements for read in x.reads}


def _widths(small: Group, large: Group) -> set[int]:
    """Every row width that a merger would have to have."""
    steps = small.readers.get(large, set()) | large.readers.get(small, set())
    implied = {step for step in {*steps, large.size // small.size} if step != 1}
    return {width for width in (*implied, small.width, large.width) if width is not None}


def _cuts(small: Group, large: Group) -> set[int]:
    return large.cuts | {place * (large.size // small.size) for place in small.cuts}


def _reaches_indirectly(a: Group, b: Group) -> bool:
    return any(reader is not b and reader.descendants & b.bit for reader in a.readers)


def _link(statements: Sequence[Statement], groups: Sequence[Group]) -> None:
    writers: dict[Buffer, list[tuple[Statement, Group]]] = defaultdict(list)
    for statement, group in zip(statements, groups, strict=True):
        for buffer, index in statement.reads:
            for writer, source in writers[buffer]:
                alone = len(writers[buffer]) == 1
                steps = _steps_per_value(writer, statement, index) if alone else None
                source.readers.setdefault(group, set()).add(steps)
                group.writers[source] = None
        for target in statement.targets:
            writers[target].append((statement, group))
    for group in reversed(groups):
        for reader in group.readers:
            group.descendants |= reader.bit | reader.descendants


def _steps_per_value(writer: Statement, reader: Statement, index: Index | None) -> int | None:
    """1 if `reader` takes each value as it is made, n if once for each row of n, else None."""
    steps = exact_quotient(reader.size, writer.result_size)
    if steps is None or writer.kind in (Kind.COLUMN_REDUCTION, Kind.SCATTER, Kind.CALL):
        return None
    return steps if index == writer.index.per_row(steps) else None


def _shared_buffers(statement: Statement, group: Group) -> Iterator[Hashable]:
    """Statements that sweep the same memory gain from doing so together."""
    yield "target", statement.target, statement.size
    for buffer, index in statement.reads:
        if index is None or index.distinct_values() == statement.size > 1:
            # A smaller sweep would run once for each row, where a core uses no vectors.
            yield "source", buffer, group.traits.costs.is_native and statement.size


def _shared_sweeps(statement: Statement, group: Group) -> Iterator[Hashable]:
    """Partial sums that one kernel made are finished by one kernel."""
    if statement.kind is Kind.COLUMN_REDUCTION:
        yield from (writer for writer in group.writers if writer.group_rows)


def _merge_siblings(siblings: Sequence[Group]) -> None:
    partners: list[Group] = []
    for group in siblings:
        if not any(_try_merge(x.current(), group.current()) for x in reversed(partners)):
            partners = [*partners[1 - _PARTNERS_TRIED :], group]


def _try_merge(a: Group, b: Group) -> bool:
    if a is b:
        return True
    if obstacle(a, b):
        return False
    if len(a.statements) < len(b.statements):
        a, b = b, a
    small, large = sorted((a, b), key=lambda group: magnitude(group.size))
    a.width, a.cuts = next(iter(_widths(small, large)), None), _cuts(small, large)
    a.size = large.size
    a.group_rows = a.group_rows or b.group_rows
    a.product = a.product or b.product
    a.transposed_widths |= b.transposed_widths
    a.nodes += b.nodes
    a.row_reductions += b.row_reductions
    a.statements.update(b.statements)
    b.merged_into = a
    _take_edges(a, b)
    return True


def _take_edges(a: Group, b: Group) -> None:
    for reader, steps in b.readers.items():
        del reader.writers[b]
        if reader is not a:
            a.readers.setdefault(reader, set()).update(steps)
            reader.writers[a] = None
    for writer in b.writers:
        steps = writer.readers.pop(b)
        if writer is not a:
            writer.readers.setdefault(a, set()).update(steps)
            a.writers[writer] = None
    a.bit |= b.bit
    a.descendants = (a.descendants | b.descendants) & ~a.bit
    gained = a.descendants | a.bit
    pending = list(a.writers)
    while pending:
        ancestor = pending.pop()
        if gained & ~ancestor.descendants:
            ancestor.descendants |= gained
            pending += ancestor.writers


def _run_order(groups: Iterable[Group]) -> list[Group]:
    """As close to the order of the source as the dependencies allow."""
    waiting = {group: len(group.writers) for group in groups}
    ready = [(max(group.statements), group) for group, count in waiting.items() if not count]
    heapq.heapify(ready)
    order = []
    while ready:
        _, group = heapq.heappop(ready)
        order.append(group)
        for reader in group.readers:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, (max(reader.statements), reader))
    assert len(order) == len(waiting), "fusion made a cycle"
    return order


def axes(group: Group) -> list[tuple[int, int]]:
    """The place and length of each axis of the group's loop nest, outermost first."""
    cuts = sorted(group.cuts | {group.width or 1}, key=magnitude)
    return [(inner, outer // inner) for inner, outer in pairwise(cuts)][::-1]
