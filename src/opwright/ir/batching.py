"""The same graph for a whole batch of inputs: what other libraries' `vmap` asks of an op."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opwright.ir import build, ops
from opwright.ir.convolution import Role, arrays_of, convolve
from opwright.ir.graph import Graph, ordered, set_origin
from opwright.ir.loops import Loop, loop
from opwright.ir.node import Bundle, Node, placeholder


def batched(graph: Graph, size: int, flags: Sequence[bool]) -> Graph:
    """The flagged inputs, and all the outputs, get a first axis of `size`."""
    assert not graph.updates
    pairs = zip(graph.inputs, flags, strict=True)
    new = {x: placeholder((size, *x.shape), x.dtype) for x, flag in pairs if flag}
    batch = _Batch(size, new, graph.results)
    effects = tuple(batch.new.get(node, node) for node in graph.effects)
    inputs = tuple(new.get(x, x) for x in graph.inputs)
    return Graph(inputs, tuple(map(batch.full, graph.outputs)), effects=effects)


class _Batch:
    def __init__(self, size: int, given: Mapping[Node, Node], roots: Sequence[Node]) -> None:
        self.size, self.new = size, dict(given)
        for node in ordered(roots):
            if any(source in self.new for source in node.inputs):
                self.new[node] = self._of(node)
                set_origin(self.new[node], node.origin)

    def full(self, node: Node) -> Node:
        return self.new.get(node) or build.broadcast(node, (self.size, *node.shape))

    def _of(self, node: Node) -> Node:
        attr, shape = node.attr, (self.size, *node.shape)
        match node.op:
            case ops.LOOP:
                return self._loop(node)
            case ops.CUSTOM:
                assert isinstance(node, Bundle)
                forms = [((self.size, *y.shape), y.dtype) for y in node.results]
                return Bundle(
                    ops.CUSTOM, [*map(self.full, node.inputs)], forms, _Rule(attr, self.size)
                )
            case ops.RESULT:
                (bundle,) = node.inputs
                result = node.with_inputs([self.new[bundle]])
                is_stacked = bundle.op is ops.LOOP and attr >= bundle.attr.carried
                return build.move_axis(result, len(bundle.attr.counts), 0) if is_stacked else result
            case ops.MATMUL if node.inputs[1] not in self.new and node.ndim == 2:
                left, right = self.new[node.inputs[0]], node.inputs[1]
                tall = build.reshape(left, (self.size * node.shape[0], right.shape[0]))
                return build.reshape(build.matmul(tall, right), shape)
            case ops.CONVOLVE:
                return self._convolution(node)
            case ops.GROUPED_MATMUL:
                items = {placeholder(x.shape, x.dtype): self.full(x) for x in node.inputs}
                return loop((self.size,), [], items, {}, [node.with_inputs(list(items))]).results[0]
            case ops.WINDOW:
                attr = attr._replace(axis=attr.axis + 1, taps=attr.taps + 1)
            case ops.PERMUTE:
                attr = (0, *(axis + 1 for axis in attr))
            case ops.REDUCE:
                attr = (attr[0], tuple(axis + 1 for axis in attr[1]))
            case ops.SLICE | ops.PAD:
                attr = (attr[0] + 1, *attr[1:])
            case ops.CONCAT | ops.GATHER | ops.SCATTER_ADD | ops.SCATTER_MAX | ops.ARGSORT:
                attr += 1
            case ops.FFT:
                attr = attr._replace(axis=attr.axis + 1)
        return Node(node.op, tuple(map(self.full, node.inputs)), shape, node.dtype, attr)

    def _convolution(self, node: Node) -> Node:
        """The batch joins the images if they share a filter, and otherwise the groups."""
        arrays, spec = arrays_of(node), node.attr
        shares = spec.gives != Role.FILTER and arrays[Role.FILTER] not in self.new

        def axis_of(role: Role) -> int:
            return int(not shares and role != Role.FILTER)

        def merged(role: Role) -> Node:
            x, axis = arrays[role], axis_of(role)
            if shares and role == Role.FILTER:
                return x
            shape = build.resized(x.shape, axis, self.size * x.shape[axis])
            return build.reshape(build.move_axis(self.full(x), 0, axis), shape)

        found = convolve({role: merged(role) for role in spec.takes}, spec.slides, node.shape[3:])
        axis = axis_of(spec.gives)
        found = build.reshape(found, (*node.shape[:axis], self.size, *node.shape[axis:]))
        return build.move_axis(found, axis, 0)

    def _loop(self, node: Node) -> Node:
        spec: Loop = node.attr
        flags = [n < spec.carried or x in self.new for n, x in enumerate(node.inputs)]
        operands = [
            build.move_axis(self.full(x), 0, len(spec.counts) * spec.is_sliced(n))
            if flags[n]
            else x
            for n, x in enumerate(node.inputs)
        ]
        return replace(spec, body=batched(spec.body, self.size, flags)).over(operands)


class _Rule:
    """A custom gradient, which was written for one item."""

    def __init__(self, rule: build.GradientRule, size: int) -> None:
        self.rule, self.size = rule, size

    def __repr__(self) -> str:
        return f"{self.size} of {self.rule!r}"

    def __call__(self, *groups: Sequence[Node]) -> list[Node | None]:
        items = [{placeholder(x.shape[1:], x.dtype): x for x in group} for group in groups]
        found = self.rule(*map(list, items))
        batch = _Batch(self.size, items[0] | items[1] | items[2], [x for x in found if x])
        return [x and batch.full(x) for x in found]
