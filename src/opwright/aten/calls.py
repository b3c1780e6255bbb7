"""Stands between PyTorch code and its library calls, and keeps real tensors out of them."""

from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from opwright.aten.checks import COMPOSITES
from opwright.aten.fakes import Fakes
from opwright.bridges.torch.modes import name_of
from opwright.errors import UnfusableError
from opwright.frontend.context import current, unwatched
from opwright.frontend.outside.varying import VaryingArray, VaryingNumber, fixed, is_live
from opwright.frontend.trace import Trace
from opwright.frontend.trees import leaves, map_leaves
from opwright.ir.node import Node

_ARITHMETIC = frozenset(
    prefix + name + suffix
    for name in ("add", "sub", "mul", "div", "truediv", "lt", "le", "gt", "ge", "lerp")
    for prefix, suffix in (("", ""), ("", "_"), ("__", "__"), ("__r", "__"), ("__i", "__"))
)
"""These take a tensor without axes just as they take a number."""
_OF_THE_REAL_TENSOR = frozenset({"_version", "data_ptr", "grad", "grad_fn", "is_leaf"})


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
        if func is torch.autograd.grad:
            return self._gradient(*map_leaves(self._faked, (args, kwargs), True))
        with unwatched():
            if name in ("as_tensor", "tensor") and type(args[0]) is VaryingArray and not kwargs:
                shared = self._fakes.for_varying(args[0])
                return shared if name == "as_tensor" else shared.clone()
            if func is torch.nn.functional.dropout and is_live(kwargs["p"]):
                with self:
                    return _dropout(*args, **kwargs)
            if name in _ARITHMETIC and any(map(is_live, args)):
                args = self._with_numbers_as_tensors(args)
            args, kwargs = map_leaves(self._faked, (args, kwargs), True)
            self._check(func, name, args, kwargs)
            return COMPOSITES.get(func, func)(*args, **kwargs)

    def _faked(self, value: Any) -> Any:
        return self._fakes.for_real(value) if isinstance(value, torch.Tensor) else fixed(value)

    def _gradient(self, args: Any, kwargs: Any) -> Any:
        if self.has_hidden_gradients:
            refuse(self._fakes.trace, "takes a gradient through a compiled function")
        inputs = self._fakes.inputs
        self.variables += [inputs[id(x)].first_value for x in leaves(args[1]) if id(x) in inputs]
        return torch.autograd.grad(*args, **kwargs)

    def _with_numbers_as_tensors(self, args: Any) -> Any:
        model = next((x for x in args if isinstance(x, torch.Tensor)), None)
        # A 16-bit tensor without axes would be promoted by another tensor, and not by a number.
        if (
            model is None
            or not model.is_floating_point()
            or (model.itemsize < 4 and not model.ndim)
        ):
            return args
        dtype = torch.promote_types(model.dtype, torch.float32)
        return [
            self._fakes.for_varying(x, dtype)
            if type(x) is VaryingNumber and is_live(x) and isinstance(x, float)
            else x
            for x in args
        ]

    def _check(self, func: Any, name: str, args: Any, kwargs: Any) -> None:
        """Refuses what only real tensors can do."""
        trace = self._fakes.trace
        if kwargs.get("generator") is not None:
            refuse(trace, "draws from a generator of its own")
        if name in ("backward", "retain_grad"):
            refuse(trace, f"calls {name}")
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
