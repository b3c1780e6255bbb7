"""`scan`: a step that is traced once, and repeated by a native loop."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright.errors import DTypeError, ShapeError, TraceError
from opwright.frontend.tensor.probabilities import carried
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import arranged_as, outline, present, refilled
from opwright.frontend.tracing.bodies import Body
from opwright.frontend.tracing.trace import Stream, active, node_of, wrap
from opwright.frontend.transforms.staging import run_loop
from opwright.ir import build, dtypes
from opwright.ir.dtypes import default_dtype
from opwright.ir.loops import Carry
from opwright.ir.node import Node, cast
from opwright.ops.checks import at_least, one_axis
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import recordable
from opwright.runtime.generator import scrambled

Step = Callable[[Any, Any], tuple[Any, Any]]


@recordable
def scan(
    step: Step,
    carry: Any,
    xs: Any,
    *,
    axis: int = 0,
    reverse: bool = False,
    checkpoint_every: int | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each slice `x` of `xs` along `axis`, as a native loop.

    Returns the last carry, and the `y`s stacked along `axis`. Each may be a tree of arrays. The
    backward pass needs every carry; with `checkpoint_every=n` it keeps every n-th and recomputes.
    """
    if checkpoint_every is not None:
        checkpoint_every = at_least("scan", "checkpoint_every", checkpoint_every, 1)
    return run_loop("scan", _scan, step, (carry, xs, axis, reverse, checkpoint_every), {})  # type: ignore[no-any-return]


def _scan(step: Step, carry: Any, xs: Any, axis: int, reverse: bool, block: int | None) -> Any:
    given = _arrays(xs)
    sequences = [build.move_axis(_definite(x), one_axis("scan", axis, x.shape), 0) for x in given]
    if len({x.shape[0] for x in sequences}) != 1:
        shapes = [x.shape for x in given]
        raise ShapeError(f"scan needs arrays of one length on axis {axis}, but got {shapes}.")
    last, ys = TracedStep("scan", step, carry, _refilled(xs, sequences)).repeat(
        reverse=reverse, block=block
    )
    stacked = [with_steps_at(node_of(y), axis) for y in _arrays(ys)]
    return last, _refilled(ys, stacked)


def with_steps_at(stacked: Node, axis: int) -> Node:
    """A value with too few axes for `axis`, such as a single number, gets the nearest one."""
    rank = stacked.ndim
    return build.move_axis(stacked, 0, min(max(axis, -rank), rank - 1) % rank)


def _arrays(tree: Any) -> list[Tensor]:
    return [active().adopt(leaf) for leaf in present(tree)]


def _refilled(tree: Any, nodes: Sequence[Node]) -> Any:
    """Each new tensor keeps the mark of probabilities that the old one has."""
    return refilled(tree, map(carried, present(tree), map(wrap, nodes)))


def _definite(x: Tensor) -> Node:
    node = node_of(x)
    return cast(node, default_dtype(x.dtype)) if x._weak and node.is_inexact else node


class TracedStep:
    """A step over the first axis of `xs`."""

    def __init__(self, op: str, step: Step, carry: Any, xs: Any) -> None:
        self.op, self.carry, self.length = op, carry, _arrays(xs)[0].shape[0]
        trace, starts = active(), _arrays(carry)
        given = present(carry)
        numbers = {n for n, x in enumerate(given) if not library_of(x) or starts[n]._weak}
        effects, self.firsts = list(trace.effects), list(map(node_of, starts))
        if numbers:
            # A Python number takes the dtype of what it meets, which only the step can tell.
            self._trace(step, xs, numbers)
            for n in numbers:
                met = self.following[n].dtype
                holds_it = dtypes.category(met) >= dtypes.category(starts[n].dtype)
                self.firsts[n] = cast(self.firsts[n], met) if holds_it else _definite(starts[n])
            trace.effects[:] = effects
        self._trace(step, xs, set())
        for x, y in zip(self.firsts, self.following, strict=True):
            if (x.shape, x.dtype) != (y.shape, y.dtype):
                raise (ShapeError if x.shape != y.shape else DTypeError)(
                    f"The step of {op} must keep its carry's shape and dtype, but turns {x.dtype} "
                    f"{x.shape} into {y.dtype} {y.shape}."
                )

    def _trace(self, step: Step, xs: Any, numbers: set[int]) -> None:
        trace, sequences = active(), list(map(node_of, _arrays(xs)))
        self.body = body = Body(trace)
        self.variables = [body.variable(x.shape, x.dtype) for x in self.firsts]
        self.stream = Stream(body.variable((), dtypes.uint64))
        with body.tracing(), trace.drawing_from(self.stream):
            carry = _refilled(self.carry, self.variables)
            for n, x in enumerate(_arrays(carry)):
                x._weak = n in numbers
            slices = _refilled(xs, list(map(body.slice_of, sequences)))
            self.last, self.y = self._checked(step(carry, slices))
            pairs = enumerate(zip(_arrays(self.last), self.firsts, strict=True))
            self.following = [
                cast(node_of(y), x.dtype)
                if y._weak and x.is_inexact and n not in numbers
                else _definite(y)
                for n, (y, x) in pairs
            ]
            self.stacked = list(map(_definite, _arrays(self.y)))

    def _checked(self, returned: Any) -> tuple[Any, Any]:
        if self.body.scope.written:
            raise TraceError(
                f"The function that {self.op} repeats cannot change a tensor from outside. Return "
                "the new value instead."
            )
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise DTypeError(f"The step of {self.op} must return (carry, y), where y may be None.")
        following = arranged_as(self.carry, returned[0])
        if outline(following) != outline(self.carry):
            raise ShapeError(
                f"The step of {self.op} got a carry like {outline(self.carry)}, but returned one "
                f"like {outline(following)}."
            )
        return following, returned[1]

    def repeat(self, *, reverse: bool = False, block: int | None = None) -> tuple[Any, Any]:
        if self.stream.draws:
            base = build.broadcast(scrambled(active().random_key()), (self.length,))
            steps = cast(build.iota(self.length), dtypes.uint64)
            self.body.sliced[self.stream.first] = scrambled(base + steps)
        carries = list(map(Carry, self.variables, self.firsts, self.following))
        results = self.body.repeat(self.length, carries, self.stacked, reverse=reverse, block=block)
        return _refilled(self.last, results), _refilled(self.y, results[len(carries) :])
