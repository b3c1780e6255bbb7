"""Builds a graph again from the data that `encoding.py` made, which may have been tampered with.

Each node goes through its op's constructor, and indices are kept inside their arrays. So a file
can make no kernel reach memory that is not its own. What is wrong with it raises ValueError.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opwright import errors
from opwright.ir import build, dtypes, ops, polynomials
from opwright.ir.build import Bounds, Frozen, Transform, Window
from opwright.ir.convolution import Convolution, Role, Slide
from opwright.ir.graph import Graph, built_again, is_well_formed, substitute
from opwright.ir.loops import Loop
from opwright.ir.node import Bundle, Node, apply, cast, const, placeholder
from opwright.ir.sizes import estimate

_OPS = {op.name: op for op in ops.ALL if op not in (ops.LIVE, ops.RECORD)}
_MOST_ELEMENTS = 1 << 48
_MOST_AXES = _MOST_FACTORS = 32


@dataclass(frozen=True, eq=False, repr=False)
class StoredGradient:
    graph: Graph | str
    """Or why there is none."""
    reached: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f"{self.graph.digest() if isinstance(self.graph, Graph) else None}{self.reached}"

    def __call__(self, *given: Sequence[Node]) -> list[Node | None]:
        if not isinstance(self.graph, Graph):
            raise errors.GradientError(self.graph)
        inputs = zip(self.graph.inputs, (x for xs in given for x in xs), strict=True)
        found = dict(zip(self.reached, substitute(self.graph.outputs, dict(inputs)), strict=True))
        return [found.get(n) for n in range(len(given[-1]))]


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(what)


def _forms(nodes: Sequence[Node]) -> list[Any]:
    return [(x.shape, x.dtype) for x in nodes]


class Decoder:
    def __init__(self, arrays: Sequence[Frozen], values: Sequence[int]) -> None:
        """`values` are those of the file's symbols, and may themselves be symbolic."""
        _require(__debug__, "python -O leaves out the checks that it needs")
        self._arrays, self._values = arrays, values

    def graph(self, data: Any, given: Sequence[Node] | None = None) -> Graph:
        """With `given` for its inputs, or else new ones."""
        nodes: list[Node] = []
        inputs: list[Node] = []
        for name, sources, dtype, shape, attr in data["nodes"]:
            op, form = _OPS[name], (self._shape(shape), dtypes.as_dtype(str(dtype)))
            try:
                if op is ops.INPUT:
                    inputs.append(
                        node := placeholder(*form) if given is None else given[len(inputs)]
                    )
                else:
                    node = self._node(op, tuple(nodes[n] for n in sources), *form, attr)
                assert (node.shape, node.dtype) == form
            except AssertionError:
                raise ValueError(f"node {len(nodes)} breaks the rule of its op, {name}") from None
            nodes.append(node)
        outputs, effects = (tuple(nodes[n] for n in data[key]) for key in ("outputs", "effects"))
        _require(not any(isinstance(x, Bundle) for x in outputs), "an output has no value")
        return Graph(tuple(inputs), outputs, effects=effects)

    def formula(self, terms: Any) -> Any:
        factors = polynomials.factors(terms)
        _require(max(len(terms), len(factors)) <= _MOST_FACTORS, "a size's formula is too long")
        return polynomials.evaluated(terms, self._values)

    def _whole(self, value: Any) -> Any:
        """An integer, or a tuple of such."""
        if type(value) is list:
            return tuple(map(self._whole, value))
        if type(value) is dict:
            value = self.formula(value["size"])
        is_whole = isinstance(value, int) and abs(estimate(value)) <= _MOST_ELEMENTS
        _require(is_whole, "a size is not a whole number under 2**48")
        return value

    def _shape(self, data: Any) -> tuple[int, ...]:
        shape: tuple[int, ...] = self._whole(data)
        _require(len(shape) <= _MOST_AXES and all(n >= 0 for n in shape), "a shape is impossible")
        self._whole(math.prod(max(estimate(n), 1) for n in shape))
        return shape

    def _node(self, op: ops.Op, inputs: Any, shape: Any, dtype: Any, attr: Any) -> Node:
        assert all(isinstance(x, Bundle) == (op is ops.RESULT) for x in inputs)
        match op:
            case ops.CONST:
                return const(self._number(attr), dtype, shape)
            case ops.ARRAY:
                frozen = self._arrays[attr]
                return Node(op, (), frozen.array.shape, frozen.array.dtype, frozen)
            case ops.IOTA:
                return build.iota(*shape)
            case ops.RESULT:
                result: Node = inputs[0].results[attr]
                return result
            case ops.LOOP:
                return self._loop(inputs, *attr)
            case ops.CUSTOM:
                return self._custom(inputs, *attr)
        node = Node(op, _kept_inside(op, inputs, attr), shape, dtype, self._attr(op, attr))
        assert inputs and is_well_formed(node)
        assert op is not ops.BITCAST or dtype.itemsize == inputs[0].dtype.itemsize
        if op is ops.CHECK_INDEX:
            return build.check_index(inputs[0], node.attr)
        return node if op.elementwise else built_again(node)

    def _number(self, data: Any) -> Any:
        if type(data) is dict:
            return complex(*data["complex"]) if "complex" in data else self._whole(data)
        _require(isinstance(data, int | float), "a constant is not a number")
        return data

    def _attr(self, op: ops.Op, data: Any) -> Any:
        if op is ops.CHECK_INDEX:
            low, size, what, error, is_index = data
            kind = getattr(errors, error)
            assert issubclass(kind, errors.Error)
            return Bounds(
                self._whole(low), self._whole(size), str(what), None, kind, bool(is_index)
            )
        if op is ops.REDUCE:
            combine, axes = _OPS[data[0]], self._whole(data[1])
            assert combine in (ops.ADD, ops.MUL, ops.MAX, ops.MIN) and min(axes) >= 0
            return combine, tuple(set(axes))
        if (op, data) in (
            (ops.MUL, ops.ROUNDED),
            (ops.MUL0, ops.ROUNDED),
            (ops.ALIAS, ops.ON_GRID),
        ):
            return data
        attr: Any = data if data is None else self._whole(data)
        if op is ops.CONVOLVE:
            slides = tuple(Slide(*x) for x in attr[0])
            assert all(x.stride > 0 and x.dilation > 0 for x in slides)
            return Convolution(slides, Role(attr[1]))
        axis = attr[0] if type(attr) is tuple and attr else attr
        assert not axis or axis > 0
        if op is ops.WINDOW:
            window = Window(*attr)
            assert window.axis != window.taps >= 0 and window.stride > 0 and window.dilation > 0
            return window
        assert op is not ops.SLICE or attr[2] != 0
        return Transform(*attr) if op is ops.FFT else attr

    def _loop(self, operands: Any, body: Any, carried: Any, sliced: Any, *rest: Any) -> Node:
        graph, counts = self.graph(body), self._shape(rest[0])
        spec = Loop(graph, self._whole(carried), self._whole(sliced), counts, bool(rest[1]))
        assert 0 <= carried <= carried + sliced <= len(operands)
        assert spec.operand_forms == _forms(operands)
        assert _forms(graph.outputs[:carried]) == _forms(graph.inputs[:carried])
        for result in (node := spec.over(operands)).results:
            self._shape(list(result.shape))
        return node

    def _custom(self, inputs: Any, count: int, rule: Any, reached: Any = ()) -> Node:
        values, arguments = inputs[:count], inputs[count:]
        if not isinstance(rule, str):
            rule = self.graph(rule)
            assert _forms(rule.inputs) == _forms([*values, *values, *arguments])
            assert _forms(rule.outputs) == _forms([arguments[n] for n in reached])
        return Bundle(ops.CUSTOM, inputs, _forms(values), StoredGradient(rule, tuple(reached)))


def _kept_inside(op: ops.Op, inputs: tuple[Node, ...], attr: Any) -> tuple[Node, ...]:
    """These ops trust their indices. Clamping changes none that an honest graph computes."""
    if op is ops.GROUPED_MATMUL:
        a, b, bounds = inputs
        return a, b, _rising(bounds, a.shape[bool(attr)])
    if op is not ops.GATHER and op not in ops.SCATTERS:
        return inputs
    table, index, *rest = inputs
    source, length = index, table.shape[attr]
    assert index.dtype.kind == "i" and (length > 0 or index.size == 0)
    while source.op in ops.VIEWS:
        source = source.inputs[0]
    check = source.attr if source.op is ops.CHECK_INDEX else None
    if check and check.is_index and check.size == length and check.low in (0, -length):
        return inputs
    return table, _clamped(cast(index, dtypes.int64), length - 1), *rest


def _clamped(x: Node, most: int) -> Node:
    return apply(ops.MAX, apply(ops.MIN, x, most), 0)


def _rising(bounds: Node, length: int) -> Node:
    """From 0 to `length`."""
    assert bounds.ndim == 1 and bounds.size >= 2
    starts, ends = (build.slice_axis(bounds, 0, n, bounds.size - 2) for n in (0, 1))
    inner = _clamped(build.cumsum(_clamped(ends - starts, length)), length)
    first, last = (const(n, bounds.dtype, (1,)) for n in (0, length))
    return build.concat([first, inner, last], 0)
