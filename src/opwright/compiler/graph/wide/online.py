"""Online softmax: a sum of `exp(x - max(x))` in the same sweep as the maximum.

Each tile shifts by the maximum so far, and scales the earlier sum by `exp(old - new)`. The shift is
kept finite, so that a row may start with tiles that are all -inf.
"""

from collections.abc import Sequence

from opwright.compiler.graph.wide.chains import Chain
from opwright.ir import build, ops
from opwright.ir.exponentials import Term, after_sum, largest, terms_of, viewed, with_input
from opwright.ir.node import Node, apply


def finite(peak: Node) -> Node:
    return apply(ops.MAX, apply(ops.MIN, peak, largest(peak)), -largest(peak))


def _term_of(total: Node) -> Term | None:
    """The one exponential that a sum is linear in. Its path ends with the sum."""
    if total.op is ops.MATMUL or (total.op is ops.REDUCE and total.attr[0] is ops.ADD):
        for side, operand in enumerate(total.inputs):
            if len(terms := terms_of(operand)) == 1:
                term = terms[0]._replace(path=(*terms[0].path, (total, side)))
                return term if scale_for(term, term.shift) else None
    return None


def running_term(total: Node) -> Term | None:
    """That of a sum which `with_finite_shifts` has made."""
    term = _term_of(total)
    if not term or term.shift.op is not ops.MAX:
        return None
    capped, floor = term.shift.inputs
    is_capped = capped.op is ops.MIN and capped.inputs[0] is term.peak
    return term if is_capped and floor.is_const(-largest(floor)) else None


def scale_for(term: Term, factor: Node) -> Node | None:
    """What scaling each row of the exponentials by `factor` does to the sum."""
    for node, _ in term.path[:-1]:
        if (moved := viewed(factor, node)) is None:
            return None
        factor = moved
    return after_sum(factor, *term.path[-1])


def with_finite_shifts(chains: Sequence[Chain]) -> dict[Node, Node]:
    """For each sum that could run beside its maximum, an equal value whose sum is ready to."""
    found = {}
    for chain in chains:
        for total in chain.exits:
            if (term := _term_of(total)) and term.peak in chain.exits and not running_term(total):
                shift = finite(term.peak)
                x = apply(ops.EXP, term.scores - build.broadcast(shift, term.scores.shape))
                for node, n in term.path:
                    x = with_input(node, n, x)
                # This is 1 but for a row with an infinite peak, or a shift that others raised.
                scale = scale_for(term, apply(ops.EXP, shift - term.shift))
                assert scale
                found[total] = x * scale
    return found
