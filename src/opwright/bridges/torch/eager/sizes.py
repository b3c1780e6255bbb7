"""Result shapes for PyTorch's compiler, from a trace whose symbols stand for its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.general import GeneralTrace, Relations
from opwright.frontend.tracing.primitive import Primitive
from opwright.ir import polynomials
from opwright.ir.assumptions import HOLDS
from opwright.ir.node import Shape
from opwright.ir.polynomials import Polynomial
from opwright.ir.sizes import terms_of

Labels = tuple[tuple[int | None, ...], ...]
"""For each axis of each tensor, the number of its symbol if it has one."""


class ShapeRule(NamedTuple):
    shapes: list[list[Polynomial]]
    relations: Relations

    def applied(self, symbols: Sequence[Any]) -> list[list[Any]]:
        """The relations become PyTorch's guards, so that it compiles again where one fails."""
        for p, relation in self.relations:
            torch._check(HOLDS[relation](polynomials.evaluated(p, symbols)))
        return [[polynomials.evaluated(n, symbols) for n in shape] for shape in self.shapes]


def present(shape: Sequence[Any]) -> Shape:
    """Reading a length this way does not fix it."""
    return tuple(n.node.hint if isinstance(n, torch.SymInt) else int(n) for n in shape)


def labelled(tensors: Sequence[torch.Tensor]) -> tuple[Labels, list[torch.SymInt]]:
    found: dict[Any, tuple[int, torch.SymInt]] = {}

    def label(length: Any) -> int | None:
        if not isinstance(length, torch.SymInt) or length.node.expr.is_number:
            return None
        return found.setdefault(length.node.expr, (len(found), length))[0]

    return tuple(tuple(map(label, x.shape)) for x in tensors), [x for _, x in found.values()]


def shape_rule(primitive: Primitive, call: Arguments, labels: Labels) -> ShapeRule:
    general = GeneralTrace(call, [x for xs in labels for x in xs])
    try:
        with general.made(primitive, closed=True) as (traced, *_):
            shapes = [x.shape for x in traced.operation.graph.outputs]
    except Exception:  # If the fault is the code's own, it comes again with plain sizes.
        general.fix()
        shapes = [shape for shape, _ in primitive.traced(call).operation.outputs]
    terms = [[polynomials.substituted(terms_of(n), general.renamed) for n in x] for x in shapes]
    return ShapeRule(terms, general.relations())
