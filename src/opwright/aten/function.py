"""A PyTorch function as a primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opwright.aten.capture import Capture
from opwright.errors import DTypeError, UnfusableError
from opwright.frontend.arguments import Arguments
from opwright.frontend.primitive import Primitive
from opwright.frontend.trace import Trace
from opwright.ir.graph import ordered
from opwright.ir.node import Node


class Translated(Primitive):
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            kind = type(function).__name__
            raise DTypeError(f"from_torch needs a function or a module, not {kind}.")
        super().__init__(function)
        # PyTorch code may do anything with a Python float, so it cannot be given a tensor.
        self.signature.floats_are_tensors, self.signature.is_watched = False, True

    @property
    def is_pytorch_code(self) -> bool:  # type: ignore[override]
        return self._gradient is None

    def sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Any = None) -> Arguments:
        """PyTorch's own ops ask which tensors require a gradient, so a trace holds for those."""
        call = super().sorted(args, kwargs, flags)
        call.key += (flags[0] if flags else _tracked(call),)
        return call

    def _new_trace(self, call: Arguments, closed: bool) -> Trace:
        trace = super()._new_trace(call, closed)
        if isinstance(flags := call.key[-1], tuple):
            trace.untracked = {x for x, flag in zip(trace.inputs, flags, strict=False) if not flag}
        return trace

    def _runs_eagerly(self, call: Arguments) -> bool:
        is_torch = all(isinstance(x, torch.Tensor) for x in call.values)
        return is_torch and self._gradient is None

    def _called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        capture = Capture()
        result = capture.run(self.function, args, kwargs)
        if capture.calls.variables:
            _require_independence(capture.trace, capture.calls.variables)
        return result


def _tracked(call: Arguments) -> tuple[bool, ...] | None:
    """None if a derivative may be taken that `requires_grad` does not show."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return None
    is_torch = all(isinstance(x, torch.Tensor) for x in call.values)
    return tuple([x.requires_grad for x in call.values]) if is_torch else None


def _require_independence(trace: Trace, variables: Sequence[Node]) -> None:
    """A gradient by one input would miss whatever the caller has computed from it for another."""
    if trace.watch is None or trace.is_closed:
        return
    guard, count = trace.watch.snapshot.guard, len(trace.arguments)
    sources = set(ordered(variables))
    given = [*trace.inputs[:count], *(x.node for x in trace.captures)]
    chosen = [n for n, x in enumerate(given) if x in sources]
    if _may_be_related(
        chosen, [*trace.given_values, *(trace.found[x.position] for x in trace.captures)]
    ):
        raise UnfusableError(trace.name, "takes a gradient through tensors computed outside it")
    captured = "".join(f", {guard.exported(x.position)}" for x in trace.captures)
    guard.refuse(guard.call(_may_be_related, guard.constant(chosen), f"[*call.values{captured}]"))


def _may_be_related(variables: list[int], values: list[Any]) -> bool:
    for n, x in enumerate(values):
        is_computed = getattr(x, "grad_fn", None) or getattr(x, "_edge", None)
        if any(m != n and (is_computed or x is values[m]) for m in variables):
            return True
    return False
