"""The backward sweep over a graph."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from functools import reduce
from operator import add

from opwright.autodiff.rules import NO_GRADIENT, RULES, Cotangents
from opwright.autodiff.saturation import Saturation
from opwright.ir import build, dtypes, loops, ops
from opwright.ir.formulas import better_formula
from opwright.ir.graph import ordered, set_origin, substitute
from opwright.ir.loops import Carry, Loop
from opwright.ir.node import Bundle, Node, cast, placeholder
from opwright.ir.ops import Op

_LONGEST_SERIAL_SUM = 256
"""Over more iterations than this, a weight's gradient is summed in 64 bits."""


def varying(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """`sources`, and those of the ordered `nodes` whose gradient can flow back to one."""
    found = set(sources)
    for node in nodes:
        if not node.is_inexact or node.op in NO_GRADIENT or found.isdisjoint(node.inputs):
            continue
        if node.op is not ops.RESULT:
            found.add(node)
        if isinstance(node, Bundle):
            found.update(_varying_results(node, found))
    return found


def _varying_results(node: Bundle, active: Container[Node]) -> list[Node]:
    if node.op is ops.CUSTOM:
        return [result for result in node.results if result.is_inexact]
    spec: Loop = node.attr
    inside = _varying_inside(node, active)
    deciding = (*spec.body.inputs[: spec.carried], *spec.body.outputs[spec.carried :])
    return [result for result, x in zip(node.results, deciding, strict=True) if x in inside]


def vjp(
    outputs: Sequence[Node], cotangents: Sequence[Node], sources: Sequence[Node]
) -> list[Node | None]:
    """The cotangent of each source, or None for one that no output depends on."""
    nodes, formulas = _with_better_formulas(ordered(outputs), set(sources))
    active = varying(nodes, sources)
    first_equal = _equal_views(nodes, set(sources))
    terms: dict[Node, list[Node]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        terms[output].append(cotangent)
    totals: dict[Node, Node] = {}
    saturation = Saturation(set(sources))
    flat: set[Node] = set()  # Their cotangent has a term that is zero, and so is never computed.
    for node in reversed(nodes):
        if node not in active:
            continue
        if isinstance(node, Bundle):
            given = [totals.get(result) for result in node.results]
            if not flat.isdisjoint(node.results):
                flat.update(node.inputs)
            if not any(given):
                continue
            found = BUNDLE_RULES[node.op](node, given, active)
        elif node in terms:
            total = totals[node] = saturation.corrected(node, _add_up(terms.pop(node)))
            set_origin(total, node.origin)
            if node.op in NO_GRADIENT or node.op is ops.RESULT or active.isdisjoint(node.inputs):
                continue
            if node in formulas:
                terms[formulas[node]].append(total)
                continue
            found = RULES[node.op](node, total, *node.inputs)
            flat.update(x for x, term in zip(node.inputs, found, strict=True) if term is None)
        else:
            if node in flat and node.op not in NO_GRADIENT and node.op is not ops.RESULT:
                flat.update(node.inputs)
            continue
        for source, term in zip(node.inputs, found, strict=True):
            if term is not None and source in active:
                set_origin(term, node.origin)
                terms[first_equal.get(source, source)].append(term)
    return [totals.get(x) or (x.like(0) if x in flat else None) for x in sources]


def _with_better_formulas(
    nodes: list[Node], sources: set[Node]
) -> tuple[list[Node], dict[Node, Node]]:
    """The nodes, some of them preceded by an equal value whose derivative costs less."""
    formulas = {x: y for x in nodes if (y := better_formula(x, sources))}
    if not formulas:
        return nodes, formulas
    known, listed = set(nodes), []
    for node in nodes:
        if node in formulas:
            listed += [x for x in ordered([formulas[node]], stop=known) if x not in known]
        listed.append(node)
    return listed, formulas


def _custom(node: Bundle, given: Cotangents, active: Container[Node]) -> Cotangents:
    cotangents = [g or y.like(0) for g, y in zip(given, node.results, strict=True)]
    return [*[None] * len(given), *node.attr(cotangents, node.results, node.inputs[len(given) :])]


def _loop(node: Bundle, given: Cotangents, active: Container[Node]) -> Cotangents:
    """A loop in the other direction, which recomputes each iteration from the values it got."""
    spec: Loop = node.attr
    body, count = spec.body, spec.carried
    inside = _varying_inside(node, active)
    operands = list(zip(body.inputs, node.inputs, strict=True))
    # A loop that can be differentiated also stacks its carried values as they go in.
    sliced = {x: node.results[body.outputs.index(x, count)] for x in body.inputs[:count]}
    sliced |= operands[count : count + spec.sliced]
    fixed = dict(operands[count + spec.sliced :])

    seeds, found = _body_cotangents(spec, given, inside)
    # A product that it has stacked is read, and not computed again.
    products = {body.outputs[n]: node.results[n] for n in spec.stacked}
    products = {y: whole for y, whole in products.items() if _is_exact_product(y)}
    saved = {y: placeholder(y.shape, y.dtype) for y in products}
    sliced |= {saved[y]: whole for y, whole in products.items()}
    found = dict(zip(found, substitute([*found.values()], saved), strict=True))
    sliced |= {seed: g for n, seed in seeds.items() if n >= count and (g := given[n])}

    carries, stacked = {}, {}
    for n, x in enumerate(body.inputs):
        if n < count and n in seeds:
            carries[n] = Carry(seeds[n], given[n] or x.like(0), found.get(x) or x.like(0))
        elif x in found and x in fixed:
            carries[n] = _accumulator(found[x], spec.iterations)
        elif x in found:
            stacked[n] = found[x]
    history = [carry.variable for carry in carries.values()]
    outputs, reverse = [*stacked.values(), *history], not spec.reverse
    back = loops.loop(spec.counts, list(carries.values()), sliced, fixed, outputs, reverse=reverse)
    by_operand = dict(zip([*carries, *stacked], back.results, strict=False))
    return [
        cast(by_operand[n], x.dtype) if n in by_operand else None for n, x in enumerate(node.inputs)
    ]


def _is_exact_product(node: Node) -> bool:
    """One of 16 bits is rounded as it is stacked."""
    return node.op is ops.MATMUL and node.dtype not in dtypes.HALF_FLOATS


def _body_cotangents(
    spec: Loop, given: Cotangents, inside: set[Node]
) -> tuple[dict[int, Node], dict[Node, Node]]:
    """Inputs for the cotangents of the body's outputs, by position, and those of its inputs."""
    body, count = spec.body, spec.carried
    deciding = (*body.inputs[:count], *body.outputs[count:])
    reached = {n for n, g in enumerate(given) if g and deciding[n] in inside}
    sources = [x for x in body.inputs if x in inside]
    while True:
        seeds = {n: placeholder(deciding[n].shape, deciding[n].dtype) for n in sorted(reached)}
        slopes = vjp([body.outputs[n] for n in seeds], list(seeds.values()), sources)
        found = {x: slope for x, slope in zip(sources, slopes, strict=True) if slope}
        # A carried value with a cotangent passes it on to the iteration before.
        if not (more := {n for n in range(count) if body.inputs[n] in found} - reached):
            return seeds, found
        reached |= more


def _varying_inside(node: Bundle, active: Container[Node]) -> set[Node]:
    """A carried value varies if it starts so, or if any iteration makes it so."""
    spec: Loop = node.attr
    wanted = {x for x, outer in zip(spec.body.inputs, node.inputs, strict=True) if outer in active}
    nodes = ordered(spec.body.outputs)
    while True:
        inside = varying(nodes, wanted)
        pairs = zip(spec.body.inputs[: spec.carried], spec.body.outputs, strict=False)
        if not (more := {x for x, following in pairs if following in inside} - wanted):
            return inside
        wanted = wanted | more


def _accumulator(term: Node, iterations: int) -> Carry:
    is_long = iterations > _LONGEST_SERIAL_SUM
    total = placeholder(
        term.shape, dtypes.promote(term.dtype, dtypes.float64) if is_long else term.dtype
    )
    return Carry(total, total.like(0), _added(total, term))


def _added(total: Node, term: Node) -> Node:
    """A table's gradient goes straight into the total, and costs only the rows that it touches."""
    if term.op is ops.ADD and term.inputs[1].op is ops.SCATTER_ADD:
        return _added(_added(total, term.inputs[0]), term.inputs[1])
    if term.op is ops.SCATTER_ADD and term.inputs[0].is_const(0):
        return build.scatter_add(
            total, term.inputs[1], cast(term.inputs[2], total.dtype), term.attr
        )
    return total + cast(term, total.dtype)


BUNDLE_RULES: dict[Op, Callable[[Bundle, Cotangents, Container[Node]], Cotangents]] = {
    ops.CUSTOM: _custom,
    ops.LOOP: _loop,
}


def _equal_views(nodes: Sequence[Node], sources: set[Node]) -> dict[Node, Node]:
    """Maps each view to the first equal one. A weight broadcast ten times is then summed once."""
    first: dict[Node, Node] = {}
    by_key: dict[Hashable, Node] = {}
    for node in nodes:
        if node.op in ops.VIEWS and node not in sources:
            key = node.key([first.get(x, x) for x in node.inputs])
            first[node] = by_key.setdefault(key, node)
    return first


def _add_up(terms: list[Node]) -> Node:
    """Sums cotangents. Those of disjoint slices are joined, which writes each element once."""
    summands = [term for term in terms if term.op is not ops.PAD]
    pads_by_axis: dict[int, list[Node]] = defaultdict(list)
    for term in terms:
        if term.op is ops.PAD:
            pads_by_axis[term.attr[0]].append(term)
    for axis, pads in pads_by_axis.items():
        joined = _join_disjoint(pads, axis)
        summands += pads if joined is None else [joined]
    return reduce(add, summands)


def _join_disjoint(pads: list[Node], axis: int) -> Node | None:
    by_place: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for padded in pads:
        by_place[padded.attr[1], padded.inputs[0].shape[axis]].append(padded.inputs[0])
    if len(by_place) == 1:
        return None
    pieces, end = [], 0
    for start, length in sorted(by_place):
        if start < end:
            return None
        pieces.append(build.zeros_along(pads[0], axis, start - end))
        pieces.append(reduce(add, by_place[start, length]))
        end = start + length
    pieces.append(build.zeros_along(pads[0], axis, pads[0].shape[axis] - end))
    return build.concat([piece for piece in pieces if piece.shape[axis]] or pads[:1], axis)
