"""A PyTorch function as a primitive."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from opwright.bridges.torch.aten.capture import Capture, line_of
from opwright.bridges.torch.aten.fakes import NeedsValuesError
from opwright.bridges.torch.eager import TORCH, autograd, stubs
from opwright.errors import DTypeError, UnfusableError, abridged, caller
from opwright.extras import extra
from opwright.frontend.tensor.trees import leaves
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.families import Symbols
from opwright.frontend.tracing.outside.watch import Cause
from opwright.frontend.tracing.primitive import Primitive
from opwright.frontend.tracing.shortcuts import Shortcut
from opwright.frontend.tracing.trace import Trace
from opwright.frontend.tracing.traced import OverlapError, Traced
from opwright.frontend.tracing.watched import StandInError, Watched
from opwright.ir.graph import ordered
from opwright.ir.node import Node, Shape
from opwright.ir.strides import Strides, strides_like
from opwright.runtime.array_libraries import library_of

_ANY_SHAPE = tuple(range(1_000_003, 1_000_003 + 64))
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_NEW_SIZES = 8
"""If more in a row need a trace of their own, a size is traced only once it has come often."""


class _TraceFailedError(UnfusableError):
    """The fault may be the code's own, which only running it can tell."""

    needs_caller = True


class _Repeat(NamedTuple):
    """A call that has come twice running. PyTorch's own test tells its like sooner than sorting."""

    matches: Callable[..., bool]
    are_bare: list[bool]
    key: Hashable

    def fits(self, args: tuple[Any, ...]) -> bool:
        is_alike = len(args) == len(self.are_bare) and self.matches(*args)
        return is_alike and [not vars(x) for x in args] == self.are_bare


class Translated(Primitive):
    _last: _Repeat | None = None
    _last_key: Hashable = None

    def __init__(
        self, function: Callable[..., Any], fullgraph: bool = False, is_from_dynamo: bool = False
    ) -> None:
        if not callable(function):
            kind = type(function).__name__
            raise DTypeError(f"from_torch needs a function or a module, not {kind}.")
        super().__init__(function)
        self.fullgraph, self._is_from_dynamo = fullgraph, is_from_dynamo
        self._new_in_a_row = 0
        self.for_dynamo: Callable[[], Callable[..., Any]] = lambda: self.function
        # PyTorch code may do anything with a Python float, so it cannot be given a tensor.
        self.signature.floats_are_tensors, self.signature.is_watched = False, True
        self.signature.guards_ints = is_from_dynamo

    @property
    def is_pytorch_code(self) -> bool:  # type: ignore[override]
        return self._gradient is None

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"fullgraph": self.fullgraph}

    def sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Any = None) -> Arguments:
        """PyTorch's own ops ask about strides and gradients, so a trace holds for those."""
        is_usual = not (kwargs or flags or _is_transformed())
        if is_usual and (last := self._last) and last.fits(args):
            return Arguments.of_arrays(self.signature, args, TORCH, last.key)
        call = super().sorted(args, kwargs, flags)
        strides: Sequence[Any] = (
            [(x.stride(), type(x), not vars(x), x.device) for x in call.values]
            if self._is_on_torch(call)
            else ()
        )
        call.key = (*call.key, tuple(strides), flags[0] if flags else _tracked(call))
        if is_usual and args and all(type(x) in _PLAIN for x in args):
            matches = stubs.matcher(args) if call.key == self._last_key else None
            self._last = matches and _Repeat(matches, [not vars(x) for x in args], call.key)
            self._last_key = call.key
        return call

    def _shortcut(self, traced: Traced, call: Arguments) -> Shortcut | None:
        """For a repeat that is one operation, on the arguments and on what the code captures."""
        repeat, signature, captures = self._last, self.signature, traced.captures
        has_more = traced.stages or traced.draws or traced.device or traced.deferred
        if has_more or traced.written or not (repeat and repeat.key == call.key and traced.guard):
            return None
        if call.kwargs or not all(type(x) in _PLAIN for x in call.values):
            return None
        if not (stub := autograd.stub(traced.operation, call.values)):
            return None
        guard, reads_call, fill = traced.guard.check, traced.guard.reads_call, traced.result.fill

        def shortcut(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if kwargs or not repeat.fits(args) or _is_transformed():
                return None
            again = Arguments.of_arrays(signature, args, TORCH, repeat.key) if reads_call else None
            if (found := guard(again)) is None:
                return None
            outputs = stub(*args, *map(found.__getitem__, captures))
            return None if outputs is None else fill(outputs, found)

        return shortcut

    def _outline(self, call: Arguments) -> Hashable:
        key: Any = call.key
        *_, layouts, flags = key
        general = (
            (_order(x.shape, strides), *rest)
            for x, (strides, *rest) in zip(call.values, layouts, strict=False)
        )
        return call.outline(), *general, flags

    def _is_on_torch(self, call: Arguments) -> bool:
        return call.libraries.count(TORCH) == len(call.libraries)

    def _new_trace(self, call: Arguments, closed: bool, symbols: Symbols | None) -> Trace:
        trace = super()._new_trace(call, closed, symbols)
        if isinstance(flags := call.key[-1], tuple):
            trace.untracked = {x for x, flag in zip(trace.inputs, flags, strict=False) if not flag}
        if self._is_on_torch(call) and not (closed or self._gradient):
            trace.runs_on_torch, trace.hands_over = TORCH, not self.fullgraph
        return trace

    def _runs_eagerly(self, call: Arguments) -> bool:
        return self._is_on_torch(call) and not (self._gradient or self.fullgraph)

    def _called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        capture = Capture()
        result = capture.run(self.function, args, kwargs)
        if capture.calls.variables:
            _require_independence(capture.trace, capture.calls.variables)
        return result

    # When no trace can be made

    def _sorting_failed(self, error: DTypeError, args: Any, kwargs: Any) -> Any:
        """Such as a sparse tensor, or a dtype that we lack."""
        if (
            self.fullgraph
            or self._gradient
            or any(library_of(x) not in (None, TORCH) for x in leaves((args, kwargs)))
        ):
            raise error
        result = self.function(*args, **kwargs)
        self.warn_once(
            "runs unfused",
            Cause(f"cannot take its arguments ({error.message.rstrip('.')})", caller()),
        )
        return result

    def _trace(
        self,
        call: Arguments,
        closed: bool,
        watched: Watched,
        operation_for: Any,
        may_retry: bool = True,
    ) -> Any:
        self._new_in_a_row += 1
        try:
            return super()._trace(call, closed, watched, operation_for, may_retry)
        except (UnfusableError, StandInError):
            raise
        except Exception as error:
            if closed or watched.snapshot.has_lent or not self._runs_eagerly(call):
                raise
            text = getattr(error, "message", None) or f"{type(error).__name__}: {error}"
            cause = f"cannot be traced ({abridged(text.partition(chr(10))[0].rstrip('.'))})"
            raise _TraceFailedError(self.signature.name, cause, line_of(error)) from error

    def _run_sorted(self, call: Arguments, closed: bool) -> Any:
        key, failure = self._key(call, closed), None
        may_pause = self._is_from_dynamo and not self.fullgraph
        if may_pause and self._new_in_a_row > _MOST_NEW_SIZES and key not in self._traces:
            self._variants(key, call).pause(Cause("gets new sizes on every call", caller()))
        try:
            traces = self._new_in_a_row
            if bound := self.bound(call, closed=closed):
                self._new_in_a_row *= self._new_in_a_row > traces
                return self._run_bound(*bound, call, closed)
        except (NeedsValuesError, OverlapError, _TraceFailedError) as error:
            if closed or not self._runs_eagerly(call):
                raise
            failure = Cause(error.cause, error.origin)
            breaks_graph = isinstance(error, NeedsValuesError) and not self._is_from_dynamo
        variants = self._variants(key, call)
        if failure:
            variants.is_served_otherwise = breaks_graph and not _is_transformed()
        function = self._by_dynamo() if variants.is_served_otherwise else self.function
        result = function(*call.args, **call.kwargs)
        if failure:
            variants.pause(failure)
            if not variants.is_served_otherwise:
                self._warn(variants, call, runs_eagerly=True)
        return result

    def _by_dynamo(self) -> Callable[..., Any]:
        """Dynamo breaks the code into graphs, each of which comes back here."""
        function = self.for_dynamo()
        if self._dynamo is None or self._dynamo[0] != function:
            backend = extra("opwright.bridges.torch.backend", "torch").compile_graph
            # A frame on which Dynamo itself fails then runs in PyTorch, with a warning in its log.
            lenient = torch._dynamo.config.patch(suppress_errors=True)
            self._dynamo = function, lenient(torch.compile(function, backend=backend))
        return self._dynamo[1]

    _dynamo: tuple[Any, Callable[..., Any]] | None = None


def _order(shape: Shape, strides: Strides) -> Strides:
    """The same for strides that differ only as the lengths do."""
    return strides_like(shape, strides, _ANY_SHAPE[: len(shape)])


def _is_transformed() -> bool:
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def _tracked(call: Arguments) -> tuple[bool, ...] | None:
    """None if a derivative may be taken that `requires_grad` does not show."""
    if _is_transformed():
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
        is_computed = x._edge if hasattr(x, "_edge") else getattr(x, "grad_fn", None)
        if any(m != n and (is_computed or x is values[m]) for m in variables):
            return True
    return False
