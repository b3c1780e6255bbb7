"""The fake tensors that PyTorch code runs on, each paired with a tensor of the trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from opwright.bridges.torch import HOST
from opwright.bridges.torch.memory import FROM_TORCH, TO_TORCH
from opwright.errors import TraceError, UnfusableError
from opwright.frontend.context import current, recording_gradients, setting
from opwright.frontend.outside.template import Template
from opwright.frontend.outside.varying import is_varying
from opwright.frontend.tensor import Tensor
from opwright.frontend.trace import Trace, node_of, wrap
from opwright.frontend.trees import map_leaves
from opwright.ir import ops
from opwright.ir.node import Node, cast


class Input(NamedTuple):
    """A fake for an argument or, if it has a `real`, for a tensor that the code has captured."""

    fake: torch.Tensor
    ours: Tensor
    first_value: Node
    real: torch.Tensor | None

    @property
    def is_written(self) -> bool:
        return self.ours._node is not self.first_value

    @property
    def is_writable(self) -> bool:
        return self.real is not None and self.first_value.op is not ops.ARRAY


class Fakes:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.all: list[torch.Tensor] = []
        self.inputs: dict[int, Input] = {}
        """By the id of the fake."""
        self.is_being_made = False
        """Set while one is made for a tensor of ours, by ops that the trace must not see."""
        self._for_real: dict[int, torch.Tensor] = {}
        self._by_products: set[int] = set()
        self._storages: dict[int, int] = {}
        """Assigning `.data` dispatches no op, and shows only as a change of storage."""
        self._detached_from: dict[int, Node] = {}

    @contextmanager
    def in_trace(self, gradients: bool) -> Iterator[None]:
        with _disable_current_modes(), setting("trace", self.trace), recording_gradients(gradients):
            yield

    # From ours to fakes

    def pair(self, fake: torch.Tensor, ours: Tensor | None) -> None:
        """None marks a result that we do not compute."""
        self.all.append(fake)
        if ours is None:
            self._by_products.add(id(fake))
        else:
            self.trace.fakes[id(fake)] = fake, ours
            self._storages[id(fake)] = fake.untyped_storage()._cdata

    def made_for(self, ours: Tensor, *, wants_gradient: bool) -> torch.Tensor:
        self.is_being_made = True
        try:
            with torch._C.DisableTorchFunction(), torch.enable_grad():
                fake = torch.empty(ours.shape, dtype=TO_TORCH[ours.dtype], device="cpu")
                if wants_gradient and (fake.is_floating_point() or fake.is_complex()):
                    fake = fake.requires_grad_().clone()  # A leaf could not be written to.
                self.pair(fake, ours)
        finally:
            self.is_being_made = False
        return fake

    def for_argument(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return self._input(x, None, wants_gradient=x._node not in (self.trace.untracked or ()))

    def for_real(self, x: torch.Tensor) -> torch.Tensor:
        """The fake in the place of a tensor from outside, which no op may touch or change."""
        is_transformed = _functorch.is_functorch_wrapped_tensor(x)
        # A transform inside the code, such as its own `vmap`, wraps fakes.
        if self._is_own(x) or (is_transformed and _functorch.peek_interpreter_stack()):
            return x
        if id(x) not in self._for_real:
            with self.in_trace(True):
                ours = self.trace.captured(x)
            fake = self._input(ours, x, wants_gradient=x.requires_grad or is_transformed)
            self.exchange(x, fake)
            if id(x) not in self.trace.fakes:
                self.trace.originals[id(fake)] = x
        return self._for_real[id(x)]

    def for_varying(self, value: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """For a number or a NumPy array that changes from call to call."""
        with self.in_trace(False):
            node = node_of(value)
            ours = wrap(cast(node, FROM_TORCH[dtype]) if dtype else node)
        if not dtype:
            self.trace.views_of_numpy[id(ours)] = ours, node
        return self.made_for(ours, wants_gradient=False)

    def for_constant(self, real: torch.Tensor) -> Tensor:
        """Of a tensor that the code has made from data, as `from_numpy` does without a copy."""
        ours = self.trace.constant(real).clone()
        arrays = current.watch.snapshot.read_arrays.values() if current.watch else ()
        memory = HOST.to_numpy(real)
        if any(isinstance(x, np.ndarray) and np.may_share_memory(x, memory) for x, _ in arrays):
            self.trace.views_of_numpy[id(ours)] = ours, ours._node
        return ours

    def exchange(self, real: torch.Tensor, fake: torch.Tensor) -> None:
        """From now on, code that uses `real` gets this fake."""
        self._for_real[id(real)] = fake

    def _input(self, ours: Tensor, real: Any, *, wants_gradient: bool) -> torch.Tensor:
        fake = self.made_for(ours, wants_gradient=wants_gradient)
        self.inputs[id(fake)] = Input(fake, ours, ours._node, real)
        return fake

    # From fakes to ours

    def _is_own(self, x: torch.Tensor) -> bool:
        return id(x) in self._storages or self.is_by_product(x)

    def is_by_product(self, x: torch.Tensor) -> bool:
        return id(x) in self._by_products

    def ours(self, x: torch.Tensor) -> Tensor:
        if self.is_by_product(x):
            raise TraceError("from_torch met a by-product, such as pooling indices, that it lacks.")
        if id(x) not in self._storages:
            if isinstance(x, FakeTensor) and id(x) not in self.trace.fakes:
                raise UnfusableError(self.trace.name, "uses a fake tensor from another trace")
            with setting("capture", current.capture or self):
                return self.trace.captured(x)
        if self._storages[id(x)] != x.untyped_storage()._cdata:
            raise TraceError("from_torch cannot translate an assignment to .data. Use .copy_().")
        # Autograd saves a result detached, and gives it its history back for a backward pass.
        if id(x) in self._detached_from and _is_in_backward() and x.grad_fn is not None:
            return wrap(self._detached_from[id(x)])
        return self.trace.fakes[id(x)][1]

    def note_detached(self, source: torch.Tensor, result: torch.Tensor) -> None:
        if id(source) in self._detached_from and not source.requires_grad:
            self._detached_from[id(result)] = self._detached_from[id(source)]
        else:
            with recording_gradients(True):
                self._detached_from[id(result)] = node_of(self.ours(source))

    def translated(self, value: Any) -> Any:
        """`value`, with our tensors in the place of fake ones, also inside other objects."""

        def is_outside(x: Any) -> bool:
            return is_varying(x) or bool(current.watch and id(x) in current.watch.snapshot.visits)

        def hole_for(x: Any) -> list[Any] | None:
            return [x] if isinstance(x, FakeTensor) or is_outside(x) else None

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return self.ours(leaf)
            template = Template(leaf, hole_for)
            has_fakes = any(isinstance(x, FakeTensor) for (x,) in template.holes.values())
            return template.fill(lambda hole: convert(hole[0])) if has_fakes else leaf

        return map_leaves(convert, value, keeps_classes=True)


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
