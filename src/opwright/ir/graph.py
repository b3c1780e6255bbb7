"""A graph with its inputs and outputs: walking, printing, hashing and verifying it."""

import hashlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from opwright.errors import Origin
from opwright.ir import build, dtypes, ops
from opwright.ir.convolution import convolve
from opwright.ir.node import Node


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    updates: Mapping[int, Node] = field(default_factory=dict)
    """State outputs: the value that the input at each position holds after a run."""
    effects: tuple[Node, ...] = ()
    """Records, checks, and loops with either inside, which count even if no output needs them."""

    @property
    def results(self) -> tuple[Node, ...]:
        return (*self.outputs, *self.updates.values(), *self.effects)

    def with_results(self, results: Sequence[Node]) -> "Graph":
        count, end = len(self.outputs), len(self.outputs) + len(self.updates)
        updates = dict(zip(self.updates, results[count:end], strict=True))
        return Graph(self.inputs, tuple(results[:count]), updates, tuple(results[end:]))

    def rebuilt(self, change: Callable[[Node, Node], Node]) -> "Graph":
        """Each node replaced by `change(node, copy)`, where the copy has the new inputs."""
        new: dict[Node, Node] = {}
        for node in ordered(self.results):
            copy = node.with_inputs([new[x] for x in node.inputs]) if node.inputs else node
            new[node] = change(node, copy)
            if new[node] is not copy:
                set_origin(new[node], node.origin)
        return self.with_results([new[node] for node in self.results])

    def __str__(self) -> str:
        names = {node: f"%{n}" for n, node in enumerate(ordered([*self.inputs, *self.results]))}
        lines = [f"graph({', '.join(names[node] for node in self.inputs)}):"]
        lines += [f"  {line}" for line in describe(names)]
        lines += [f"  {names[self.inputs[n]]} <- {names[new]}" for n, new in self.updates.items()]
        lines.append(f"  return {', '.join(names[node] for node in self.outputs)}")
        return "\n".join(lines)

    def digest(self) -> str:
        """A hash of the content, the same in every process."""
        return hashlib.sha256(str(self).encode()).hexdigest()


def ordered(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Every node that `roots` depend on, inputs first. Nodes in `stop` are listed, not entered."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if node not in stop:
            for source in node.inputs:
                if source not in seen:
                    seen.add(source)
                    pending.append(source)
    return sorted(seen, key=attrgetter("serial"))


def short_name(dtype: dtypes.DType) -> str:
    return f"{'bf' if dtype.kind == 'V' else dtype.kind}{dtype.itemsize * 8}"


def describe(names: Mapping[Node, str]) -> list[str]:
    """One line of text for each named node."""
    lines = []
    for node, name in names.items():
        attr = "" if node.attr is None else f"[{node.attr!r}]"
        inputs = " ".join([names[source] for source in node.inputs])
        kind = f"{short_name(node.dtype)}{list(node.shape) or ''}"
        lines.append(f"{name}: {kind} = {node.op.name}{attr} {inputs}".rstrip())
    return lines


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`roots` as they would be with some nodes exchanged for others."""
    new = dict(replacements)
    for node in ordered(roots, stop=replacements):
        if node not in new:
            new[node] = node.with_inputs([new[x] for x in node.inputs]) if node.inputs else node
    return [new[root] for root in roots]


def set_origin(root: Node, origin: Origin | None) -> None:
    """Credits `origin` with the nodes behind `root` that have none yet."""
    pending = [root] if origin else []
    while pending:
        node = pending.pop()
        if node.origin is None:
            node.origin = origin
            pending += node.attr.body.outputs if node.op is ops.LOOP else ()
            pending.extend(node.inputs)


def verify(graph: Graph) -> None:
    """Raises AssertionError at the first node that breaks its op's shape or dtype rule."""
    declared = set(graph.inputs)
    for node in ordered(graph.results):
        assert node.op is not ops.INPUT or node in declared, f"{node} is not a declared input"
        assert is_well_formed(node), f"{node} does not follow from {list(node.inputs)}"
    for position, new in graph.updates.items():
        old = graph.inputs[position]
        assert (old.shape, old.dtype) == (new.shape, new.dtype), f"{new} cannot replace {old}"


def is_well_formed(node: Node) -> bool:
    if node.op is ops.LOOP:
        verify(node.attr.body)
        return bool(node.attr.operand_forms == [(x.shape, x.dtype) for x in node.inputs])
    if node.op is ops.CUSTOM:
        return True
    if not node.op.elementwise:
        again = built_again(node) if node.inputs else node
        return (again.shape, again.dtype) == (node.shape, node.dtype)
    if any(source.shape != node.shape for source in node.inputs):
        return False
    given = [source.dtype for source in node.inputs]
    if node.op in ops.COMPARISONS:
        return given[0] == given[1] and node.dtype == dtypes.boolean
    if node.op is ops.WHERE:
        return given == [dtypes.boolean, node.dtype, node.dtype]
    if node.op in (ops.COMPLEX, ops.REAL, ops.IMAG):
        return {dtypes.real_of(dtype) for dtype in given} == {dtypes.real_of(node.dtype)}
    return node.op in (ops.CAST, ops.BITCAST) or set(given) == {node.dtype}


def built_again(node: Node) -> Node:
    """What the op's constructor, which holds its shape rule, makes of the same inputs."""
    x, *others = node.inputs
    match node.op:
        case ops.RESHAPE:
            return build.reshape(x, node.shape)
        case ops.PERMUTE:
            return build.permute(x, node.attr)
        case ops.BROADCAST:
            return build.broadcast(x, node.shape)
        case ops.SLICE:
            axis, start, step = node.attr
            return build.slice_axis(x, axis, start, node.shape[axis], step)
        case ops.PAD:
            axis, before = node.attr
            return build.pad(x, axis, before, node.shape[axis] - x.shape[axis] - before)
        case ops.WINDOW:
            return build.window(x, node.attr, *(node.shape[axis] for axis in node.attr[:2]))
        case ops.CONVOLVE:
            given = dict(zip(node.attr.takes, node.inputs, strict=True))
            return convolve(given, node.attr.slides, node.shape[3:])
        case ops.GROUPED_MATMUL:
            return build.grouped_matmul(x, others[0], others[1], splits_depth=node.attr)
        case ops.CONCAT:
            return build.concat(node.inputs, node.attr)
        case ops.REDUCE:
            return build.reduce(x, *node.attr)
        case ops.MATMUL:
            return build.matmul(x, others[0])
        case ops.GATHER:
            return build.gather(x, others[0], node.attr)
        case ops.SCATTER_ADD:
            return build.scatter_add(x, others[0], others[1], node.attr)
        case ops.SCATTER_MAX:
            return build.scatter_max(x, others[0], others[1], node.attr)
        case ops.CUMSUM:
            return build.cumsum(x)
        case ops.ARGSORT:
            return build.argsort(x, node.attr)
        case ops.FFT:
            return build.fft(x, node.attr) if x.is_complex or node.is_complex else node
        case ops.RECORD:
            return x
        case ops.RESULT:
            return node.with_inputs([x])
    raise AssertionError(f"{node.op} is not a core op")
