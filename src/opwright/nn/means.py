"""Splitting a loss into its means, each with the count that it divides by.

    before:  cross_entropy(y, labels) + 0.1 * (errors * mask).sum() / mask.sum() + penalty
    after:   [penalty, over the items], [cross_entropy, over the labels that count],
             [0.1 * masked mean, over mask.sum()]

A mean is one of the library's losses, or a sum divided by a sum that depends on the batch.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from opwright.frontend.tensor import tape
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import leaves
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, dtypes, ops
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.node import Node, apply, cast, placeholder
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current, setting
from opwright.runtime.operation import operation_for

_SAME_VALUE = (ops.CAST, ops.RESHAPE, ops.BROADCAST, ops.STOP_GRADIENT)
_GUARDS = (ops.ADD, ops.MAX, ops.MIN, ops.WHERE)


class Mean(NamedTuple):
    value: Any
    count: Any
    divisor: Any
    """The count after a guard against 0, as in `max(count, 1)` or `count + eps`."""
    is_fixed: bool
    """Whether the batch's shapes alone decide the count."""


class Terms(NamedTuple):
    """The values of the means and `rest` add up to the loss."""

    rest: Any
    """None if there is nothing but means."""
    means: list[Mean]


def split(forward: Callable[[], tuple[Any, Any]], batch: Any) -> tuple[Any, Terms]:
    """Calls `forward` for the outputs and the loss of `batch`, and splits that loss."""
    if current.trace:
        outputs, loss = forward()
        given = ordered(node_of(x) for x in leaves(batch) if library_of(x))
        found = _Splitter({x for x in given if x.op is ops.INPUT}).split(node_of(loss))
        return outputs, _terms(loss, found, lambda nodes: list(map(wrap, nodes)))
    recording = _Recording(batch)
    with setting("observer", recording.note):
        outputs, loss = forward()
    return outputs, recording.terms(loss)


_Count = tuple[Node, Node]
_Parts = dict[_Count | None, Node]
"""By count and divisor. None stands for the batch's items."""


def _terms(loss: Any, parts: _Parts, computed: Callable[[list[Node]], list[Any]]) -> Terms:
    if not (counts := [x for x in parts if x]):
        return Terms(loss, [])
    numbers = [cast(build.reshape(x, ()), dtypes.float64) for pair in counts for x in pair]
    nodes = [apply(ops.STOP_GRADIENT, x) for x in numbers]
    found = computed([*nodes, *parts.values()] if len(parts) > 1 else nodes)
    values = dict(zip(parts, found[len(nodes) :] or [loss], strict=True))
    means = [
        Mean(values[pair], found[2 * n], found[2 * n + 1], _is_constant(pair[0]))
        for n, pair in enumerate(counts)
    ]
    return Terms(values.get(None), means)


class _Splitter:
    def __init__(self, batch: set[Node]) -> None:
        self._batch = batch
        self._parts: dict[Node, _Parts] = {}
        self._equal: dict[Hashable, Node] = {}

    def split(self, loss: Node) -> _Parts:
        # Inputs first and without recursion, since a loss may add up thousands of numbers.
        for node in ordered([loss]):
            if node.size == 1 and node.is_float and (parts := self._parts_of(node)):
                self._parts[node] = parts if len(parts) > 1 else dict.fromkeys(parts, node)
        return self._of(loss)

    def _of(self, node: Node) -> _Parts:
        return self._parts.get(node) or {None: node}

    def _parts_of(self, node: Node) -> _Parts | None:
        """None unless `node` is linear in one mean or more."""
        op, inputs = node.op, node.inputs
        if op is ops.DIV and not node.ndim and (count := self._count_of(*inputs)):
            return {(self._first_equal(count[0]), self._first_equal(count[1])): node}
        if op is ops.REDUCE and _is_sum(node) and (stacked := _bare(inputs[0])).op is ops.CONCAT:
            if self._parts.keys().isdisjoint(stacked.inputs):
                return None
            parts = _added([self._of(x) for x in stacked.inputs], lambda x: _as(node, x))
            return parts if all(x.size == 1 for x in stacked.inputs) else None
        if op is ops.RESULT and inputs[0].op is ops.CUSTOM:  # Its gradient cannot be taken apart.
            parts = self._parts.get(inputs[0].inputs[node.attr], {})
            return parts if len(parts) == 1 else None
        if op is ops.RESULT and inputs[0].attr.iterations == 1:  # As `checkpoint` makes.
            parts = self.split(_unrolled(node))
            return _added([parts], lambda x: _as(node, x)) if any(parts) else None
        places = [n for n, x in enumerate(inputs) if x in self._parts]
        if not places:
            return None
        if op in (ops.ADD, ops.SUB):
            left, right = map(self._of, inputs)
            return _added([left, {k: -x for k, x in right.items()} if op is ops.SUB else right])
        if op is ops.FMA:
            a, b, addend = inputs
            product = a * b
            return _added([self._parts_of(product) or {None: product}, self._of(addend)])
        if op in (ops.WHERE, ops.OVERWRITE):
            *head, first, second = inputs
            zero = node.like(0)
            left = {k: node.with_inputs([*head, x, zero]) for k, x in self._of(first).items()}
            right = {k: node.with_inputs([*head, zero, x]) for k, x in self._of(second).items()}
            return _added([left, right])
        if op is ops.REPLACE:
            return self._parts.get(inputs[0])
        is_linear = op in (*_SAME_VALUE, ops.ALIAS, ops.NEG, ops.MUL) and len(places) == 1
        if is_linear or (op is ops.DIV and places == [0]):
            (n,) = places
            return {
                key: node.with_inputs([*inputs[:n], x, *inputs[n + 1 :]])
                for key, x in self._parts[inputs[n]].items()
            }
        return None

    def _count_of(self, numerator: Node, divisor: Node) -> _Count | None:
        top, bottom = _bare(numerator), _bare(divisor)
        if top.op is ops.ALIAS:  # The mark of `ops/loss.py`.
            return _guarded_sum(divisor) or divisor, divisor
        if top.op is bottom.op is ops.DIV and _is_constant(bottom.inputs[1]):  # mean() / mean()
            numerator, divisor = top.inputs[0], bottom.inputs[0]
        count = _guarded_sum(divisor)
        if count and _is_sum(numerator) and not self._batch.isdisjoint(ordered([count])):
            return count, divisor
        return None

    def _first_equal(self, node: Node) -> Node:
        """Means over the same labels share a count, and so a backward pass."""
        first: dict[Node, Node] = {}
        for x in ordered([node]):
            inputs = [first[source] for source in x.inputs]
            is_marker = x.op in ops.GRADIENT_MARKERS
            first[x] = inputs[0] if is_marker else self._equal.setdefault(x.key(inputs), x)
        return first[node]


def _added(many: Sequence[_Parts], convert: Callable[[Node], Node] = lambda x: x) -> _Parts:
    sums: _Parts = {}
    for parts in many:
        for key, x in parts.items():
            sums[key] = sums[key] + convert(x) if key in sums else convert(x)
    return sums


def _as(model: Node, x: Node) -> Node:
    total = build.reduce(x, ops.ADD, range(x.ndim))
    return cast(build.reshape(total, model.shape), model.dtype)


def _unrolled(result: Node) -> Node:
    """The result of a loop of one iteration, computed without the loop."""
    (loop,) = result.inputs
    body = loop.attr.body
    given = {x: build.reshape(y, x.shape) for x, y in zip(body.inputs, loop.inputs, strict=True)}
    return substitute([body.outputs[result.attr]], given)[0]


def _bare(node: Node) -> Node:
    while node.op in _SAME_VALUE:
        node = node.inputs[0]
    return node


def _is_constant(node: Node) -> bool:
    return _bare(node).op is ops.CONST


def _is_sum(node: Node) -> bool:
    """Whether the value for two batches together is the sum of their own values."""
    if node.op in _SAME_VALUE:
        (x,) = node.inputs
        return x.ndim > node.ndim or _is_sum(x)  # The sum of one element only drops its axes.
    if node.op is ops.REDUCE:
        return node.attr[0] is ops.ADD
    if node.op in (ops.ADD, ops.SUB, ops.NEG):
        return all(map(_is_sum, node.inputs))
    if node.op in (ops.MUL, ops.FMA):
        a, b, *addend = map(_is_sum, node.inputs)
        return a != b and all(addend)
    return node.op is ops.MATMUL


def _guarded_sum(node: Node) -> Node | None:
    """The sum that `node` is, apart from any guard against 0."""
    if _is_sum(node):
        return node
    if (node := _bare(node)).op not in _GUARDS:
        return None
    values = node.inputs[1:] if node.op is ops.WHERE else node.inputs
    sums = [x for x in map(_guarded_sum, values) if x]
    return sums[0] if len(sums) == 1 else None


class _Recording:
    """The graph behind the single numbers of an eager forward pass."""

    def __init__(self, batch: Any) -> None:
        self._from_batch = {x._version for x in leaves(batch) if isinstance(x, Tensor)}
        self._nodes: dict[Hashable, Node] = {}
        self._given: dict[Node, tuple[Tensor, int]] = {}
        """Each placeholder's tensor, and its count of writes when it was read."""
        self._batch: set[Node] = set()

    def note(self, graph: Graph, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if any(x._version in self._from_batch for x in inputs):
            self._from_batch.update(x._version for x in outputs)
        is_small = any(x.size == 1 for x in outputs) or all(x.size == 1 for x in inputs)
        if is_small and not graph.updates:
            given = dict(zip(graph.inputs, map(self._node, inputs), strict=True))
            for x, node in zip(outputs, substitute(graph.outputs, given), strict=True):
                self._nodes[_contents(x)] = node

    def _node(self, x: Tensor) -> Node:
        is_tracked = current.records_gradients and x.requires_grad
        key = _contents(x)
        if (node := self._nodes.get(key) or self._nodes.get((key, is_tracked))) is None:
            node = self._nodes[key, is_tracked] = placeholder(x.shape, x.dtype)
            if x._version in self._from_batch:
                self._batch.add(node)
            # `total += term` is about to overwrite the number that it started from.
            kept = tape.private_copy(x) if x.size == 1 and not is_tracked else x
            self._given[node] = kept, kept._version.count
        node = build.reshape(node, x.shape)
        return node if is_tracked or not node.is_inexact else apply(ops.STOP_GRADIENT, node)

    def terms(self, loss: Any) -> Terms:
        if not isinstance(loss, Tensor):
            return Terms(loss, [])
        root = self._node(loss)
        given = [self._given[x] for x in ordered([root]) if x in self._given]
        if any(x._version.count != writes for x, writes in given):
            return Terms(loss, [])  # Its operands are gone, so no part can be computed again.
        return _terms(loss, _Splitter(self._batch).split(root), self._computed)

    def _computed(self, nodes: list[Node]) -> list[Tensor]:
        inputs = tuple(x for x in ordered(nodes) if x in self._given)
        operation = operation_for(Graph(inputs, tuple(nodes)))
        return tape.call(operation, [self._given[x][0] for x in inputs])


def _contents(x: Tensor) -> Hashable:
    """Equal for tensors that show the same elements of one block of memory, between two writes."""
    layout = (x.shape, x._strides) if x.size != 1 else ()
    return x._version, x._version.count, x._address, x.dtype, layout
