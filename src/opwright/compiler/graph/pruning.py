"""Cuts each loop down to the results that are used, and the operands that those need."""

from opwright.compiler.graph import simplify
from opwright.ir import loops, ops
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.loops import Carry, Loop
from opwright.ir.node import Bundle, Node
from opwright.ir.rewrite import Rules, rewrite


def prune_loops(graph: Graph) -> Graph:
    """Also removes custom gradients, which are of no use once a graph is being compiled."""
    if not any(isinstance(node, Bundle) for node in ordered(graph.results)):
        return graph
    graph = simplify.RULES.apply_to(graph)
    live = set(graph.results)
    exchanged: dict[Node, Node] = {}
    # Users go first, since a smaller loop may need less from the one before it.
    for node in reversed(ordered(graph.results)):
        if node in live and isinstance(node, Bundle):
            smaller, kept = _pruned(node, {n for n, y in enumerate(node.results) if y in live})
            exchanged |= {node.results[n]: y for n, y in zip(kept, smaller.results, strict=True)}
            live.update(smaller.inputs)
        elif node in live:
            live.update(node.inputs)
    return graph.with_results(rewrite(graph.results, Rules(), exchanged))


def _pruned(node: Bundle, used: set[int]) -> tuple[Bundle, list[int]]:
    """The smaller loop, and the old positions of its results."""
    spec: Loop = node.attr
    inputs, count = spec.body.inputs, spec.carried
    operands = dict(zip(inputs, node.inputs, strict=True))
    constants = {x: x.like(operands[x].attr) for x in inputs[count:] if operands[x].op is ops.CONST}
    while True:
        kept = sorted(used)
        outputs = substitute([spec.body.outputs[n] for n in kept], constants)
        body = prune_loops(Graph(inputs, tuple(outputs)))
        read = set(ordered(body.outputs))
        if not (more := {n for n in range(count) if inputs[n] in read} - used):
            break
        used = used | more
    pairs = zip(kept, body.outputs, strict=True)
    carries = [Carry(inputs[n], node.inputs[n], y) for n, y in pairs if n < count]
    sliced = {x: operands[x] for x in inputs[count : count + spec.sliced]}
    fixed = {x: operands[x] for x in inputs[count + spec.sliced :]}
    stacked = body.outputs[len(carries) :]
    smaller = loops.loop(spec.counts, carries, sliced, fixed, stacked, reverse=spec.reverse)
    smaller.origin = node.origin
    return smaller, kept
