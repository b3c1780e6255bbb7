"""Noticing that a model uses a grafted layer without calling it, which would skip the graft."""

import functools
from collections.abc import Callable
from typing import Any

from opwright import nn
from opwright.blueprint.errors import BlueprintError


def bypassed(name: str, advice: str) -> BlueprintError:
    message = f"The model uses {name!r} without calling it there, so a graft would do nothing."
    return BlueprintError("wiring", name, f"{message} {advice}")


class Watch:
    """Only a call of the model can tell. A layer that it leaves alone may be meant for another."""

    def __init__(self, name: str, model: Any, layer: Any) -> None:
        self.name, self.is_used = name, False
        self.modes_called: set[bool] = set()
        """Training and evaluation count apart, since a fused path often serves only one."""
        self._model = model
        self._hooks = [*_hooked(model, self._start, self._check), *_hooked(layer, self.use)]

    def use(self, *_: Any) -> None:
        self.is_used = True

    def call(self) -> None:
        self.modes_called.add(self._model.training)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _start(self, *_: Any) -> None:
        self.is_used = False

    def _check(self, *_: Any) -> None:
        was_used, self.is_used = self.is_used, False
        if was_used and self._model.training not in self.modes_called:
            raise bypassed(self.name, "Remove the graft, and name a layer that the model calls.")


def _hooked(module: Any, before: Callable[..., None], after: Any = None) -> list[Any]:
    if isinstance(module, nn.Module):
        return [_Around(module, before, after)]
    hooks = [module.register_forward_pre_hook(before)]
    return [*hooks, module.register_forward_hook(after)] if after else hooks


class _Around:
    """Our modules have no hooks, so this stands in for one's `forward`."""

    __wrapped__: Any

    def __init__(self, module: nn.Module, before: Callable[..., None], after: Any) -> None:
        self.module, self.before, self.after = module, before, after
        self.replaced = vars(module).get("forward")
        functools.update_wrapper(self, module.forward, updated=())
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.before()
        result = self.__wrapped__(*args, **kwargs)
        if self.after:
            self.after()
        return result

    def remove(self) -> None:
        own = vars(self.module)
        outer = own.get("forward")
        if outer is self:
            del own["forward"]
            own.update({"forward": self.replaced} if self.replaced else {})
        while isinstance(outer, _Around) and outer is not self:
            if outer.replaced is self:
                outer.replaced, outer.__wrapped__ = self.replaced, self.__wrapped__
            outer = outer.replaced
