"""Runs PyTorch code on fake tensors, and checks that the trace has caught all that it did."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import _disable_current_modes

from opwright.bridges.torch.aten import layouts, places, sizes
from opwright.bridges.torch.aten.calls import Calls, refuse
from opwright.bridges.torch.aten.fakes import Fakes, NeedsValuesError
from opwright.bridges.torch.aten.mirror import Mirror
from opwright.bridges.torch.eager import modes
from opwright.errors import Origin, TraceError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import Copies, leaves, map_leaves
from opwright.frontend.tracing.trace import active
from opwright.frontend.tracing.watched import StandInError
from opwright.runtime.context import current, setting, unwatched

# A fake's error is raised again, or the code runs as it is. Logging it too would only alarm.
logging.getLogger("torch._subclasses.fake_tensor").addFilter(lambda _: not current.capture)


class Capture:
    def __init__(self) -> None:
        self.trace, self._switches = active(), modes.present()
        # Only PyTorch's own callers can be taken at their word that no gradient is needed.
        self._is_recording = self._switches.grad or self.trace.untracked is None
        self._is_outermost = self.trace.runs_on_torch and not self.trace.fakes
        self.fakes = Fakes(self.trace)
        with unwatched():
            self._twins = sizes.twins()
        self.calls = Calls(self.fakes)
        self._mirror = Mirror(self.fakes, is_recording=self._is_recording)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if current.watch:
            current.watch.require_modes("torch")
        with self._faking():
            with unwatched():
                copies = Copies((args, kwargs), self.fakes.for_argument)
            try:
                with self._mirror, self.calls:
                    result = function(*copies.tree[0], **copies.tree[1])
            except (DataDependentOutputException, DynamicOutputShapeException) as error:
                cause = f"needs the values of a tensor for {error.func}"
                raise NeedsValuesError(self.trace.name, cause, line_of(error)) from None
            except RuntimeError as error:
                if "is not differentiable with respect to argument" not in str(error):
                    raise
                raise TraceError(
                    f"{str(error).partition('. ')[0]}, and here from_torch cannot tell that it "
                    "needs no gradient. Call .detach() on it inside the function."
                ) from None
            with unwatched():
                self._refuse_lost_effects(result)
        copies.write_back(self.fakes.translated)
        found = self.fakes.found_in(result) if self._is_outermost else []
        finished = layouts.for_results(self.fakes, found)
        if self._twins:
            with unwatched():
                self._twins.take_guards()
            if self._twins.has_raised:
                raise StandInError
        return self.fakes.translated(result, lambda y: finished.get(id(y)) or self.fakes.ours(y))

    @contextmanager
    def _faking(self) -> Iterator[None]:
        """Whatever PyTorch was doing when this primitive was called must not see its inside."""
        autocast = self._switches.autocast
        environment = self._twins.environment if self._twins else None
        with ExitStack() as stack:
            for context in (_disable_current_modes, temporarily_clear_interpreter_stack):
                stack.enter_context(context())
            stack.enter_context(modes.unexported())
            # Under `torch.compile`, it would decompose some ops before the table could see them.
            stack.enter_context(no_python_dispatcher())
            stack.enter_context(_without_saved_tensor_hooks())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(self._is_recording))
            stack.enter_context(torch.autocast("cpu", autocast, bool(autocast), False))
            # A GPU's backward pass would run on another thread, which knows of no trace.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True, shape_env=environment))
            stack.enter_context(setting("trace", None))
            stack.enter_context(setting("capture", self))
            stack.enter_context(setting("portable", False))
            stack.callback(setattr, self.trace, "reshapes_are_views", self.trace.reshapes_are_views)
            self.trace.reshapes_are_views = True
            yield

    def inlined(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Calls a compiled function of ours as a part of the trace, whose guard must cover it."""
        if function.is_pytorch_code:
            return function.function(*args, **kwargs)
        return self.on_our_tensors(function, args, kwargs)

    def on_our_tensors(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        fakes, is_tracked = self.fakes, torch.is_grad_enabled()
        self.calls.has_hidden_gradients = True

        def ours(x: Any) -> Any:
            return fakes.ours(fakes.for_real(x)) if isinstance(x, torch.Tensor) else x

        def fake(y: Any) -> Any:
            if not isinstance(y, Tensor):
                return y
            return fakes.made_for(y, places.among(given, fakes.place), wants_gradient=is_tracked)

        copies = Copies((args, kwargs), ours)
        given = [fakes.for_real(x) for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        with fakes.in_trace(self._mirror.records()), setting("capture", None):
            self.trace.reshapes_are_views = False
            try:
                result = function(*copies.tree[0], **copies.tree[1])
            finally:
                self.trace.reshapes_are_views = True
            result = map_leaves(lambda y: y.clone() if isinstance(y, Tensor) else y, result, True)
        copies.write_back(fake)
        return map_leaves(fake, result, True)

    def _refuse_lost_effects(self, result: Any) -> None:
        _refuse_custom_gradients(self.trace.name, self.fakes.all)
        if any(x._backward_hooks for x in self.fakes.all):
            raise NeedsValuesError(self.trace.name, "registers a gradient hook")
        if self._is_outermost and not self.fakes.is_on_one_device:
            refuse(self.trace, "uses a GPU on which not all of its inputs are")
        for x in self.fakes.inputs.values():
            self.fakes.ours(x.fake)  # It raises if `.data` has been assigned.
            if x.is_written and not x.is_writable:
                raise TraceError(
                    f"{self.trace.name} changes an argument, or a tensor from outside, in place. "
                    "A primitive cannot. Change a .clone() instead."
                )
            if x.is_written and x.fake.grad_fn and x.fake.grad_fn.name() != "CloneBackward0":
                self.trace.tracked_writes.add(id(x.ours))
                if not self.trace.runs_on_torch:
                    refuse(self.trace, "writes a value with a gradient to a tensor from outside")
            if x.is_reshaped:
                refuse(self.trace, "reshapes a tensor from outside in place")
        if any(x._node is not first for x, first in self.trace.views_of_numpy.values()):
            refuse(self.trace, "writes to a NumPy array through a tensor")
        for y in leaves(result):
            is_own = isinstance(y, FakeTensor) and id(y) not in self.fakes.inputs
            if is_own and y.requires_grad and (y.is_leaf or not self._is_recording):
                refuse(self.trace, "returns a tensor whose gradients it has switched on itself")


def line_of(error: BaseException) -> Origin | None:
    """The innermost of the user's lines that it has passed."""
    lines = [Origin(x.f_code.co_filename, n) for x, n in traceback.walk_tb(error.__traceback__)]
    return next((x for x in reversed(lines) if not x.in_library), None)


@contextmanager
def _without_saved_tensor_hooks() -> Iterator[None]:
    """A caller's checkpoint would count what the fakes save, and miss it when it runs us again."""
    autograd, hooks = torch._C._autograd, []
    while pair := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(pair)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


def _refuse_custom_gradients(name: str, tensors: Sequence[torch.Tensor]) -> None:
    pending = []
    for x in tensors:
        with suppress(RuntimeError):  # A view that was made under `no_grad` may have no answer.
            pending += [x.grad_fn] if x.grad_fn else []
    seen = set(pending)
    while pending:
        step = pending.pop()
        if (
            isinstance(step, torch.autograd.function.BackwardCFunction)
            and "opwright" not in type(step).__name__
        ):
            raise NeedsValuesError(name, f"has the custom gradient {type(step).__name__}")
        fresh = {earlier for earlier, _ in step.next_functions if earlier} - seen
        seen |= fresh
        pending += fresh
