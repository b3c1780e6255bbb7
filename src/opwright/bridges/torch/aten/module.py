"""A PyTorch module's twin, whose `forward` is fused and whose state is the original's."""

import inspect
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from opwright.bridges.torch.aten.function import Translated
from opwright.runtime.context import current

_OWN = ("forward", "train", "_compiled_call_impl")
_ABSENT = object()


def fused(source: torch.nn.Module, fullgraph: bool) -> torch.nn.Module:
    """A shallow copy, made by hand because parametrized modules refuse `copy.copy`."""
    module = object.__new__(type(source))
    vars(module).update(_shared(source))
    forward = _Forward(module, source, fullgraph)
    vars(module).update(forward=forward, train=forward.train)
    return module


def _shared(module: torch.nn.Module) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if name not in _OWN}


class _Reconciling(Translated):
    """Inside another compiler's graph, only this runs on each call."""

    def sorted(self, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Any = None) -> Any:
        if flags is not None and not torch.compiler.is_compiling():
            self.function.__self__._reconcile()  # type: ignore[attr-defined]
        return super().sorted(args, kwargs, flags)


class _Forward:
    """Runs the original's `forward`. Both share their members, and this keeps the rest alike."""

    _followed = ("source", "module")

    def __init__(self, module: torch.nn.Module, source: torch.nn.Module, fullgraph: bool) -> None:
        self.__setstate__((module, source, _shared(source), fullgraph))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.module, self.source, self._agreed, self.primitive.fullgraph

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.module, self.source, self._agreed, fullgraph = state
        self._seen: list[Any] = []
        self.primitive = Translated(self.forward, fullgraph)
        self.primitive.for_dynamo = self._original
        self._with_state = _Reconciling(self._forward_with_state)
        self.primitive.signature.name = self._with_state.signature.name = type(self.source).__name__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original())

    @property
    def __code__(self) -> CodeType:
        """`torch.export` asks for it."""
        return self.__call__.__code__

    def train(self, mode: bool = True) -> torch.nn.Module:
        self._reconcile()
        self.source.train(mode)
        self._reconcile()
        return self.module  # type: ignore[no-any-return]

    def _reconcile(self) -> None:
        """Gives each module the attributes that have been set on the other."""
        ours, theirs = vars(self.module), vars(self.source)
        now = [*ours.values(), *theirs.values()]
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return
        for name in (ours.keys() | theirs.keys()).difference(_OWN):
            old = self._agreed.get(name, _ABSENT)
            new = own if (own := ours.get(name, _ABSENT)) is not old else theirs.get(name, _ABSENT)
            for attributes in (ours, theirs, self._agreed):
                if new is _ABSENT:
                    attributes.pop(name, None)
                else:
                    attributes[name] = new
        self._seen = [*ours.values(), *theirs.values()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and (
            torch.compiler.is_dynamo_compiling() or not current.capture
        ):
            return self._as_one_op(args, kwargs)
        if current.capture:
            return self.forward(*args, **kwargs)
        self._reconcile()
        try:
            return self.primitive(*args, **kwargs)
        finally:
            self._reconcile()

    def _original(self) -> Callable[..., Any]:
        forward = self.source.forward
        return type(self.source).forward.__get__(self.source) if forward is self else forward  # type: ignore[no-any-return]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._original()(*args, **kwargs)

    # Another compiler's graph must be handed all the tensors that an op reads and writes.

    def _as_one_op(self, args: Any, kwargs: Any) -> Any:
        own = {
            f".{name}": x
            for name, x in vars(self.module).items()
            if isinstance(x, torch.Tensor) and x is not self._agreed.get(name)
        }
        state = given = _state(self.source) | own
        if self.source.training:
            # The compiled backward pass keeps the inputs, and buffers are about to change.
            given = state | {name: x.clone() for name, x in self.source.named_buffers()}
        modes = tuple([part.training for part in self.source.modules()])
        result, updates = self._with_state(given, modes, args, kwargs)
        # Not under `no_grad`: PyTorch cannot load an export in which such a block has no result.
        for old, new in zip(state.values(), updates, strict=True):
            if new is not None:
                (old.detach() if old.requires_grad else old).copy_(new.detach())
        return result

    def _forward_with_state(self, state: dict[str, Any], modes: Any, args: Any, kwargs: Any) -> Any:
        buffers = {name: state[name].detach().clone() for name, _ in self.source.named_buffers()}
        for name, real in _state(self.source).items():
            current.capture.fakes.exchange(real, buffers.get(name, state[name]))
        stores = [(part._buffers, dict(part._buffers)) for part in self.source.modules()]
        nodes = {name: current.capture.fakes.ours(x)._node for name, x in buffers.items()}
        before = dict(self.source.named_buffers())
        result = self.forward(*args, **kwargs)
        after = dict(self.source.named_buffers())
        for store, earlier in stores:
            store.update(earlier)
        updates = {
            name: x
            for name, x in buffers.items()
            if current.capture.fakes.ours(x)._node is not nodes[name]
        }
        updates |= {name: x.detach() for name, x in after.items() if x is not before[name]}
        return result, [updates.get(name) for name in state]


def _state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    attributes = {
        f"{path}.{name}": value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if isinstance(value, torch.Tensor)
    }
    return dict(module.named_parameters()) | dict(module.named_buffers()) | attributes
