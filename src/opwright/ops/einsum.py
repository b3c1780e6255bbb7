"""`einsum`, as a series of matmuls, products and sums."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opwright.errors import ArgumentError, ShapeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, ops
from opwright.ir.node import Node, Shape
from opwright.ops.checks import promoted
from opwright.ops.create import arange
from opwright.ops.tables import MOST_TERMS, over_nonzeros, sparse_table

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
_TINY_PRODUCT = 512
"""Batches of smaller matmuls than this are quicker as plain arithmetic."""

Label = str | int
"""A letter, or the position from the end among the axes of an ellipsis."""


class _Term(NamedTuple):
    """It has no label twice, and no axis that broadcasts."""

    array: Tensor
    labels: tuple[Label, ...]


@primitive
def einsum(subscripts: str, *operands: Array) -> Array:
    """As `numpy.einsum`. The operands are contracted in pairs, smallest result first."""
    if not isinstance(subscripts, str) or not operands:
        raise ArgumentError("einsum needs subscripts such as 'ij,jk->ik', and then its operands.")
    arrays = [wrap(node) for node in promoted(operands)[0]]
    inputs, output = labels_of(subscripts, [x.shape for x in arrays])
    lengths: dict[Label, int] = {}
    for array, labels in zip(arrays, inputs, strict=True):
        for label, length in zip(labels, array.shape, strict=True):
            known = lengths.setdefault(label, length)
            diagonal = array.shape[labels.index(label)]
            if length != diagonal or (length != known and 1 not in (length, known)):
                known = diagonal if length != diagonal else known
                name = "..." if isinstance(label, int) else label
                raise ShapeError(
                    f'einsum needs one size for "{name}" in {subscripts!r}, but got {known} '
                    f"and {length}."
                )
            lengths[label] = length if known == 1 else known
    terms = [_plain(array, labels, lengths) for array, labels in zip(arrays, inputs, strict=True)]
    return _contract(terms, output)


def labels_of(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[list[Label]], list[Label]]:
    """Of each operand's axes, and of the result's."""
    left, arrow, right = "".join(subscripts.split()).partition("->")
    matches = [_TERM.fullmatch(text) for text in (*left.split(","), right)]
    *given, wanted = [match.groups("") for match in matches if match] or [("", "", "")]
    if not all(matches) or len(given) != len(shapes):
        raise ArgumentError(
            f"einsum cannot read {subscripts!r} as subscripts for {len(shapes)} operands."
        )
    inputs: list[list[Label]] = []
    for (head, dots, tail), shape in zip(given, shapes, strict=True):
        spare = len(shape) - len(head + tail)
        if spare < 0 or (spare and not dots):
            raise ShapeError(f"einsum cannot fit {head + dots + tail!r} to the shape {shape}.")
        inputs.append([*head, *range(-spare, 0), *tail])
    used = [label for labels in inputs for label in labels]
    batch = sorted({label for label in used if isinstance(label, int)})
    if not arrow:
        return inputs, [
            *batch,
            *sorted(x for x in used if isinstance(x, str) and used.count(x) == 1),
        ]
    output: list[Label] = [*wanted[0], *(batch if wanted[1] else ()), *wanted[2]]
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise ArgumentError(
            f"In {subscripts!r}, each result letter must come once, from an operand."
        )
    return inputs, output


def _plain(array: Tensor, given: list[Label], lengths: dict[Label, int]) -> _Term:
    labels = [x for x, length in zip(given, array.shape, strict=True) if length == lengths[x]]
    array = array.reshape([lengths[label] for label in labels])
    while repeated := [label for label in labels if labels.count(label) > 1]:
        axes = [n for n, label in enumerate(labels) if label == repeated[0]]
        others = [n for n in range(len(labels)) if n not in axes]
        array = array.permute(*axes, *others)[(arange(array.shape[axes[0]]),) * len(axes)]
        labels = [repeated[0], *(labels[n] for n in others)]
    return _Term(array, tuple(labels))


def _contract(terms: list[_Term], output: Sequence[Label]) -> Tensor:
    tables = (sparse_table(node_of(term.array)) for term in terms)
    # The non-zeros of several tables multiply. Too many are left to the pairs, one table at a time.
    is_small = math.prod(np.count_nonzero(x) for x in tables if x is not None) <= MOST_TERMS
    for n, term in enumerate(terms if len(terms) > 1 and is_small else ()):
        if (found := _with_table(term, terms[:n] + terms[n + 1 :], output)) is not None:
            return found
    lengths = {
        x: length for array, labels in terms for x, length in zip(labels, array.shape, strict=True)
    }

    def needed_after(pair: tuple[int, ...]) -> set[Label]:
        return {*output, *(x for n, term in enumerate(terms) if n not in pair for x in term.labels)}

    def cost(pair: tuple[int, ...]) -> tuple[bool, int]:
        a, b = (set(terms[n].labels) for n in pair)
        return not a & b, math.prod(lengths[x] for x in (a | b) & needed_after(pair))

    while len(terms) > 1:
        pair = min(itertools.combinations(range(len(terms)), 2), key=cost)
        joined = _pair(terms[pair[0]], terms[pair[1]], needed_after(pair), lengths)
        terms = [joined, *(term for n, term in enumerate(terms) if n not in pair)]
    return _arranged(_summed(terms[0], set(output)), output)


def _with_table(term: _Term, others: list[_Term], output: Sequence[Label]) -> Tensor | None:
    """The whole contraction over just the non-zeros of `term`, if that is a sparse constant."""
    kept = [n for n, label in enumerate(term.labels) if label in output]
    if len(kept) == len(term.labels) or (table := sparse_table(node_of(term.array))) is None:
        return None
    rest = [label for label in output if label not in term.labels]

    def at(index: tuple[int, ...]) -> Node:
        fixed = dict(zip(term.labels, index, strict=True))
        picked = [
            _Term(
                array[tuple(fixed.get(x, slice(None)) for x in labels)],
                tuple(x for x in labels if x not in fixed),
            )
            for array, labels in others
        ]
        return node_of(_contract(picked, rest))

    labels = (*(term.labels[n] for n in kept), *rest)
    return _arranged(_Term(wrap(over_nonzeros(table, kept, at)), labels), output)


def _summed(term: _Term, needed: set[Label]) -> _Term:
    axes = [n for n, label in enumerate(term.labels) if label not in needed]
    total = wrap(build.reduce(node_of(term.array), ops.ADD, axes)).squeeze(axes)
    return _Term(total, tuple(label for label in term.labels if label in needed))


def _arranged(term: _Term, labels: Sequence[Label]) -> Tensor:
    """With its axes in the order of `labels`, and length 1 for those that it lacks."""
    array = term.array.permute([term.labels.index(x) for x in labels if x in term.labels])
    return array.expand_dims([n for n, label in enumerate(labels) if label not in term.labels])


def _pair(a: _Term, b: _Term, needed: set[Label], lengths: dict[Label, int]) -> _Term:
    a, b = _summed(a, needed | set(b.labels)), _summed(b, needed | set(a.labels))
    batch = [x for x in a.labels if x in b.labels and x in needed]
    inner = [x for x in a.labels if x in b.labels and x not in needed]
    rows, columns = ([x for x in s.labels if x not in t.labels] for s, t in ((a, b), (b, a)))
    m, k, n = (math.prod(lengths[x] for x in labels) for labels in (rows, inner, columns))
    if (
        not inner
        or m * n == 1
        or (math.prod(lengths[x] for x in batch) > 1 and m * k * n <= _TINY_PRODUCT)
    ):
        labels = (*a.labels, *columns)
        return _summed(_Term(_arranged(a, labels) * _arranged(b, labels), labels), needed)
    outer, labels = [lengths[x] for x in batch], (*batch, *rows, *columns)
    left = _arranged(a, [*batch, *rows, *inner]).reshape([*outer, m, k])
    right = _arranged(b, [*batch, *inner, *columns]).reshape([*outer, k, n])
    return _Term((left @ right).reshape([lengths[x] for x in labels]), labels)
