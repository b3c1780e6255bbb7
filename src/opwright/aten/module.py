"""Gives a PyTorch module a fused `forward` that follows the module's changing state."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from opwright.aten.capture import Mirror, with_fixed_floats
from opwright.errors import TraceError
from opwright.frontend.tensor import Tensor

_SETTINGS = (bool, int, float, str, type(None))


def fused(source: torch.nn.Module) -> torch.nn.Module:
    """A shallow copy, made by hand because parametrized modules refuse `copy.copy`."""
    module = object.__new__(type(source))
    vars(module).update(vars(source))
    vars(module).pop("_compiled_call_impl", None)
    module.forward = _Forward(module, vars(source).get("forward"))
    return module


class _Forward:
    def __init__(self, module: torch.nn.Module, own: Callable[..., Any] | None) -> None:
        """`own` is a `forward` that was set on the instance, in place of its class's."""
        self.module, self.own, self.primitive = module, own, with_fixed_floats(self.forward)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Forward":
        return _Forward(*copy.deepcopy((self.module, self.own), memo))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        state = given = _state(self.module)
        if self.module.training and torch.compiler.is_compiling():
            # The compiled backward pass keeps the inputs, and buffers are about to change.
            given = state | {name: x.clone() for name, x in self.module.named_buffers()}
        result, updates = self.primitive(given, _structure(self.module), args, kwargs)
        with torch.no_grad():
            for old, new in zip(state.values(), updates, strict=True):
                if new is not None:
                    old.copy_(new)
        return result

    def forward(self, state: dict[str, Tensor], structure: Any, args: Any, kwargs: Any) -> Any:
        def call(fakes: dict[str, torch.Tensor], *args: Any, **kwargs: Any) -> Any:
            with _holding(self.module, fakes):
                if self.own:
                    return self.own(*args, **kwargs)
                return type(self.module).forward(self.module, *args, **kwargs)

        return Mirror().run(call, args, kwargs, state, dict(self.module.named_parameters()))


def _state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    attributes = {
        f"{path}.{name}": value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, torch.Tensor)
    }
    return dict(module.named_parameters()) | dict(module.named_buffers()) | attributes


def _structure(module: torch.nn.Module) -> tuple[Any, ...]:
    """What, besides the state's shapes, a trace holds for."""
    return tuple(
        (
            path,
            type(part).__qualname__,
            *part._forward_pre_hooks,
            *part._forward_hooks,
            len(part._backward_hooks) + len(part._backward_pre_hooks),
            *(value for value in vars(part).values() if isinstance(value, _SETTINGS)),
        )
        for path, part in module.named_modules(remove_duplicate=False)
    )


@contextmanager
def _holding(module: torch.nn.Module, fakes: dict[str, torch.Tensor]) -> Iterator[None]:
    """Lends the module `fakes` as its state, and notes there the buffers that it reassigns.

    `torch.func.functional_call` would leave them in a layer that the module uses twice.
    """
    names = {id(x): name for name, x in _state(module).items()}
    parts = list(module.modules())
    stores: list[dict[str, Any]] = [
        store for part in parts for store in (part._parameters, part._buffers, vars(part))
    ]
    before = [dict(store) for store in stores]
    for store in stores:
        store.update({key: fakes[names[id(x)]] for key, x in store.items() if id(x) in names})
    lent = [dict(store) for store in stores]
    try:
        yield
        buffers = {id(x) for part in parts for x in part._buffers.values() if x is not None}
        for store, real, held in zip(stores, before, lent, strict=True):
            for key, value in store.items():
                if value is held.get(key) or not isinstance(value, torch.Tensor | int | float):
                    continue
                if id(value) not in buffers or id(real.get(key)) not in names:
                    raise TraceError(
                        f"{type(module).__name__} assigns its attribute {key!r} while it runs, "
                        "which from_torch cannot repeat. Make it a buffer, or return it."
                    )
                fakes[names[id(real[key])]] = store[key]
    finally:
        for store, real in zip(stores, before, strict=True):
            store.clear()
            store.update(real)
