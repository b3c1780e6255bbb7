"""Traces a function at one size after another, until its traces cover the sizes near them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from opwright.errors import Origin
from opwright.frontend.exported import FORMAT
from opwright.frontend.tensor.probabilities import Mark
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.general import GeneralTrace, Relations
from opwright.frontend.tracing.primitive import Primitive
from opwright.ir import build, dtypes, polynomials
from opwright.ir.assumptions import Conditions, Values
from opwright.ir.build import Frozen
from opwright.ir.encoding import Encoder, UnexportableError
from opwright.ir.graph import Graph, substitute
from opwright.ir.node import Node
from opwright.ir.sizes import terms_of
from opwright.runtime.array_libraries import library_for
from opwright.runtime.operation import Form

_EFFECT = "prints, or changes something outside itself, as a batch norm does in training"
_MOST_TRACES = 48
_PROBES = (*range(1, 130), *((1 << n) + step for n in range(8, 21) for step in (-1, 0, 1)))


class Slot:
    """Where an output stands in what a function returns."""

    _mark: Mark | None = None

    def __init__(self, position: int, dtype: object = None) -> None:
        self.position, self.dtype = position, dtype

    def __repr__(self) -> str:
        return f"<output {self.position} of {self.dtype}>"


class _Region(NamedTuple):
    conditions: Conditions
    shapes: Any = None
    """Of the outputs, as polynomials. None where the function refuses its arguments."""
    rest: str = ""
    """What else it returns: the outputs' dtypes, and any plain values."""


class Writer:
    """`labels` gives a symbol, or None, for each length of each array of a call."""

    def __init__(self, name: str, labels: Sequence[Sequence[int | None]]) -> None:
        self.arrays: dict[Frozen, int] = {}
        self.variants: list[dict[str, Any]] = []
        self.results: list[Any] = []
        """What each variant returns, with a `Slot` for each array."""
        self.fixed_symbol: int | None = None
        """One that took all the traces, though no other length had changed."""
        self.fixed_at: dict[int, Origin] = {}
        self.has_one_shape_rule = True
        self._name, self._labels = name, labels
        self._regions: list[_Region] = []
        self._captured: dict[int, tuple[Any, Node]] = {}

    def contents(self) -> dict[str, Any]:
        symbols = self._labels
        return {"format": FORMAT, "name": self._name, "symbols": symbols, "variants": self.variants}

    def resized(self, forms: Sequence[Form], values: Sequence[int]) -> list[Form]:
        return [
            (tuple(n if x is None else values[x] for n, x in zip(shape, xs, strict=True)), dtype)
            for (shape, dtype), xs in zip(forms, self._labels, strict=True)
        ]

    def add_graph(self, graph: Graph) -> None:
        """For its own sizes alone."""
        encoded = Encoder(self.arrays, {}).graph(graph)
        self.variants.append({"at": [], "where": [], "draws": 0, "graph": encoded})

    def cover(
        self, op: Primitive, call_at: Callable[[Values], Arguments], first: Values, *, closed: bool
    ) -> None:
        self._add(op, call_at, first, closed)
        starts = [first]
        for values in _near(starts):
            region = next((x for x in self._regions if x.conditions.check(*values)), None)
            if region is None:
                if len(self._regions) == _MOST_TRACES:
                    changed = [n for n, x in enumerate(values) if x != first[n]]
                    if len(changed) == 1:
                        self.fixed_symbol, self.has_one_shape_rule = changed[0], False
                    return
                with suppress(Exception):  # The user's own code may refuse a size in any way.
                    self._add(op, call_at, values, closed)
                    starts.append(values)
                region = self._regions[-1]
            if region.shapes and min(values) > 1:
                ours, usual = (_evaluated(x.shapes, values) for x in (region, self._regions[0]))
                self.has_one_shape_rule &= ours == usual and region.rest == self._regions[0].rest

    def keep_to_first_rule(self) -> None:
        """For a caller that has recorded the first trace's shapes and plain values for good."""
        first, *_ = regions = [x for x in self._regions if x.shapes is not None]
        kept = []
        for variant, region in zip(self.variants, regions, strict=True):
            ours, usual = (_evaluated(x.shapes, variant["at"]) for x in (region, first))
            if ours == usual and region.rest == first.rest:
                pairs = zip(chain(*region.shapes), chain(*first.shapes), strict=True)
                same = [(polynomials.add(a, b, -1), "==") for a, b in pairs if a != b]
                kept.append(variant | {"where": [*variant["where"], *same]})
        self.variants = kept

    def _add(
        self, op: Primitive, call_at: Callable[[Values], Arguments], values: Values, closed: bool
    ) -> None:
        general = GeneralTrace(call_at(values), [x for xs in self._labels for x in xs])
        try:
            results = self._trace(op, general, values, closed)
        except Exception:
            refused = general.relations()
            general.fix()
            try:
                results = self._trace(op, general, values, closed)
            except Exception:
                self._regions.append(_Region(_conditions(values, refused)))
                raise
        self._regions.append(_Region(_conditions(values, general.relations()), *results))

    def _trace(self, op: Primitive, general: GeneralTrace, values: Values, closed: bool) -> Any:
        with general.made(op, closed=closed) as (traced, found, cause):
            if cause or traced.deferred or traced.written or traced.stages:
                what = cause.what if cause else _EFFECT
                raise UnexportableError(f"{self._name} cannot be exported, because it {what}.")
            graph: Graph = traced.operation.graph
            count = len(graph.inputs) - len(traced.captures) - bool(traced.draws)
            weights = [self._constant(found[n]) for n in traced.captures]
            constants = dict(zip(graph.inputs[count:], weights, strict=False))
            graph = graph.with_results(substitute(graph.results, constants))
            graph = replace(graph, inputs=tuple(x for x in graph.inputs if x not in constants))
            encoder = Encoder(self.arrays, general.renamed)
            encoded = encoder.graph(graph)
        # Another compiler passes the key as it does any argument.
        draws = 0 if closed else traced.draws
        where = general.relations()
        self.fixed_at |= general.lines_that_fix()
        self.variants.append({"at": values, "where": where, "draws": draws, "graph": encoded})
        slots = [Slot(n, x.dtype) for n, x in enumerate(graph.outputs)]
        self.results.append(result := traced.result.fill(slots, found))
        return [[encoder.terms(terms_of(n)) for n in x.shape] for x in graph.outputs], repr(result)

    def _constant(self, array: Any) -> Node:
        if id(array) not in self._captured:
            values = library_for(array).to_numpy(array)
            node = build.array(np.asarray(values, dtypes.as_dtype(values.dtype)))
            self._captured[id(array)] = array, node
        return self._captured[id(array)][1]


def _conditions(values: Values, relations: Relations) -> Conditions:
    return Conditions(len(values), (), tuple(relations))


def _near(starts: Sequence[Values]) -> Iterator[Values]:
    """Each with one length changed. `starts` may grow meanwhile."""
    for values in starts:
        for n in range(len(values)):
            for length in (*_PROBES, *values):
                yield (*values[:n], length, *values[n + 1 :])


def _evaluated(shapes: Any, values: Values) -> Any:
    try:
        return [[polynomials.evaluated(n, values) for n in shape] for shape in shapes]
    except ZeroDivisionError:
        return None
