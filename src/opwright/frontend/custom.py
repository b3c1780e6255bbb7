"""A gradient that the user wrote, in the place of the derived one."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from opwright.errors import GradientError, ShapeError, TraceError
from opwright.frontend.tensor import Tensor, traced
from opwright.frontend.trace import Result, Trace, active
from opwright.frontend.trees import leaves, map_leaves, static_key
from opwright.ir import build, ops
from opwright.ir.graph import ordered
from opwright.ir.node import Node, cast


class _Slot:
    """Where a tensor stood among the arguments."""

    def __init__(self, position: int, weak: bool) -> None:
        self.position, self.weak = position, weak


class CustomGradient:
    """One call of a primitive. The rule is traced on demand, so it may call the primitive."""

    def __init__(self, name: str, rule: Callable[..., Any], call: inspect.BoundArguments) -> None:
        self.name, self.rule = name, rule
        self.arguments: list[Node] = []
        call.apply_defaults()
        self._args, self._kwargs = map_leaves(self._take, (call.args, call.kwargs))

    def _take(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        self.arguments.append(active().read(leaf))
        return _Slot(len(self.arguments) - 1, leaf._weak)

    def __repr__(self) -> str:
        """Equal for calls with the same gradient, as a graph's hash needs."""
        fixed = map_leaves(
            lambda x: x.position if type(x) is _Slot else static_key(x, self.name),
            (self._args, self._kwargs),
        )
        return f"{id(self.rule)}{fixed!r}"

    def attach(self, returned: Any) -> Any:
        trace = active()
        self._result = Result(trace, returned)
        own = set(self.arguments)
        sources = ordered(self._result.nodes, stop=own)
        if any(x.op is ops.INPUT and x.is_inexact and x not in own for x in sources):
            raise TraceError(
                f"{self.name} has a gradient of its own, which cannot reach the tensor that it "
                "uses from outside. Pass that tensor as an argument."
            )
        results = build.custom(self._result.nodes, self.arguments, self)
        return self._result.fill([trace.wrap(node) for node in results])

    def __call__(
        self, cotangents: Sequence[Node], results: Sequence[Node], arguments: Sequence[Node]
    ) -> list[Node | None]:
        trace = Trace(f"the gradient of {self.name}")
        given = [self._result.fill([traced(trace, x) for x in xs]) for xs in (cotangents, results)]
        args, kwargs = map_leaves(
            lambda x: traced(trace, arguments[x.position], weak=x.weak) if type(x) is _Slot else x,
            (self._args, self._kwargs),
        )
        returned = trace.run(self.rule, (*given, *args), kwargs, gradients=True)
        if trace.draws:
            raise TraceError(
                f"The gradient of {self.name} cannot draw random numbers without a key."
            )
        found: list[Node | None] = [None] * len(arguments)
        for slot, gradient in self._paired(returned.fill(returned.nodes)):
            argument = arguments[slot.position]
            if slot.weak and isinstance(gradient, Node):
                gradient = build.reshape(build.reduce(gradient, ops.ADD, range(gradient.ndim)), ())
            if not isinstance(gradient, Node) or gradient.shape != argument.shape:
                got = gradient.shape if isinstance(gradient, Node) else repr(gradient)
                raise ShapeError(
                    f"The gradient of {self.name} gave {got} for an argument of shape "
                    f"{argument.shape}. Sum over the axes that were broadcast, or give None."
                )
            found[slot.position] = cast(gradient, argument.dtype)
        return found

    def _paired(self, gradients: Any) -> list[tuple[_Slot, Any]]:
        """There is a gradient for each positional argument, or for each that holds arrays."""
        arrays = [x for x in self._args if any(type(y) is _Slot and not y.weak for y in leaves(x))]
        gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
        owners = arrays if len(gradients) == len(arrays) else self._args
        given = zip(owners, gradients, strict=False)
        pairs = [(leaves(x), leaves(g)) for x, g in given if g is not None]
        if len(gradients) != len(owners) or any(len(xs) != len(gs) for xs, gs in pairs):
            raise GradientError(
                f"The gradient of {self.name} must give one result for each of its {len(arrays)} "
                f"array arguments, but gave {len(gradients)}."
            )
        flat = (pair for xs, gs in pairs for pair in zip(xs, gs, strict=True))
        return [(x, g) for x, g in flat if type(x) is _Slot and g is not None]
