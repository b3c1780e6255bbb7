"""What traced code can learn from PyTorch with no argument: its switches, tensors and draws."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from opwright.frontend.tensor.trees import leaves
from opwright.frontend.tracing.outside.watch import Watch
from opwright.runtime.context import current

_NOTHING = nullcontext()
_FORM = frozenset(
    {"__hash__", "__len__", "dim", "element_size", "is_floating_point", "numel", "size", "stride"}
)
_VIEWS = frozenset({"H", "T", "data", "imag", "mH", "mT", "real"})


class Switches(NamedTuple):
    grad: bool
    autocast: torch.dtype | None
    gpu_autocast: torch.dtype | None
    default_dtype: torch.dtype
    inference: bool


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def present() -> Switches:
    return Switches(
        torch.is_grad_enabled(),
        _autocast("cpu"),
        _autocast("cuda"),
        torch.get_default_dtype(),
        torch.is_inference_mode_enabled(),
    )


def restored(switches: Switches) -> AbstractContextManager[Any]:
    if switches == (now := present()):
        return _NOTHING
    stack = unexported()
    if switches.grad != now.grad:
        stack.enter_context(torch.set_grad_enabled(switches.grad))
    if switches.autocast != now.autocast:
        stack.enter_context(torch.autocast("cpu", switches.autocast, bool(switches.autocast)))
    if (dtype := switches.gpu_autocast) != now.gpu_autocast:
        stack.enter_context(torch.autocast("cuda", dtype, bool(dtype)))
    return stack


def unexported() -> ExitStack:
    """An export would record the switches that we set, as parts of the user's program."""
    stack = ExitStack()
    if not torch.compiler.is_exporting():
        return stack
    from torch.fx.experimental import proxy_tensor  # An eager call must not wait for this.

    if tracer := getattr(proxy_tensor._CURRENT_MAKE_FX_TRACER, "fx_tracer", None):
        # A module that refuses one of our trial sizes would stay on this stack.
        stack.callback(setattr, tracer, "module_stack", tracer.module_stack.copy())
    while torch._C._len_torch_function_stack():
        stack.enter_context(torch.overrides._pop_mode_temporarily())
    return stack


@contextmanager
def untraced() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def name_of(func: Any) -> str:
    """That of a function, or of the property that it reads."""
    name = getattr(func, "__name__", "")
    return str(getattr(func.__self__, "__name__", name) if name in ("__get__", "__set__") else name)


class Reporting(TorchFunctionMode):
    """Our traces do not record PyTorch's ops, so whatever those compute becomes a constant."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch, kwargs, name = self._watch, kwargs or {}, name_of(func)
        is_getter = getattr(func, "__name__", "") == "__get__"
        if current.capture or name in _FORM or (is_getter and name not in (*_VIEWS, "grad")):
            return func(*args, **kwargs)
        for x in leaves((args, kwargs)):
            if isinstance(x, torch.Tensor) and id(x) in watch.snapshot.visits:
                if name == "grad" or torch._C._functorch.is_functorch_wrapped_tensor(x):
                    watch.serves_once("reads a gradient")
                elif not x.is_meta and type(x) in (torch.Tensor, torch.nn.Parameter):
                    watch.note_read(x)
        before = _random_state()
        result = func(*args, **kwargs)
        if kwargs.get("generator") is not None or _random_state() != before:
            watch.serves_once("draws a random number")
        return result


def _random_state() -> bytes:
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        return torch.get_rng_state().numpy().tobytes()
