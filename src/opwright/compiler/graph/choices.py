"""Settles `where(on_grid, a, b)`, by which a graph holds a formula for each kind of target."""

from opwright.ir import build, ops
from opwright.ir.graph import Graph, ordered, substitute
from opwright.ir.loops import Loop, all_nodes, with_body
from opwright.ir.node import Node


def choose(graph: Graph, *, on_grid: bool) -> Graph:
    opened: dict[Node, list[Node]] = {}

    def replaced(node: Node, copy: Node) -> Node:
        if node.op is ops.RESULT and node.inputs[0] in opened:
            return build.reshape(opened[node.inputs[0]][node.attr], node.shape)
        if node.op is ops.LOOP and _only_hides_a_choice(node.attr):
            body = choose(node.attr.body, on_grid=on_grid)
            given = {
                x: build.reshape(y, x.shape) for x, y in zip(body.inputs, copy.inputs, strict=True)
            }
            opened[node] = substitute(body.outputs, given)
            return copy
        if node.op is ops.LOOP:
            return with_body(node, lambda body: choose(body, on_grid=on_grid), copy.inputs)
        if node.op is ops.WHERE and _asks_for_a_grid(node.inputs[0]):
            return copy.inputs[1 if on_grid else 2]
        return copy

    return graph.rebuilt(replaced) if any(map(_is_flag, all_nodes(graph))) else graph


def _only_hides_a_choice(spec: Loop) -> bool:
    """Its work is done once the graph has been differentiated, and it would hinder fusion."""
    is_once = spec.iterations == 1 and not spec.body.effects
    return is_once and any(map(_is_flag, ordered(spec.body.outputs)))


def _is_flag(node: Node) -> bool:
    return node.op is ops.ALIAS and node.attr == ops.ON_GRID


def _asks_for_a_grid(condition: Node) -> bool:
    while not _is_flag(condition) and condition.op in ops.VIEWS | ops.GRADIENT_MARKERS:
        condition = condition.inputs[0]
    return _is_flag(condition)
