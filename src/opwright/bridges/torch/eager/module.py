"""One of our modules as a PyTorch module."""

import functools
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch.utils.dlpack import from_dlpack

from opwright.bridges.torch.eager import memory
from opwright.frontend.tensor.tensor import Tensor, memory_of
from opwright.frontend.tracing.primitive import Primitive
from opwright.frontend.tracing.trace import active


def _shared(x: Tensor) -> torch.Tensor:
    return memory.shared(memory_of(x)) if x.device == "cpu" else from_dlpack(x)


class _Part(torch.nn.Module):
    """It stands for one of our modules, whose mode is its own."""

    _module: Any

    def __init__(self, module: Any) -> None:
        mode = module.training
        vars(self)["_module"] = module
        super().__init__()
        self.training = mode

    @property
    def training(self) -> bool:
        return bool(self._module.training)

    @training.setter
    def training(self, mode: bool) -> None:
        self._module.training = mode

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_setting(name):
            setattr(self._module, name, value)
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name) if self._is_setting(name) else super().__getattr__(name)

    def _is_setting(self, name: str) -> bool:
        """Whether it is a plain attribute of our module, such as a dropout rate."""
        module = vars(self).get("_module")
        if name.startswith("_") or module is None or name in module._members:
            return False
        return hasattr(module, name) and not callable(getattr(module, name))

    def train(self, mode: bool = True) -> Self:
        self._module.train(mode)
        return self


class TorchModule(_Part):
    """Its tensors have the same names and memory, and its forward is one primitive."""

    _followed = ("_module",)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._op = Primitive(self._forward)
        for path, part in list(module._walk())[1:]:
            parent, _, last = path.rpartition(".")
            self.get_submodule(parent).add_module(last, _Part(part))
        self._our_parameters: dict[str, Tensor] = dict(module.named_parameters())
        self._our_buffers: dict[str, Tensor] = dict(module.named_buffers())
        theirs = {id(x): _shared(x) for x in self._our_buffers.values()}
        for x in self._our_parameters.values():
            theirs[id(x)] = torch.nn.Parameter(_shared(x), x.requires_grad)
        saved = module.state_dict()
        for name, ours in module._tensors():
            path, _, last = name.rpartition(".")
            owner = self.get_submodule(path)
            if isinstance(tensor := theirs[id(ours)], torch.nn.Parameter):
                owner.register_parameter(last, tensor)
            else:
                owner.register_buffer(last, tensor, persistent=name in saved)

    def _theirs(self, names: Iterable[str]) -> list[Any]:
        return [functools.reduce(getattr, name.split("."), self) for name in names]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parameters, buffers = self._theirs(self._our_parameters), self._theirs(self._our_buffers)
        # The backward pass may need a buffer as it was before this call's update.
        before = [x.clone() for x in buffers] if torch.is_grad_enabled() else buffers
        # `torch.compile` sees no guard of ours, so it must be shown the modes.
        parts = self.modules() if torch.compiler.is_compiling() else ()
        modes = tuple([part.training for part in parts])
        result, updates = self._op(parameters, before, modes, *args, **kwargs)
        for buffer, update in zip(buffers, updates, strict=True):
            if update is not None:
                buffer.copy_(update.detach())
        return result

    def _forward(
        self,
        parameters: list[Tensor],
        buffers: list[Tensor],
        modes: tuple[bool, ...],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, list[Tensor | None]]:
        """A primitive changes nothing outside, so it also returns the buffers that it wrote to."""
        ours = [*self._our_parameters.values(), *self._our_buffers.values()]
        for outside, stand_in in zip(ours, [*parameters, *buffers], strict=True):
            active().exchange(outside, stand_in)
        nodes = [x._node for x in buffers]
        result = self._module(*args, **kwargs)
        return result, [
            None if x._node is old else x for x, old in zip(buffers, nodes, strict=True)
        ]
