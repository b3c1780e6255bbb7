"""One of our modules as a PyTorch module."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from opwright.bridges.torch import memory
from opwright.frontend.primitive import Primitive
from opwright.frontend.tensor import Tensor, memory_of
from opwright.frontend.trace import active


class TorchModule(torch.nn.Module):
    """Its parameters have the same names and memory, and its forward is one primitive."""

    def __init__(self, module: Any, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._module, self._ours = module, dict(parameters)
        self._op = Primitive(self._forward)
        made: dict[int, torch.nn.Parameter] = {}
        for name, ours in parameters.items():
            if id(ours) not in made:
                made[id(ours)] = torch.nn.Parameter(
                    memory.shared(memory_of(ours)), ours.requires_grad
                )
            *path, last = name.split(".")
            owner: torch.nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, torch.nn.Module())
                owner = getattr(owner, part)
            owner.register_parameter(last, made[id(ours)])
        self.train(module.training)

    def train(self, mode: bool = True) -> "TorchModule":
        self._module.train(mode)
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        parameters = [functools.reduce(getattr, name.split("."), self) for name in self._ours]
        return self._op(parameters, self.training, *args, **kwargs)

    def _forward(
        self, parameters: list[Tensor], training: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        for ours, stand_in in zip(self._ours.values(), parameters, strict=True):
            active().exchange(ours, stand_in)
        return self._module(*args, **kwargs)
