"""The one rewriting mechanism: small rules, applied until none fires, equal nodes merged."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node
from opwright.ir.ops import Op

Rule: TypeAlias = Callable[[Node], Node | None]
"""Given a node whose inputs are already rewritten, returns its replacement or None."""


class Rules:
    """Rules by the op that they match, tried in the order of their definition."""

    def __init__(self, *included: "Rules") -> None:
        self._by_op: dict[Op, list[Rule]] = {}
        for other in included:
            for op, rules in other._by_op.items():
                self._by_op.setdefault(op, []).extend(rules)

    def __repr__(self) -> str:
        names = {rule.__qualname__: None for rules in self._by_op.values() for rule in rules}
        return f"Rules({', '.join(names)})"

    def on(self, *matched: Op) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for op in matched:
                self._by_op.setdefault(op, []).append(rule)
            return rule

        return register

    def apply_to(self, graph: Graph) -> Graph:
        return graph.with_results(rewrite(graph.results, self))

    def may_match(self, nodes: Iterable[Node]) -> bool:
        return any(node.op in self._by_op for node in nodes)

    def first_match(self, node: Node) -> Node | None:
        for rule in self._by_op.get(node.op, ()):
            if (replacement := rule(node)) is not None:
                return replacement
        return None


def rewrite(
    roots: Sequence[Node], rules: Rules, exchanged: Mapping[Node, Node] | None = None
) -> list[Node]:
    """Rewrites the graph behind `roots`. It keeps its own stack, so depth is no limit.

    Nodes in `exchanged` give way to others, which are rewritten in their turn.
    """
    done: dict[Node, Node] = {}
    inputs: list[Any]
    by_key: dict[Hashable, Node] = {}
    waiting: dict[Node, tuple[Hashable, Node]] = {}
    stack = ordered(roots)[::-1]
    while stack:
        node = stack[-1]
        if node in done:
            stack.pop()
        elif node in waiting:
            key, replacement = waiting.pop(node)
            done[node] = by_key[key] = done[replacement]
        elif exchanged and node in exchanged:
            waiting[node] = (node, exchanged[node])
            stack.append(exchanged[node])
        elif not all(inputs := list(map(done.get, node.inputs))):
            for source in reversed(node.inputs):
                if source not in done:
                    source.origin = source.origin or node.origin
                    stack.append(source)
        else:
            key = node.key(inputs)
            if key in by_key:
                done[node] = by_key[key]
                continue
            fresh = node.with_inputs(inputs) if inputs else node
            match = rules.first_match(fresh)
            if match is None:
                done[node] = done[fresh] = by_key[key] = fresh
            else:
                match.origin = match.origin or node.origin
                waiting[node] = (key, match)
                stack.append(match)
    return [done[root] for root in roots]
