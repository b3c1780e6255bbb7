"""What ops do with the probabilities that a softmax or sigmoid layer has marked.

Ops that only move elements keep the mark. Losses that take logits are given the layer's logits.
After arithmetic they refuse: `p + 1e-12` is meant as probabilities, but `10 * p` as logits.
An op with no rule here gives no probabilities: a logarithm, a norm, or a layer.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opwright.errors import ArgumentError
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.probabilities import Axes, carried, mark_of, marked, unmarked
from opwright.frontend.tensor.tensor import Array
from opwright.frontend.tensor.trees import map_leaves
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.views import clone, converted
from opwright.frontend.transforms.derivatives import stop_gradient
from opwright.ir import dtypes
from opwright.ir.sizes import same
from opwright.ops import (
    activate,
    bits,
    contract,
    create,
    einsum,
    elementwise,
    indexing,
    loss,
    matrices,
    pool,
    recurrent,
    reduce,
    sample,
    scatter,
    shape,
    sort,
)
from opwright.ops.activate import log_sigmoid, log_softmax, softmax
from opwright.ops.checks import many_axes
from opwright.ops.einsum import Label
from opwright.ops.elementwise import clip, exp, expm1, log, log1p, where
from opwright.ops.shape import stacked
from opwright.runtime.context import recordable

_Call = Callable[..., Any]
_Labels = tuple[Sequence[Sequence[Label]], Sequence[Label]]
"""A product as `einsum` would write it: the axes of each operand, and of the result."""
_Origins = list[Sequence[int]]
"""For each axis of a result, the operand's axes that it is made of."""


@recordable
def probabilities(x: Array, *, sigmoid: bool = False) -> Array:
    """The softmax along the last axis, or the sigmoid, which a loss will not take for logits."""
    if sigmoid:
        return marked(activate.sigmoid(x), x, True, classes=[-1] if x.ndim else [])
    return marked(softmax(x), log_softmax(x))


@recordable
def as_logits(x: Array) -> Array:
    """A copy of `x` that a loss takes for logits, though it came from a layer's probabilities."""
    copy: Array = clone._plain_call(x)
    return unmarked(copy)


@primitive
def _logits(p: Array, exact: Array, *, is_sigmoid: bool, wants_odds: bool) -> Array:
    """The log-odds or the logarithms of `p`, with their values from `exact` if that is given."""
    wide = dtypes.widened(p.dtype)
    tiny = float(np.finfo(np.float16 if p.dtype == dtypes.float16 else wide).tiny)
    p = p.astype(wide)

    def inverse(x: Array, usable: Array) -> Array:
        x = where(usable, x, 0.5)
        return log(x) - log1p(-x) if wants_odds else log(x)

    if exact is None:
        # An underflow gives an infinite loss, and not a finite one that is wrong.
        usable = ~(p < float(np.finfo(wide).tiny)) & ((p != 1) | (not wants_odds))
        return where(usable, inverse(p, usable), where(p == 1, np.inf, -np.inf))
    exact = exact.astype(wide)
    again = activate.sigmoid(exact) if is_sigmoid else exp(exact)
    if is_sigmoid != wants_odds:
        exact = log_sigmoid(exact) if is_sigmoid else exact - log(-expm1(exact))
    # This term is 0, as is its gradient by the weights. It gives `p` itself a gradient.
    usable = (p > tiny**0.5) & ((p < 1) | (not wants_odds))
    zero = inverse(p, usable) - inverse(p.detach() + (again - again.detach()), usable)
    return exact + (zero - zero.detach())


def _logits_of(p: Array, wants_odds: bool) -> Array:
    """A plain tensor holds logits already."""
    if not (mark := mark_of(p)):
        return p
    if mark.is_altered:
        raise ArgumentError(
            "This loss takes logits, but got a tensor that was computed from the probabilities of "
            "a softmax or sigmoid layer, or written to. If it holds probabilities, pass ow.log(x) "
            "to a loss over classes, or x to binary_cross_entropy. If it holds logits, pass "
            "ow.as_logits(x)."
        )
    return _logits(p, mark.logits, is_sigmoid=mark.is_sigmoid, wants_odds=wants_odds)


def _moving(call: _Call, x: Array, /, *args: Any, **kwargs: Any) -> Array:
    return carried(x, call(x, *args, **kwargs), lambda logits: call(logits, *args, **kwargs))


def _rearranging(
    origins_of: Callable[..., _Origins], call: _Call, x: Array, /, *args: Any, **kwargs: Any
) -> Array:
    """Of a move that adds or removes axes."""
    result = call(x, *args, **kwargs)
    if not mark_of(x):
        return result
    classes = _classes_at(origins_of(x, *args, **kwargs), x)
    return carried(x, result, lambda logits: call(logits, *args, **kwargs), classes)


def _reducing(call: _Call, x: Array, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """What is pooled over the classes is features, which lie where the classes did."""
    result = call(x, axis, keepdims=keepdims)
    gone = () if keepdims else many_axes("A reduction", axis, x.shape)
    pooled = [n for n in x._mark.classes if n + x.ndim in gone and n >= -result.ndim]
    return _mixed(result, [x], [*_classes_at(_without(gone, x), x), *pooled])


def _classes_at(origins: _Origins, x: Array) -> Axes:
    classes = [x.ndim + n for n in x._mark.classes]
    return tuple(n for n in range(-len(origins), 0) if set(origins[n]) & set(classes))


def _without(axes: Sequence[int], x: Array) -> _Origins:
    return [[n] for n in range(x.ndim) if n not in axes]


def _pick_origins(x: Array, picks: indexing._Picks) -> _Origins:
    """Classes that are picked lie along the last axis of the index."""
    others, count = _without(picks.axes, x), max(map(np.ndim, picks.indices))
    picked = [picks.axes if n == count - 1 else () for n in range(count)]
    return [*others[: picks.place], *picked, *others[picks.place :]]


def _take_origins(x: Array, indices: Array, axis: int | None = None) -> _Origins:
    axes = tuple(range(x.ndim)) if axis is None else (axis % x.ndim,)
    return _pick_origins(x, indexing._Picks([indices], axes, min(axes, default=0)))


def _diagonal_origins(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> _Origins:
    axes = axis1 % x.ndim, axis2 % x.ndim
    return [*_without(axes, x), axes]


def _unfold_origins(x: Array, *args: Any, **kwargs: Any) -> _Origins:
    return [*_without((), x), ()]


def _selecting(call: _Call, x: Array, /, *args: Any, **kwargs: Any) -> Any:
    """What is clipped or ranked is still probabilities, though no longer those of its logits."""
    return map_leaves(partial(carried, x), call(x, *args, **kwargs))


def _mixed(result: Array, sources: Sequence[Any], classes: Iterable[int] | None = None) -> Array:
    """`result` is computed from `sources`, of which some may be plain."""
    if not (sources := [x for x in sources if mark_of(x)]):
        return result
    if classes is None:
        classes = [axis for x in sources for axis in x._mark.classes if axis >= -result.ndim]
    return marked(result, None, all(x._mark.is_sigmoid for x in sources), True, classes)


def _joining(call: _Call, arrays: Any, /, axis: int = 0) -> Array:
    if not isinstance(arrays, list | tuple):
        return carried(arrays, call(arrays, axis))
    result = call(arrays := list(map(stacked, arrays)), axis)
    marks = [mark for x in arrays if (mark := mark_of(x))]
    classes = [n for mark in marks for n in mark.classes]
    if result.ndim > np.ndim(arrays[0]):
        classes = [n - (n <= axis % result.ndim - result.ndim) for n in classes]
    if len(marks) < len(arrays):
        return _mixed(result, arrays, classes)
    is_sigmoid, is_altered = all(x.is_sigmoid for x in marks), any(x.is_altered for x in marks)
    has_logits = all(x.logits is not None and x.is_sigmoid == is_sigmoid for x in marks)
    logits = call([x.logits for x in marks], axis) if has_logits else None
    return marked(result, logits, is_sigmoid, is_altered, classes)


def _altered(result: Array, operands: Sequence[Any]) -> Array:
    """A gate on another array gives a plain one: a sigmoid, or a softmax that is broadcast."""
    arrays = [x for x in operands if getattr(x, "shape", ())]
    plain = [x.shape for x in arrays if not mark_of(x)]

    def is_gate(x: Array) -> bool:
        """A weight for each member of an ensemble is the same for all of the classes."""
        if not same(x.shape, result.shape):
            return True
        varies = (len(s) >= -n and not same(s[n], 1) for s in plain for n in x._mark.classes)
        return x._mark.is_sigmoid and (any(varies) or any(same(s, x.shape) for s in plain))

    return (
        result
        if plain and all(is_gate(x) for x in arrays if mark_of(x))
        else _mixed(result, arrays)
    )


def _altering(call: _Call, /, *args: Any, **kwargs: Any) -> Array:
    return _altered(call(*args, **kwargs), args)


def _mixing(sources: slice, call: _Call, /, *args: Any, **kwargs: Any) -> Array:
    """Of an op that takes its values from the arguments at `sources`, in any shape."""
    return _mixed(call(*args, **kwargs), args[sources])


def _contracting(labels_of: Callable[..., _Labels], call: _Call, /, *args: Any) -> Array:
    """A product with weights is a layer if it sums over the classes, and otherwise a mixture."""
    result, operands = call(*args), [x for x in args if not isinstance(x, str)]
    inputs, output = labels_of(*args)
    sources = [(x, labels) for x, labels in zip(operands, inputs, strict=True) if mark_of(x)]

    def is_mixed(x: Array, labels: Sequence[Label]) -> bool:
        summed = set(labels) - set(output)
        if len(sources) == len(operands):  # Two layers of sigmoids make logits.
            return len(operands) == 1 or not x._mark.is_sigmoid
        if not summed:
            return not x._mark.is_sigmoid and same(x.size, result.size)
        return not any(labels[n] in summed for n in x._mark.classes)

    if not any(is_mixed(*source) for source in sources):
        return result
    classes = {labels[n] for x, labels in sources for n in x._mark.classes}
    return _mixed(result, operands, [n for n in range(-len(output), 0) if output[n] in classes])


def _linear(call: _Call, x: Array, weight: Array, bias: Array = None) -> Array:
    """With a bias it is a layer, along whichever axis."""
    if bias is not None:
        return call(x, weight, bias)
    return _contracting(lambda *pair: _einsum_labels("...k,jk->...j", *pair), call, x, weight)


def _einsum_labels(subscripts: str, *operands: Array) -> _Labels:
    return einsum.labels_of(subscripts, list(map(np.shape, operands)))


def _matmul_labels(a: Array, b: Array) -> _Labels:
    left, right = "...i" * (np.ndim(a) > 1), "...kj" if np.ndim(b) > 1 else "k"
    return _einsum_labels(f"{left}k,{right}->...{left[3:]}{right[4:]}", a, b)


def _dot_labels(a: Array, b: Array) -> _Labels:
    left, right = list(range(np.ndim(a))), list(range(-np.ndim(b), 0))
    if left and right:
        right[max(len(right) - 2, 0)] = left[-1]
    return [left, right], [n for n in (*left, *right) if (n in left) != (n in right)]


def _outer_labels(a: Array, b: Array) -> _Labels:
    return [["i"] * np.ndim(a), ["j"] * np.ndim(b)], ["i", "j"]


def _choosing(call: _Call, condition: Array, /, *args: Any, **kwargs: Any) -> Array:
    return _altered(call(condition, *args, **kwargs), args)


def _of_classes(call: _Call, p: Array, /, *args: Any, **kwargs: Any) -> Array:
    return call(_logits_of(p, False), *args, **kwargs)


def _focal(call: _Call, p: Array, /, target: Array, **kwargs: Any) -> Array:
    if np.shape(target) != p.shape:
        return _of_classes(call, p, target, **kwargs)
    return _binary_of_logits(call, p, target, **kwargs)


def _binary(call: _Call, p: Array, /, *args: Any, **kwargs: Any) -> Array:
    """Of `binary_cross_entropy`, which would lose the gradient of a sigmoid that has saturated."""
    mark = mark_of(p)
    if mark and mark.is_sigmoid and mark.logits is not None:
        return loss.binary_cross_entropy_with_logits(_logits_of(p, True), *args, **kwargs)
    return call(p, *args, **kwargs)


def _binary_of_logits(call: _Call, p: Array, /, *args: Any, **kwargs: Any) -> Array:
    return call(_finite(_logits_of(p, True)) if mark_of(p) else p, *args, **kwargs)


def _finite(odds: Array) -> Array:
    """A probability of 0 or 1 gets the limit that `binary_cross_entropy` puts on a logarithm."""
    return where(odds == np.inf, 100, where(odds == -np.inf, -100, odds))


def _on_arrays(rule: _Call, call: _Call, /, *args: Any, **kwargs: Any) -> Any:
    return rule(call, *(args if rule is _joining else map(stacked, args)), **kwargs)


_RULES: dict[_Call, list[Any]] = {
    _moving: [
        clone,
        converted,
        stop_gradient,
        indexing._getitem_of_any,
        indexing.take_along_axis,
        shape._repeat,
        shape.roll,
    ],
    partial(_rearranging, _pick_origins): [indexing._pick],
    partial(_rearranging, _take_origins): [indexing.take],
    partial(_rearranging, _diagonal_origins): [matrices.diagonal],
    partial(_rearranging, _unfold_origins): [shape.unfold],
    _selecting: [
        *(clip, elementwise.abs, activate.relu, activate.leaky_relu, create.tril, create.triu),
        *(sort.sort, sort.topk, recurrent.cummax, recurrent.cummin),
        *(pool.max_pool1d, pool.max_pool2d, pool.max_pool3d),
    ],
    partial(_mixing, slice(1)): [
        *(elementwise.negative, elementwise.floor, elementwise.ceil, elementwise.round),
        *(bits.round_float8, activate._drop, shape._pad, sort.top_k, sample.grid_sample),
        *(pool.avg_pool1d, pool.avg_pool2d, pool.avg_pool3d, recurrent.cumsum, recurrent.cumprod),
    ],
    partial(_mixing, slice(None)): [
        scatter.scatter_add,
        scatter.scatter_reduce,
        contract.embedding,
    ],
    partial(_contracting, _einsum_labels): [einsum.einsum],
    partial(_contracting, _matmul_labels): [contract.matmul],
    partial(_contracting, _dot_labels): [contract.dot],
    partial(_contracting, _outer_labels): [contract.outer],
    _linear: [contract.linear],
    _joining: [shape.concat, shape.stack],
    _altering: [
        elementwise.add,
        elementwise.subtract,
        elementwise.multiply,
        elementwise.divide,
        elementwise._raise_to,
        elementwise.sqrt,
        elementwise.maximum,
        elementwise.minimum,
    ],
    _reducing: [reduce.sum, reduce.mean, reduce.prod, reduce.max, reduce.min],
    _choosing: [where],
    _of_classes: [loss.cross_entropy, loss.nll_loss],
    _focal: [loss.focal_loss],
    _binary: [loss.binary_cross_entropy],
    _binary_of_logits: [loss.binary_cross_entropy_with_logits],
}
for _rule, _ops in _RULES.items():
    for _op in _ops:
        _op.on_probabilities = partial(_on_arrays, _rule, _op._plain_call)
METHODS.update(probabilities=probabilities)
