"""Operations in PyTorch's autograd, and under `torch.func`."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from opwright.bridges.torch.eager import compiling, memory, portable, routes, stubs
from opwright.bridges.torch.eager.frames import unread
from opwright.errors import GradientError, Origin, TraceError, caller
from opwright.ir import ops
from opwright.ir.dtypes import uint64
from opwright.ir.loops import all_nodes
from opwright.runtime import derived
from opwright.runtime.array_libraries import Stub
from opwright.runtime.context import current, setting
from opwright.runtime.derived import Tangent
from opwright.runtime.operation import Differentiable, Operation
from opwright.targets.recording import Recording, observed_by, observer

Tensors = Sequence[torch.Tensor]

_PROBE = "telemetry_probe"
_NOTHING = nullcontext()
_functorch = torch._C._functorch
_CALLS_FOR_A_STUB = 64
"""The second call makes one. Later ones that it does not serve replace it only now and then."""
_forward_ad = torch.autograd.forward_ad
_is_grad_enabled = torch.is_grad_enabled
_modes = torch._C._len_torch_dispatch_stack
"""Tensors that match can still meet a tracer's mode, or that of fake tensors."""
_is_profiling = torch._C._autograd._profiler_enabled


def call(operation: Operation, tensors: Tensors) -> Tensors:
    if current.portable or current.debugging:
        return _call(operation, tensors)
    if (quick := operation.stub) and (outputs := quick(*tensors)) is not None:
        return outputs  # type: ignore[no-any-return]
    outputs = _call(operation, tensors)
    operation.calls += 1
    if operation.calls % _CALLS_FOR_A_STUB == 2:
        operation.stub = stub(operation, tensors) or quick
    return outputs


def stub(operation: Operation, tensors: Tensors) -> Stub | None:
    """What `_call` comes to for ordinary tensors like these, when nothing is watching."""
    is_special = _is_transformed() or _is_being_recorded(tensors) or not current.records_gradients
    if is_special or not tensors:
        return None
    wanted = tuple([x.requires_grad for x in tensors])
    may_be_tracked, count = any(wanted), len(operation.outputs)
    split = operation.differentiable(wanted) if may_be_tracked and _is_grad_enabled() else None
    run = stubs.runner(split.forward if split else operation, tensors)
    if not (run and (matches := stubs.matcher(tensors))):
        return None

    def without_gradients(*given: torch.Tensor) -> Tensors | None:
        if not matches(*given) or _is_profiling() or _forward_ad._current_level >= 0 or _modes():
            return None
        return None if may_be_tracked and _is_grad_enabled() else run(given)

    def with_gradients(*given: torch.Tensor) -> Tensors | None:
        if not (matches(*given) and _is_grad_enabled() and current.records_gradients):
            return None
        if _forward_ad._current_level >= 0 or observer.recording or _modes():
            return None
        return apply(*given)[:count]  # type: ignore[no-any-return]

    if not split:
        return without_gradients
    function = _function_for(split, run, len(tensors))
    # The base class's, since all that `Function.apply` adds is for `torch.func`.
    apply = super(torch.autograd.Function, function).apply
    return with_gradients


def _function_for(split: Differentiable, run: Callable[[Tensors], Tensors], inputs: int) -> Any:
    """`_Quick`, with all looked up that is the same for each call."""
    untracked = [n for n, flag in enumerate(split.tracked) if not flag]
    saved = itemgetter(*split.saved) if len(split.saved) > 1 else None

    def forward(ctx: Any, *tensors: torch.Tensor) -> Tensors:
        values = (*tensors, *(outputs := run(tensors)))
        ctx.to_save = saved(values) if saved else tuple(map(values.__getitem__, split.saved))
        ctx.materialize_grads = False
        if untracked:
            ctx.non_differentiable = tuple(map(outputs.__getitem__, untracked))
        return outputs

    @unread
    def backward(ctx: Any, *given: torch.Tensor | None) -> Any:
        return _gradients(ctx, split, given, inputs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"opwright.{split.forward.name}", (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward  # It would only look `backward` up.
    return function


def _is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or _forward_ad._current_level >= 0


def _call(operation: Operation, tensors: Tensors) -> Tensors:
    if not current.records_gradients:
        tensors = [tensor.detach() for tensor in tensors]
    if _is_transformed():
        _refuse_nested_forward_mode()
        if not _is_grad_enabled() and torch._C._are_functorch_transforms_active():
            # A transform switches gradients on again inside a custom function.
            tensors = [
                x if _functorch.is_functorch_wrapped_tensor(x) else x.detach() for x in tensors
            ]
        # A wrapped tensor does not say whether a transform further out wants its gradient.
        split = operation.differentiable(derived.floats_of(operation))
        outputs = _Transformable.apply(_Call(split, current.portable, None), *tensors)
        return outputs[: len(operation.outputs)]  # type: ignore[no-any-return]
    plain = all(map(memory.is_plain, tensors))
    if _is_being_recorded(tensors, plain):
        if current.portable:
            _refuse_custom_gradients(operation)
            return portable.run(operation, tensors, is_traced=True)
        return compiling.record(operation, tensors)
    if torch.is_grad_enabled() and any(wanted := tuple([x.requires_grad for x in tensors])):
        line = caller() if current.debugging else None
        outputs = _named(operation.name).apply(
            _Call(operation.differentiable(wanted), current.portable, line), *tensors
        )
        return outputs[: len(operation.outputs)]  # type: ignore[no-any-return]
    if _is_profiling():
        with torch.profiler.record_function(f"opwright.{operation.name}"):
            return routes.run(operation, tensors, plain)
    return routes.run(operation, tensors, plain)


def _is_being_recorded(tensors: Tensors, plain: bool = False) -> bool:
    """Whatever watches PyTorch's ops cannot see a kernel run, and needs an op to stand for it."""
    if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return True
    return not plain and any(map(is_fake, tensors))


def _refuse_custom_gradients(operation: Operation) -> None:
    """Whoever differentiated the recorded ops would get another gradient."""
    custom = (x.attr for x in all_nodes(operation.graph) if x.op is ops.CUSTOM)
    if torch.is_grad_enabled() and (names := [x.name for x in custom if x.name != _PROBE]):
        raise TraceError(
            f"A graph of ATen ops cannot hold the custom gradient of {names[0]}. For inference, "
            "export it under torch.no_grad()."
        )


def _refuse_nested_forward_mode() -> None:
    levels = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    if levels.count(_functorch.TransformType.Jvp) > 1:
        raise TraceError(
            "PyTorch would lose a derivative in a jvp of a jvp through a custom op. Use "
            "torch.func.hessian, or ow.jvp, which nests."
        )


@dataclass(slots=True)
class _Call:
    split: Differentiable
    portable: bool
    line: Origin | None
    recording: Recording | None = field(default_factory=lambda: observer.recording)

    def as_then(self) -> Any:
        """The backward pass runs in the same way, even after the `with` block has ended."""
        if self.line:
            return setting("forward_line", self.line)
        if self.portable:
            return setting("portable", True)
        # PyTorch runs a GPU's backward pass on a thread of its own, which a profile must follow.
        is_followed = self.recording and self.recording.is_open and not observer.recording
        return observed_by(self.recording) if is_followed else _NOTHING


def _keep(ctx: Any, how: _Call, tensors: Tensors, outputs: Tensors) -> list[torch.Tensor]:
    ctx.how, values = how, (*tensors, *outputs)
    saved = [values[n] for n in how.split.saved]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    if not all(how.split.tracked):
        pairs = zip(outputs, how.split.tracked, strict=True)
        ctx.mark_non_differentiable(*(y for y, tracked in pairs if not tracked))
    return saved


def _restored(saved: Tensors, operation: Operation) -> list[torch.Tensor]:
    """A hook, or a change of `.data` as in `Module.to`, may have replaced what was saved."""
    tensors = list(saved)
    for n, (x, (shape, ours)) in enumerate(zip(tensors, operation.inputs, strict=False)):
        if x.shape != shape:
            raise GradientError(
                f"A tensor of shape {shape} has the shape {tuple(x.shape)} by the time of "
                "the backward pass."
            )
        # A random key is an int64 that kernels read as a uint64.
        if x.dtype is not (dtype := memory.TO_TORCH[ours]) and ours != uint64:
            tensors[n] = x.to(dtype)
    return tensors


def _gradients(ctx: Any, split: Differentiable, given: Sequence[Any], inputs: int) -> Any:
    flags: tuple[bool, ...]
    if len(given) == 1:
        flags, present = (given[0] is not None,), given
    else:
        flags, present = tuple([x is not None for x in given]), [x for x in given if x is not None]
    operation, reaches = split.backward(flags)
    if not reaches:
        return (None,) * inputs
    # The backward half is called like any other operation, so it is differentiable too.
    saved, quick = ctx.saved_tensors, operation.stub  # They may be unpacked only once.
    is_plain = quick and not (current.portable or current.debugging)
    if not is_plain or (results := quick(*saved, *present)) is None:
        dense = [x if x.layout is torch.strided else x.to_dense() for x in present]
        results = call(operation, [*_restored(saved, operation), *dense])
    if len(reaches) == inputs:
        return tuple(results)
    return tuple(map(dict(zip(reaches, results, strict=True)).get, range(inputs)))


@unread
def _backward(ctx: Any, *given: torch.Tensor | None) -> Any:
    with ctx.how.as_then():
        return None, *_gradients(ctx, ctx.how.split, given, len(ctx.needs_input_grad) - 1)


class _Quick(torch.autograd.Function):
    """The old style of function, which takes half the time of the other to call."""

    @staticmethod
    def forward(ctx: Any, how: _Call, *tensors: torch.Tensor) -> Any:
        with how.as_then():
            outputs = routes.run(how.split.forward, tensors)
        _keep(ctx, how, tensors, outputs)
        return outputs

    backward = staticmethod(_backward)


@functools.lru_cache(maxsize=1024)
def _named(name: str) -> Any:
    """PyTorch's profiler and its anomaly reports know a function by the name of its class."""
    return type(f"opwright.{name}", (_Quick,), {})


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(how: _Call, *tensors: torch.Tensor) -> Any:
        if _is_being_recorded(tensors):
            return tuple(compiling.record(how.split.forward, tensors))
        return routes.run(how.split.forward, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_forward(*_keep(ctx, inputs[0], inputs[1:], output))

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, _: Any, *given: torch.Tensor | None) -> Any:
        tangent = Tangent(ctx.how.split)
        model = next(x for x in given if x is not None)
        inputs = ctx.how.split.forward.graph.inputs
        tangents = [
            torch.zeros((), dtype=memory.TO_TORCH[inputs[n].dtype], device=model.device).expand(
                inputs[n].shape
            )
            if (x := given[n]) is None
            else x
            for n in tangent.moving
        ]
        saved = _restored(ctx.saved_tensors, tangent.operation)
        slopes = iter(call(tangent.operation, [*saved, *tangents]))
        return tuple(next(slopes) if tracked else None for tracked in ctx.how.split.tracked)

    @staticmethod
    def vmap(info: Any, axes: Any, how: _Call, *tensors: torch.Tensor) -> Any:
        pairs = list(zip(tensors, axes[1:], strict=True))
        flags = tuple(axis is not None for _, axis in pairs)
        moved = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
        outputs = call(derived.batched(how.split.forward, info.batch_size, flags), moved)
        return tuple(outputs), (0,) * len(outputs)
