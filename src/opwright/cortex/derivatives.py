"""Derivatives of values that are already computed, read from the library's tape or trace."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import opwright as ow
from opwright.cortex.history import demand_independence
from opwright.cortex.native import Builtin, Native
from opwright.cortex.values import DENSE, kind_of, leaves_of, mapped
from opwright.errors import DTypeError, GradientError, ShapeError
from opwright.frontend.tensor import tape
from opwright.frontend.tensor.trees import filled
from opwright.frontend.tracing import views
from opwright.frontend.tracing.state import StatefulTrace
from opwright.frontend.transforms.linearised import Linearised, _InTrace, _OnTape
from opwright.ir import dtypes, ops
from opwright.runtime.context import current


class _AfterTheFact(_OnTape):
    """Its results stay on the tape, so that they can be differentiated in their turn."""

    def __init__(self, variables: list[ow.Tensor], value: ow.Tensor) -> None:
        Linearised.__init__(self, variables, value)
        self._starts = [tape.edge_of(value)]
        self._targets = [edge for x in variables if (edge := tape.edge_of(x))]


def _output(name: str, y: Any) -> ow.Tensor:
    if not isinstance(y, DENSE) or dtypes.kind(y.dtype) != "f":
        got = f"a tensor of {y.dtype}" if isinstance(y, DENSE) else kind_of(y)
        raise DTypeError(f"{name} differentiates a tensor of floats, not {got}.")
    result: ow.Tensor = y.eval()
    if not (current.records_gradients or result.requires_grad):
        raise GradientError(f"{name} has nothing to follow, since no_grad records no history.")
    return result


def _variables(name: str, x: Any) -> list[ow.Tensor]:
    for tensor in (found := leaves_of(x)):
        if not isinstance(tensor, ow.Tensor):
            got = "a lazy one" if isinstance(tensor, DENSE) else kind_of(tensor)
            raise DTypeError(f"{name} differentiates with respect to tensors, not {got}.")
        if not tensor.requires_grad:
            raise GradientError(f"{name} needs a tensor that was made with requires_grad: true.")
        if any(step.op is ops.BROADCAST for step in tensor._steps):
            raise GradientError(f"{name} cannot vary a broadcast tensor. Use a .clone[] of it.")
    return found


def _derived(
    y: ow.Tensor, xs: list[ow.Tensor], take: Callable[[Linearised], list[ow.Tensor]]
) -> list[ow.Tensor]:
    """By the base of each of `xs`, since that is where the gradient of a view goes."""
    bases = [x if x._base is None else x._base for x in xs]
    if isinstance(current.trace, StatefulTrace):
        demand_independence(current.trace, y, bases)
    if current.trace:
        return take(_InTrace(current.trace, bases, y))
    if all(base._is_leaf_with_grad for base in bases):
        return take(_AfterTheFact(bases, y))
    # The tape stops at a target, and would lose what flows through it to another.
    return [take(_AfterTheFact([base], y))[0] for base in bases]


def _seen_as(x: ow.Tensor, of_base: ow.Tensor) -> ow.Tensor:
    if x._base is None:
        return of_base
    return views.view(
        of_base, lambda node: reduce(lambda y, step: step.with_inputs([y]), x._steps, node)
    ).clone()


def _gradients(y: ow.Tensor, xs: list[ow.Tensor]) -> list[ow.Tensor]:
    seed = ow.ones(y.shape, y.dtype, "cpu" if current.trace else y.device)
    found = _derived(y, xs, lambda linear: linear.pull([seed]))
    return list(map(_seen_as, xs, found))


def _jacobian(y: ow.Tensor, x: ow.Tensor) -> ow.Tensor:
    (block,) = _derived(y, [x], lambda linear: linear.jacobians(0))
    if x._base is None:
        return block
    rows = block.reshape(y.size, *x._base.shape)
    stacked: ow.Tensor = ow.stack([_seen_as(x, row) for row in rows])
    return stacked.reshape(y.shape + x.shape)


def gradient(y: Any, x: Any) -> Any:
    y = _output("∇", y)
    if y.size != 1:
        raise ShapeError(f"∇ needs a single number, not shape {y.shape}. Sum it, or use jacobian.")
    return filled(x, _gradients(y, _variables("∇", x)))


def partial(y: Any, x: Any) -> Any:
    y = _output("∂", y)
    if y.size == 1:
        return filled(x, _gradients(y, _variables("∂", x)))

    def by(one: ow.Tensor) -> Any:
        if one.size == 1:
            return _jacobian(y, one).reshape(y.shape)
        if one.shape != y.shape:
            raise ShapeError(
                f"∂ needs a single number or equal shapes, not {y.shape} and {one.shape}. "
                "Use jacobian."
            )
        return _jacobian(y, one).reshape(-1)[:: y.size + 1].reshape(y.shape).clone()

    return filled(x, map(by, _variables("∂", x)))


def jacobian(y: Any, x: Any) -> Any:
    y = _output("jacobian", y)
    return filled(x, (_jacobian(y, one) for one in _variables("jacobian", x)))


def hessian(y: Any, x: Any) -> Any:
    return mapped(lambda first: jacobian(first, x), jacobian(_output("hessian", y), x))


def _of_values_or_functions(name: str, of_values: Callable[[Any, Any], Any]) -> Builtin:
    of_functions = Native(name, getattr(ow, name))

    def derivative(y: Any, x: Any = None, *, argnums: Any = 0.0) -> Any:
        if not callable(y):
            return of_values(y, x)
        return of_functions.invoke([y, argnums if x is None else x], {})

    return Builtin(name, derivative)


DERIVATIVES: dict[str, Builtin] = {
    **dict.fromkeys(["∇", "grad"], _of_values_or_functions("grad", gradient)),
    **dict.fromkeys(["∂", "partial"], Builtin("partial", partial)),
    "jacobian": _of_values_or_functions("jacobian", jacobian),
    "hessian": _of_values_or_functions("hessian", hessian),
}
