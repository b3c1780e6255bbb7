"""One of our modules as a PyTorch module."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from opwright.bridges.torch import memory
from opwright.frontend.primitive import Primitive
from opwright.frontend.tensor import Tensor, memory_of
from opwright.frontend.trace import active


def _shared(x: Tensor) -> torch.Tensor:
    return memory.shared(memory_of(x)) if x.device == "cpu" else from_dlpack(x)


class TorchModule(torch.nn.Module):
    """Its tensors have the same names and memory, and its forward is one primitive."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self._module, self._op = module, Primitive(self._forward)
        self._our_parameters: dict[str, Tensor] = dict(module.named_parameters())
        self._our_buffers: dict[str, Tensor] = dict(module.named_buffers())
        theirs = {id(x): _shared(x) for x in self._our_buffers.values()}
        for x in self._our_parameters.values():
            theirs[id(x)] = torch.nn.Parameter(_shared(x), x.requires_grad)
        saved = module.state_dict()
        for name, ours in module._tensors():
            *path, last = name.split(".")
            owner = self._owner_at(path)
            if isinstance(tensor := theirs[id(ours)], torch.nn.Parameter):
                owner.register_parameter(last, tensor)
            else:
                owner.register_buffer(last, tensor, persistent=name in saved)
        super().train(module.training)  # A layer that was set apart keeps its own mode.

    def _owner_at(self, path: list[str]) -> torch.nn.Module:
        owner: torch.nn.Module = self
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, torch.nn.Module())
            owner = getattr(owner, part)
        return owner

    def _theirs(self, names: Iterable[str]) -> list[Any]:
        return [functools.reduce(getattr, name.split("."), self) for name in names]

    def train(self, mode: bool = True) -> "TorchModule":
        self._module.train(mode)
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parameters, buffers = self._theirs(self._our_parameters), self._theirs(self._our_buffers)
        # The backward pass may need a buffer as it was before this call's update.
        before = [x.clone() for x in buffers] if torch.is_grad_enabled() else buffers
        result, updates = self._op(parameters, before, self.training, *args, **kwargs)
        for buffer, update in zip(buffers, updates, strict=True):
            if update is not None:
                buffer.copy_(update.detach())
        return result

    def _forward(
        self,
        parameters: list[Tensor],
        buffers: list[Tensor],
        training: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, list[Tensor | None]]:
        """A primitive changes nothing outside, so it also returns the buffers that it wrote to."""
        ours = [*self._our_parameters.values(), *self._our_buffers.values()]
        for outside, stand_in in zip(ours, [*parameters, *buffers], strict=True):
            active().exchange(outside, stand_in)
        nodes = [x._node for x in buffers]
        lent = dict(zip(map(id, self._our_buffers.values()), buffers, strict=True))
        with self._module._lending(lent):
            result = self._module(*args, **kwargs)
        return result, [
            None if x._node is old else x for x, old in zip(buffers, nodes, strict=True)
        ]
