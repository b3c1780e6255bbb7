"""Stands between PyTorch code and its library calls, and keeps real tensors out of them."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from opwright.bridges.torch.aten import recurrent, sizes
from opwright.bridges.torch.aten.checks import COMPOSITES
from opwright.bridges.torch.aten.experts import grouped_operands, product_of_sorted_rows
from opwright.bridges.torch.aten.fakes import Fakes, NeedsValuesError
from opwright.bridges.torch.aten.handovers import hand_over
from opwright.bridges.torch.eager import TORCH, modes
from opwright.bridges.torch.eager.modes import name_of
from opwright.errors import TraceError, UnfusableError
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.tracing.outside.varying import (
    VaryingArray,
    fixed,
    is_live,
    is_varying_number,
    stand_in_for,
)
from opwright.frontend.tracing.trace import Trace
from opwright.ir.node import Node
from opwright.runtime.context import current, unwatched

_ARITHMETIC = frozenset(
    prefix + name + suffix
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "lt",
        "le",
        "gt",
        "ge",
        "lerp",
        "pow",
        "where",
        "masked_fill",
    )
    for prefix, suffix in (("", ""), ("", "_"), ("__", "__"), ("__r", "__"), ("__i", "__"))
) - {"__rpow__"}
"""These take a tensor without axes just as they take a number."""
_SCALED = ("add", "add_", "sub", "sub_")
_BOUNDED = ("clamp", "clamp_", "clamp_min", "clamp_max", "clip", "clip_")
_OF_THE_REAL_TENSOR = frozenset({"_version", "data_ptr", "grad", "grad_fn", "is_leaf"})


_READS: dict[str, Callable[[Any], Any]] = {
    "item": lambda value: value,
    "__bool__": bool,
    "__float__": float,
    "__int__": int,
    "__index__": operator.index,
}


def _are_alike(args: Any) -> bool:
    """Whether they are two tensors of one dtype, in which a product of theirs rounds only once."""
    dtypes = {getattr(x, "dtype", None) for x in args}
    return len(args) == 2 and dtypes in ({torch.float32}, {torch.float64})


def _has_own_gradient(func: Any) -> bool:
    """Whether it is a custom op. The dispatch mode would see it with gradients switched off."""
    if isinstance(func, torch._ops.OpOverloadPacket):
        return any(_has_own_gradient(getattr(func, name)) for name in func.overloads())
    return (
        isinstance(func, torch._ops.OpOverload)
        and func.namespace not in ("aten", "prim", "prims", "opwright")
        and not func._schema.is_mutable
        and func.has_kernel_for_dispatch_key(torch._C.DispatchKey.Autograd)
    )


def refuse(trace: Trace, cause: str) -> NoReturn:
    if current.watch:  # The code may catch the error.
        current.watch.prefer_eager(cause)
    raise UnfusableError(trace.name, cause)


class Calls(TorchFunctionMode):
    def __init__(self, fakes: Fakes) -> None:
        super().__init__()
        self._fakes = fakes
        self.variables: list[Node] = []
        """The inputs by which the code has taken a gradient."""
        self.has_hidden_gradients = False
        """Some fakes stem from a function of ours, which PyTorch's autograd has not seen."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if current.trace or not current.capture or current.capture.calls is not self:
            return func(*args, **kwargs)
        try:
            return self._handle(func, name, args, kwargs)
        except Exception:
            if twins := sizes.twins():  # The fault may be the symbols', and the code may catch it.
                twins.has_raised = True
            raise

    def _handle(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if func is torch.autograd.grad:
            return self._gradient(*map_leaves(self._faked, (args, kwargs), True))
        with unwatched():
            if name in ("as_tensor", "tensor") and type(args[0]) is VaryingArray and not kwargs:
                shared = self._fakes.for_varying(args[0])
                return shared if name == "as_tensor" else shared.clone()
            if func is torch.nn.functional.dropout and is_live(kwargs["p"]):
                with self:
                    return _dropout(*args, **kwargs)
            if name in _SCALED and is_live(kwargs.get("alpha")) and _are_alike(args):
                with self:
                    return func(args[0], args[1] * kwargs["alpha"])
            if name in _ARITHMETIC and any(map(is_live, args)):
                args = self._with_numbers_as_tensors(args)
            if name in _BOUNDED and any(map(is_live, (*args, *kwargs.values()))):
                bounds = self._with_numbers_as_tensors([*args, *kwargs.values()], all_of_them=True)
                args, kwargs = (
                    bounds[: len(args)],
                    dict(zip(kwargs, bounds[len(args) :], strict=True)),
                )
            args, kwargs = map_leaves(self._faked, (args, kwargs), True)
            self._check(func, name, args, kwargs)
            # A packed sequence comes with its batch sizes, which are values.
            if func in recurrent.CELLS and args[0].ndim == 3 and current.capture:
                found = not kwargs and recurrent.as_scans(current.capture.inlined, func, args)
                if found:
                    return found
                if self._fakes.trace.hands_over:
                    return self._leave_recurrent(func, name, args, kwargs)
            if current.capture and (operands := grouped_operands(func, args, kwargs)):
                return current.capture.inlined(product_of_sorted_rows, operands, {})
            if _has_own_gradient(func) and self._fakes.trace.hands_over:
                return self.leave(str(func), "it is a custom op", func, func, args, kwargs)
            if name in _READS and (value := self._value_of(args[0])) is not None:
                return _READS[name](value)
            return sizes.shown(COMPOSITES.get(func, func)(*args, **kwargs))

    def _leave_recurrent(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if args[0].is_cuda and modes.present().gpu_autocast:  # cuDNN chooses its dtype.
            refuse(self._fakes.trace, "runs a recurrent layer under a GPU's autocast")
        reason = "PyTorch's loop needs no compiling"
        return self.leave(f"aten.{name}", reason, func, recurrent.on_zeros(func), args, kwargs)

    def leave(
        self, name: str, reason: str, function: Any, on_fakes: Any, args: Any, kwargs: Any
    ) -> Any:
        """Leaves a whole call to PyTorch. `on_fakes` gives the shapes of its results."""
        fakes = self._fakes
        if not fakes.trace.hands_over or fakes.trace.scope:
            raise TraceError(f"from_torch cannot translate {name}.")
        given = map_leaves(self._faked, (args, kwargs), True)
        with fakes.unmirrored():
            versions = [(x, x._version) for x in leaves(given) if isinstance(x, torch.Tensor)]
            result = on_fakes(*given[0], **given[1])
            if any(x._version != n and not fakes.is_untouched_input(x) for x, n in versions):
                refuse(fakes.trace, f"writes to a tensor inside {name}")
            pairs = hand_over(fakes, name, reason, function, given, result, modes.present())
            self.has_hidden_gradients = True
            made = {
                id(y): fakes.made_for(ours, y.device, wants_gradient=y.requires_grad, like=y)
                for y, ours in pairs
            }
        return tree_map_only(torch.Tensor, lambda y: made[id(y)], result)

    def _value_of(self, fake: torch.Tensor) -> Any:
        """That of an input with one element, which the guard can read before any kernel runs."""
        given, watch = self._fakes.inputs.get(id(fake)), current.watch
        if not (watch and given and given.real is not None and not given.is_written):
            return None
        position = self._fakes.trace.source_of(given.ours)
        if position is None or fake.numel() != 1 or not TORCH.is_readable(given.real):
            return None
        snapshot = watch.snapshot
        snapshot.blame(None)
        variable = snapshot.guard.assign(f"{snapshot.guard.exported(position)}.item()")
        with _disable_current_modes():
            value = given.real.item()
        if (
            stand_in := stand_in_for(snapshot, value, lambda: variable)
        ) is None or not snapshot.lends:
            snapshot.guard.expect(variable, value)
            return value
        snapshot.has_lent = True
        return stand_in

    def _faked(self, value: Any) -> Any:
        return (
            self._fakes.for_real(value) if isinstance(value, torch.Tensor) else sizes.theirs(value)
        )

    def _gradient(self, args: Any, kwargs: Any) -> Any:
        if self.has_hidden_gradients:
            refuse(self._fakes.trace, "takes a gradient through a compiled function")
        inputs = self._fakes.inputs
        self.variables += [inputs[id(x)].first_value for x in leaves(args[1]) if id(x) in inputs]
        return torch.autograd.grad(*args, **kwargs)

    def _with_numbers_as_tensors(self, args: Any, *, all_of_them: bool = False) -> Any:
        floats = (x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point())
        model = next(floats, None)
        # A 16-bit tensor without axes would be promoted by another tensor, and not by a number.
        if model is None or (model.itemsize < 4 and not model.ndim):
            return args
        dtype = torch.promote_types(model.dtype, torch.float32)

        def is_wanted(x: Any) -> bool:
            is_varying = is_varying_number(x) and is_live(x) and isinstance(x, float)
            return is_varying or (all_of_them and isinstance(x, int | float))

        return [self._fakes.for_varying(x, dtype) if is_wanted(x) else x for x in args]

    def _check(self, func: Any, name: str, args: Any, kwargs: Any) -> None:
        """Refuses what only real tensors can do."""
        trace = self._fakes.trace
        if name in ("backward", "retain_grad"):
            refuse(trace, f"calls {name}")
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            raise NeedsValuesError(trace.name, "checkpoints, or packs what autograd saves")
        if name in ("__format__", "__repr__") and current.watch:
            current.watch.note_text()
        if not args or id(args[0]) not in self._fakes.inputs:
            return
        if name in _OF_THE_REAL_TENSOR:
            refuse(trace, f"uses the .{name} of a tensor from outside")
        if name.startswith("requires_grad") and func.__name__ != "__get__":
            wanted = args[1] if len(args) > 1 else kwargs.get("requires_grad", True)
            if wanted != args[0].requires_grad:
                refuse(trace, "switches the gradient of a tensor from outside")


def _dropout(x: torch.Tensor, p: float, training: bool, inplace: bool) -> torch.Tensor:
    """PyTorch's own takes its rate as a plain number, which would fix it."""
    if not (training and 0 < p < 1):
        return torch.nn.functional.dropout(x, fixed(p) if training else 0.0, training, inplace)
    scaled = x * (torch.rand_like(x, dtype=torch.float32) >= p) / (1 - p)
    return x.copy_(scaled) if inplace else scaled
