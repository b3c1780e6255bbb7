"""Moves work across a loop's boundary, so that its body is plain arithmetic on its operands.

Slices of operands, tables and joined results go outside. What makes a large operand from one other
array comes inside, which spares a pass through memory.
"""

from opwright.compiler.graph.operands import copied
from opwright.ir import loops, ops
from opwright.ir.graph import ordered, substitute
from opwright.ir.loops import Carry, Loop
from opwright.ir.node import Bundle, Node, placeholder

_MOST_INSTRUCTIONS = 64


def _stacked(node: Node, inputs: list[Node], count: int) -> Node:
    """`node` for all iterations at once."""
    attr = node.attr + 1 if node.op is ops.CONCAT else (node.attr[0] + 1, *node.attr[1:])
    return Node(node.op, tuple(inputs), (count, *node.shape), node.dtype, attr, node.origin)


def _only_source(operand: Node) -> Node | None:
    """The one array from which a few elementwise ops make it."""
    pending, sources = [operand], []
    for node in pending:
        if (
            node.op.elementwise
            and node.op is not ops.CHECK_INDEX
            and not (node.op is ops.CAST and node.attr)
        ):
            pending += [x for x in node.inputs if x not in pending and x.op is not ops.CONST]
        else:
            sources.append(node)
        if len(sources) > 1 or sum(x.op.cost for x in pending) > _MOST_INSTRUCTIONS:
            return None
    return sources[0] if sources and sources[0] is not operand else None


def _for_one_step(operand: Node, source: Node, variable: Node) -> Node:
    new = {source: variable}
    for x in ordered([operand], stop=new):
        inputs = tuple(new[y] for y in x.inputs if x not in new)
        new.setdefault(x, Node(x.op, inputs, variable.shape, x.dtype, x.attr, x.origin))
    return new[operand]


def _pieces(y: Node) -> list[Node]:
    return [z for x in y.inputs for z in _pieces(x)] if y.op in (ops.CONCAT, ops.PAD) else [y]


class Simplified:
    """The loop, and the way from its results to those of the original."""

    def __init__(self, node: Bundle) -> None:
        spec: Loop = node.attr
        body, count = spec.body, spec.carried
        (self._length,), self._carried, self._stacked = spec.counts, count, body.outputs[count:]
        operands = list(zip(body.inputs, node.inputs, strict=True))
        sliced, fixed = dict(operands[count:][: spec.sliced]), dict(operands[count + spec.sliced :])
        fixed = {x: copied(y) if y.op is ops.PERMUTE else y for x, y in fixed.items()}
        largest, new = max(x.size for x in body.inputs[:count]), dict[Node, Node]()
        roots = [*body.outputs[:count], *(x for y in self._stacked for x in _pieces(y))]
        for x in ordered(roots):
            source = new.get(x.inputs[0], x.inputs[0]) if x.op is ops.SLICE else None
            if x.op in (ops.ARRAY, ops.IOTA) or source in fixed:
                new[x] = placeholder(x.shape, x.dtype)
                fixed[new[x]] = x.with_inputs([fixed[source]]) if source else x
            elif source in sliced:
                new[x] = placeholder(x.shape, x.dtype)
                sliced[new[x]] = _stacked(x, [sliced[source]], self._length)
        roots = substitute(roots, new)
        new = {}
        for x, whole in list(sliced.items()):
            if x.size == largest and (source := _only_source(whole)):
                sliced[variable := placeholder(x.shape, source.dtype)] = source
                new[x] = _for_one_step(whole, source, variable)
        roots = substitute(roots, new)
        carries = list(map(Carry, body.inputs[:count], node.inputs, roots))
        self.loop = loops.loop(
            spec.counts, carries, sliced, fixed, roots[count:], reverse=spec.reverse
        )
        self.loop.origin = node.origin

    def original(self, results: list[Node]) -> list[Node]:
        pieces = iter(results[self._carried :])

        def joined(y: Node) -> Node:
            if y.op not in (ops.CONCAT, ops.PAD):
                return next(pieces)
            return _stacked(y, list(map(joined, y.inputs)), self._length)

        return [*results[: self._carried], *map(joined, self._stacked)]
