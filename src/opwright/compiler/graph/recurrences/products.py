"""Takes out of a recurrence the matmuls that need not wait their turn, and lays out its weights.

    before:  for t: h = f(x[t] @ u + h @ w);  y[t] = h @ v;  total += g[t].T @ h
    after:   z = x @ u;  panels = w, in the order in which a matmul reads it
             for t: hs[t] = h = f(z[t] + h @ panels)
             y = hs @ v;  total += g.T @ hs

A product with few rows spends most of its time on moving the weight, or its gradient.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial

from opwright.compiler.graph.operands import copied, prologue
from opwright.compiler.graph.recurrences.tiling import replace_recurrences
from opwright.compiler.traits import Costs
from opwright.ir import build, loops, ops
from opwright.ir.batching import batched
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.loops import Carry, Loop
from opwright.ir.node import Bundle, Node, placeholder
from opwright.ir.sizes import estimate, is_symbolic

_FEWEST_STEPS, _MOST_ROWS = 4, 128
_MOST_GROWTH = 8
"""Of a value that is kept for every step, beside what the loop slices and stacks anyway."""
_PANEL_COLUMNS = 64
_MOST_SUMMED_ROWS = 2
_PLAIN = frozenset({ops.INPUT, ops.CONST, ops.MATMUL, ops.REDUCE, ops.CONCAT, *ops.VIEWS})


class _Steps:
    """A recurrence, taken apart."""

    def __init__(self, node: Bundle) -> None:
        self.spec: Loop = node.attr
        inputs, outputs, count = self.spec.body.inputs, self.spec.body.outputs, self.spec.carried
        operands, cut = list(zip(inputs, node.inputs, strict=True))[count:], self.spec.sliced
        self.sliced, self.fixed = dict(operands[:cut]), dict(operands[cut:])
        self.carries = list(map(Carry, inputs[:count], node.inputs, outputs))
        self.stacked, self.nodes = list(outputs[count:]), ordered(outputs)
        self._room = _MOST_GROWTH * sum(estimate(x.size) for x in (*self.sliced, *self.stacked))
        self.waiting = self._depending_on(inputs[:count])
        self.changing = self.waiting | self._depending_on(self.sliced)

    def _depending_on(self, sources: Iterable[Node]) -> set[Node]:
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.add(node)
        return found

    def has_room_for(self, x: Node) -> bool:
        return bool(estimate(x.size) <= self._room)

    def is_movable(self, nodes: list[Node]) -> bool:
        """Whether these can be computed for all steps at once."""
        is_plain = all(x.op.elementwise or x.op in _PLAIN for x in nodes)
        return is_plain and all(self.has_room_for(x) for x in nodes if x in self.changing)

    def for_all_steps(self, value: Node, stacks: Mapping[Node, Node]) -> Node:
        """`stacks` has, for all steps, the changing values that it is computed from."""
        own = {x: placeholder(x.shape, x.dtype) for x in stacks}
        graph = Graph((*own.values(), *self.fixed), (*substitute([value], own),))
        tall = batched(graph, self.spec.iterations, [x not in self.fixed for x in graph.inputs])
        outside = zip(tall.inputs, (*stacks.values(), *self.fixed.values()), strict=True)
        return substitute(tall.outputs, dict(outside))[0]

    def uses_weight(self, x: Node) -> bool:
        return _is_product(x) and x in self.changing and x.inputs[1] not in self.changing

    def results(self, replaced: Mapping[Node, Node]) -> list[Node]:
        count, spec = len(self.carries), self.spec
        outputs = substitute([*(x.following for x in self.carries), *self.stacked], replaced)
        carries = [x._replace(following=y) for x, y in zip(self.carries, outputs, strict=False)]
        parts = carries, self.sliced, self.fixed, outputs[count:]
        return list(loops.loop(spec.counts, *parts, reverse=spec.reverse).results)


_Change = Callable[[_Steps], list[Node] | None]


def hoist_products(graph: Graph, costs: Costs) -> Graph:
    changes: list[_Change] = [_defer_sums, _precompute, _postpone]
    for change in changes + [partial(_lay_out_weights, costs)] * costs.is_native:
        graph = replace_recurrences(graph, partial(_changed, change))
    return graph


def _changed(change: _Change, node: Bundle) -> list[Node] | None:
    spec: Loop = node.attr
    if len(spec.counts) > 1 or estimate(spec.iterations) < _FEWEST_STEPS or spec.body.effects:
        return None
    steps = _Steps(node)
    # A loop whose products never wait is there to save memory, or to stay in cache.
    return change(steps) if any(map(_has_few_rows, steps.waiting)) else None


def _is_product(node: Node) -> bool:
    return node.op is ops.MATMUL and node.ndim == 2 and node.attr is None


def _has_few_rows(node: Node) -> bool:
    return _is_product(node) and estimate(node.shape[0]) <= _MOST_ROWS


def _defer_sums(steps: _Steps) -> list[Node] | None:
    """A total of products or of sums, which nothing reads on the way, is one over stacked rows."""
    carries, count = steps.carries, len(steps.stacked)
    uses = Counter([*steps.spec.body.outputs, *(x for node in steps.nodes for x in node.inputs)])
    deferred: dict[int, list[Node]] = {}
    rows_of = cache(_rows_of)
    for n, (variable, _, following) in enumerate(carries):
        terms = _sums_added(following, variable, uses) if uses[variable] == 1 else []
        if terms and all(steps.has_room_for(x) for term in terms for x in rows_of(term)):
            deferred[n] = terms
    if not deferred:
        return None
    needed = (x for terms in deferred.values() for term in terms for x in rows_of(term))
    steps.stacked += [x for x in dict.fromkeys(needed) if x not in (*steps.sliced, *steps.stacked)]
    steps.carries = [x for n, x in enumerate(carries) if n not in deferred]
    results = steps.results({})
    whole = dict(zip(steps.stacked, results[len(steps.carries) :], strict=True)) | steps.sliced

    def over_all_steps(term: Node) -> Node:
        rows = [
            build.reshape(whole[x], (steps.spec.iterations * x.shape[0], *x.shape[1:]))
            for x in rows_of(term)
        ]
        if term.op is ops.REDUCE:
            return build.reduce(rows[0], *term.attr)
        return build.matmul(build.transpose_matrices(rows[0]), rows[1])

    for n, terms in deferred.items():
        variable, first, following = carries[n]
        outside = {variable: first} | {x: over_all_steps(x) for x in terms}
        results.insert(n, *substitute([following], outside))
    return results[: len(carries) + count]


def _sums_added(total: Node, variable: Node, uses: Counter[Node]) -> list[Node]:
    """Empty unless `total` is `variable` plus sums over rows, and nothing needs a part of it."""
    pending, terms = [total], []
    for x in pending:
        if x.op is ops.ADD and uses[x] == 1:
            pending += x.inputs
        else:
            terms.append(x)
    sums = [_unmoved(x) for x in terms if x is not variable]
    return sums if variable in terms and all(map(_rows_of, sums)) else []


def _rows_of(term: Node) -> list[Node]:
    """The values whose first axis it sums over."""
    if term.op is ops.REDUCE and term.is_float and term.attr[0] is ops.ADD and 0 in term.attr[1]:
        return [term.inputs[0]]
    if not _is_product(term):
        return []
    left, right = term.inputs
    return [left.inputs[0] if build.is_transposed(left) else build.transpose_matrices(left), right]


def _unmoved(x: Node) -> Node:
    while x.op in ops.REARRANGEMENTS or _is_widening(x):
        (x,) = x.inputs
    return x


def _is_widening(x: Node) -> bool:
    return x.op is ops.CAST and x.is_float and x.dtype.itemsize > x.inputs[0].dtype.itemsize


def _precompute(steps: _Steps) -> list[Node] | None:
    """A weight times what the slices alone give is one tall product, ahead of the loop."""
    replaced: dict[Node, Node] = {}
    stacks = dict(steps.sliced)
    for node in filter(steps.uses_weight, steps.nodes):
        if node not in steps.waiting and steps.is_movable(ordered([node])):
            replaced[node] = placeholder(node.shape, node.dtype)
            steps.sliced[replaced[node]] = stacks[node] = steps.for_all_steps(node, stacks)
    return steps.results(replaced) if replaced else None


def _postpone(steps: _Steps) -> list[Node] | None:
    """A product that no later step needs is one tall product too, after the loop."""
    inside = {*ordered(x.following for x in steps.carries), *steps.spec.body.inputs}
    inside &= steps.changing
    outputs, late, needed = steps.stacked, set[Node](), list[Node]()
    for y in outputs:
        nodes = ordered([y], stop=inside)
        own, sources = [x for x in nodes if x not in inside], [x for x in nodes if x in inside]
        fits = steps.is_movable(own) and all(map(steps.has_room_for, sources))
        if fits and any(map(steps.uses_weight, own)):
            late.add(y)
            needed += (x for x in sources if x not in steps.sliced)
    if not late:
        return None
    steps.stacked = list(dict.fromkeys([*(y for y in outputs if y not in late), *needed]))
    results, count = steps.results({}), len(steps.carries)
    stacks = steps.sliced | dict(zip(steps.stacked, results[count:], strict=True))
    return results[:count] + [steps.for_all_steps(y, stacks) for y in outputs]


def _lay_out_weights(costs: Costs, steps: _Steps) -> list[Node] | None:
    """As panels, which a matmul reads where they lie, or by columns for a row kernel's sums."""
    replaced: dict[Node, Node] = {}
    for node in filter(_has_few_rows, steps.nodes):
        (rows, columns), weight = node.shape, node.inputs[1]
        if build.without_views(weight) not in steps.fixed or any(map(is_symbolic, weight.shape)):
            continue
        if columns < _PANEL_COLUMNS or not 0 < weight.size <= costs.cache:
            continue
        (left,), (whole,) = substitute(node.inputs[:1], replaced), substitute([weight], steps.fixed)
        is_summed = estimate(rows) <= _MOST_SUMMED_ROWS
        stored = copied(build.transpose_matrices(whole) if is_summed else _in_panels(whole))
        steps.fixed[right := placeholder(stored.shape, stored.dtype)] = stored
        if is_summed:
            replaced[node] = build.matmul(left, build.transpose_matrices(right))
        else:
            y = build.matmul(build.broadcast(left, (right.shape[0], *left.shape)), prologue(right))
            y = build.reshape(build.move_axis(y, 0, 1), (rows, right.shape[0] * _PANEL_COLUMNS))
            replaced[node] = build.slice_axis(y, 1, 0, columns)
    return steps.results(replaced) if replaced else None


def _in_panels(weight: Node) -> Node:
    if spare := -weight.shape[1] % _PANEL_COLUMNS:  # A kernel that transposes cannot also mask.
        weight = build.concat([weight, build.zeros_along(weight, 1, spare)], 1)
    depth, columns = weight.shape
    weight = build.reshape(weight, (depth, columns // _PANEL_COLUMNS, _PANEL_COLUMNS))
    return build.move_axis(weight, 1, 0)
