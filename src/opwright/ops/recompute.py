"""Trading time for memory: functions that the backward pass runs again."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from opwright.errors import ArgumentError, ShapeError, TraceError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import filled, leaves, map_leaves
from opwright.frontend.tracing.bodies import Body
from opwright.frontend.tracing.results import Result
from opwright.frontend.tracing.trace import active, node_of, wrap
from opwright.frontend.transforms.staging import run_loop
from opwright.ir import build, dtypes, ops
from opwright.ir.node import Node, apply, const, where
from opwright.ops.checks import at_least, one_axis
from opwright.ops.scan import TracedStep
from opwright.ops.shape import concat
from opwright.runtime.array_libraries import library_of

Function = Callable[..., Any]
Axes = int | Sequence[int | None]


class _Recomputed:
    """Stands in for a function or a module, also as a method and in a deep copy."""

    _followed = ("__wrapped__",)

    def __init__(self, name: str, how: Function, fn: Function) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._name, self._how, self.__wrapped__ = name, how, fn

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_loop(self._name, self._how, self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def checkpoint(fn: Function) -> Function:
    """`fn`, keeping only its inputs for the backward pass, which runs it again.

    Random draws come out the same the second time, and its writes to tensors happen once.
    """
    return _Recomputed("checkpoint", _once, fn)


def chunked(fn: Function, *, axis: Axes = 0, size: int, cpu_only: bool = False) -> Function:
    """`fn`, run on slices of `size` along `axis`, and run again on each in the backward pass.

    Every positional array is sliced, and the results are joined. With one axis for each argument,
    those whose axis is None go in whole, as keyword arguments do, and results join on the first.
    With `cpu_only`, the slices are just for a CPU's caches, and a GPU takes the arrays whole.
    """
    size = at_least("chunked", "size", size, 1)
    how = _in_chunks_on_cpu if cpu_only else _in_chunks
    return _Recomputed("chunked", functools.partial(how, axis, size), fn)


def _in_chunks_on_cpu(axis: Axes, size: int, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Both are traced, inside a checkpoint so that nothing of either is saved."""

    def chosen(whole: Node, sliced: Node) -> Array:
        flag = Node(ops.ALIAS, (const(False, dtypes.boolean),), (), dtypes.boolean, ops.ON_GRID)
        return wrap(where(build.broadcast(flag, whole.shape), whole, sliced))

    def given(order: int) -> tuple[Any, Any]:
        """Gradients flow back from the chosen formula alone."""

        def one(x: Any) -> Any:
            if not library_of(x) or not (node := node_of(x)).is_inexact:
                return x
            return chosen(*(node, apply(ops.STOP_GRADIENT, node))[::order])

        return map_leaves(one, args), map_leaves(one, kwargs)

    def both() -> Any:
        (first, named), (second, others) = given(1), given(-1)
        whole = Result(active(), fn(*first, **named))
        sliced = Result(active(), _in_chunks(axis, size, fn, *second, **others))
        return whole.fill(list(map(chosen, whole.nodes, sliced.nodes)), active().found)

    return _once(both)


def _once(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    trace = active()
    body = Body(trace)
    with body.tracing():
        result = Result(trace, fn(*args, **kwargs))
    written = list(body.scope.written.values())
    if any(target._is_leaf_with_grad for target, _ in written):
        raise TraceError("A checkpointed function cannot update a leaf that requires a gradient.")
    outputs = body.once([*result.nodes, *(target._node for target, _ in written)])
    for (target, before), after in zip(written, outputs[len(result.nodes) :], strict=True):
        target._node = before
        trace.rebind(target, after)
    return result.fill([wrap(y) for y in outputs[: len(result.nodes)]], trace.found)


def _in_chunks(axis: Axes, size: int, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    call = _SlicedCall(functools.partial(fn, **kwargs), args, axis)
    count, rest = divmod(call.length, size)
    pieces = []
    if count:
        blocks = [x[: count * size].reshape(count, size, *x.shape[1:]) for x in call.arrays]
        _, ys = TracedStep("chunked", lambda _, xs: (None, call(xs)), None, blocks).repeat()
        pieces.append([y.reshape(count * size, *y.shape[2:]) for y in ys])
    if rest or not count:
        pieces.append(_once(call, [x[count * size :] for x in call.arrays]))
    joined = (node_of(concat(parts)) for parts in zip(*pieces, strict=True))
    moved = [wrap(build.move_axis(y, 0, call.axis % y.ndim)) for y in joined]
    return call.result.fill(moved, active().found)


class _SlicedCall:
    """A call whose sliced arguments and results have that axis moved to the front."""

    def __init__(self, fn: Function, args: Sequence[Any], axis: Axes) -> None:
        each = list(axis) if isinstance(axis, Sequence) else [axis] * len(args)
        if len(each) != len(args):
            raise ArgumentError(f"chunked got {len(each)} axes for {len(args)} arguments.")
        self._fn, self._args, self._leaves = fn, args, leaves(args)
        asked = [n for arg, n in zip(args, each, strict=True) for _ in leaves(arg)]
        cut = {m: n for m, n in enumerate(asked) if n is not None and library_of(self._leaves[m])}
        nodes = {m: node_of(self._leaves[m]) for m in cut}
        self._axes = {m: one_axis("chunked", n, nodes[m].shape) for m, n in cut.items()}
        self.arrays = [wrap(build.move_axis(nodes[m], n, 0)) for m, n in self._axes.items()]
        if len({len(x) for x in self.arrays}) != 1:
            raise ShapeError(
                f"chunked needs arrays of one length on axis {axis}, but got the shapes "
                f"{[x.shape for x in nodes.values()]}. Pass a weight by keyword, or give None as "
                "its axis."
            )
        self.length, self.axis = len(self.arrays[0]), next(iter(cut.values()))

    def __call__(self, parts: Sequence[Tensor]) -> Any:
        given = list(self._leaves)
        for (position, axis), part in zip(self._axes.items(), parts, strict=True):
            given[position] = wrap(build.move_axis(node_of(part), 0, axis))
        self.result = Result(active(), self._fn(*filled(self._args, given)))
        return [self._rows_first(y, len(parts[0])) for y in self.result.nodes]

    def _rows_first(self, y: Node, rows: int) -> Tensor:
        if not -y.ndim <= self.axis < y.ndim or y.shape[self.axis] != rows:
            raise ShapeError(
                f"chunked joins its results on axis {self.axis}, but a slice of {rows} gave the "
                f'shape {y.shape}. Return a value for each row, as reduction="none" does, and '
                "reduce afterwards."
            )
        return wrap(build.move_axis(y, self.axis % y.ndim, 0))
