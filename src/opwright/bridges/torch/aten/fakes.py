"""The fake tensors that PyTorch code runs on, each paired with a tensor of the trace."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._C import _functorch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from opwright.bridges.torch.aten import places, sizes
from opwright.bridges.torch.eager import TORCH
from opwright.bridges.torch.eager.memory import FROM_TORCH, TO_TORCH
from opwright.errors import NewParameterError, TraceError, UnfusableError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import map_leaves
from opwright.frontend.tracing.outside.template import Template
from opwright.frontend.tracing.outside.varying import fixed, for_user, is_varying
from opwright.frontend.tracing.trace import Trace, node_of, wrap
from opwright.ir import ops
from opwright.ir.node import Node, cast
from opwright.ir.strides import contiguous, strides_like
from opwright.runtime.context import current, recording_gradients, setting


class NeedsValuesError(UnfusableError):
    """Code that fake tensors cannot run, and that Dynamo can, by breaking its graph."""

    needs_caller = True


class Input(NamedTuple):
    """A fake for an argument or a captured tensor. It has a `real` if writes can go back."""

    fake: torch.Tensor
    ours: Tensor
    first_value: Node
    real: torch.Tensor | None
    layout: tuple[Any, ...]

    @property
    def is_written(self) -> bool:
        return self.ours._node is not self.first_value

    @property
    def is_reshaped(self) -> bool:
        return self.layout != _layout(self.fake)

    @property
    def is_writable(self) -> bool:
        return self.real is not None and self.first_value.op is not ops.ARRAY


class View(NamedTuple):
    """How a fake was made from another whose memory it shares."""

    parent: torch.Tensor
    recipe: Callable[[], Callable[[torch.Tensor], torch.Tensor]]
    """Gives the function that makes it again, and fixes any sizes that this takes."""
    layouts: tuple[Any, ...]
    """Its parent's and its own at that time. An op such as `t_` changes them."""
    is_detached: bool


def _layout(x: torch.Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride()


def _view_recipe(func: Any, args: Any, kwargs: Any, position: int | None, records: bool) -> Any:
    args, kwargs = map_leaves(lambda x: fixed(sizes.ours(x)), (args, kwargs))

    def recipe(x: torch.Tensor) -> Any:
        y = func(x if records else x.detach(), *args, **kwargs)
        return y if position is None else y[position]

    return recipe


class Fakes:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.all: list[torch.Tensor] = []
        self.inputs: dict[int, Input] = {}
        """By the id of the fake."""
        self.is_being_made = False
        """Set while one is made for a tensor of ours, by ops that the trace must not see."""
        values = trace.given_values if trace.runs_on_torch else ()
        self._given = dict(zip(map(id, trace.arguments), values, strict=False))
        self._assumed = places.assumed(trace)
        self._for_ours: dict[int, torch.Tensor] = {}
        self._for_real: dict[int, torch.Tensor] = {}
        self._by_products: set[int] = set()
        self._storages: dict[int, int] = {}
        """Assigning `.data` dispatches no op, and shows only as a change of storage."""
        self._views: dict[int, View] = {}
        self._in_memory: dict[int, tuple[Node, Any]] = {}
        """By the id of a fake whose real tensor will be there, the value which that holds."""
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

    @contextmanager
    def unmirrored(self) -> Iterator[None]:
        before, self.is_being_made = self.is_being_made, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self.is_being_made = before

    def made_for(
        self, ours: Tensor, place: torch.device, *, wants_gradient: bool, like: Any = None
    ) -> torch.Tensor:
        """`like` is the tensor whose strides it has, if PyTorch will give it that tensor."""
        with self.unmirrored(), torch.enable_grad():
            shape = tuple(map(sizes.theirs, ours.shape))
            strides = contiguous(shape) if like is None else like.stride()
            if like is not None and not isinstance(like, FakeTensor):
                strides = strides_like(like.shape, strides, shape)
            fake = torch.empty_strided(shape, strides, dtype=TO_TORCH[ours.dtype], device=place)
            if wants_gradient and (fake.is_floating_point() or fake.is_complex()):
                # A leaf could not be written to. A copy keeps only dense strides.
                copy = fake.requires_grad_().clone()
                fake = copy if copy.stride() == fake.stride() else fake
            self.pair(fake, ours)
            if like is not None:
                self.note_in_memory(fake)
        return fake

    def note_in_memory(self, fake: torch.Tensor) -> None:
        self._in_memory[id(fake)] = self.trace.fakes[id(fake)][1]._node, _layout(fake)

    def is_in_memory(self, fake: torch.Tensor) -> bool:
        return self._in_memory.get(id(fake)) == (self.ours(fake)._node, _layout(fake))

    @property
    def place(self) -> torch.device:
        """Where the program runs."""
        return places.among((x.fake for x in self.inputs.values()), self._assumed)

    @property
    def is_on_one_device(self) -> bool:
        """Whether all that our kernels are given is there, and no work of a GPU's is lost."""
        if (place := self.place) == places.CPU:
            return not any(x.is_cuda for x in self.all)
        given = (x for x in self.all if id(x) in self._in_memory or id(x) in self.inputs)
        return all(x.device == place or (x.is_cpu and not x.ndim) for x in given)

    def is_untouched_input(self, fake: torch.Tensor) -> bool:
        """PyTorch then gets the caller's own tensor, and its writes reach that."""
        return id(fake) in self.inputs and self.is_in_memory(fake)

    def has_real_memory(self, fake: torch.Tensor) -> bool:
        """Such memory may begin before the tensor, or go on after it, unlike the fake's."""
        storages = (self._storages[key] for key in (*self.inputs, *self._in_memory))
        return not self._is_own(fake) or fake.untyped_storage()._cdata in storages

    def note_views(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        parent, *rest = args
        several = isinstance(result, list | tuple)
        if id(parent) in self._storages and not any(isinstance(x, torch.Tensor) for x in rest):
            for n, y in enumerate(result if several else [result]):
                position = n if several else None
                recipe = partial(
                    _view_recipe, func, rest, kwargs, position, torch.is_grad_enabled()
                )
                is_detached = func is torch.ops.aten.detach.default
                self._views[id(y)] = View(
                    parent, recipe, (_layout(parent), _layout(y)), is_detached
                )

    def root_of(self, x: torch.Tensor) -> tuple[torch.Tensor, tuple[View, ...]]:
        """The fake that it is a view of, and the views that lead from there."""
        views: list[View] = []
        while (view := self._views.get(id(x))) and view.layouts == (
            _layout(view.parent),
            _layout(x),
        ):
            if view.is_detached and x.requires_grad:  # It has a history of its own.
                break
            views.append(view)
            x = view.parent
        return x, tuple(reversed(views))

    def for_argument(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return for_user(x)
        if id(x) not in self._for_ours:
            self._for_ours[id(x)] = self._new_argument(x)
        return self._for_ours[id(x)]

    def _new_argument(self, x: Tensor) -> torch.Tensor:
        trace = self.trace
        given: dict[int, torch.Tensor] = self._given
        wants_gradient = x._node not in (trace.untracked or ())
        fake = self._input(x, real := given.get(id(x)), wants_gradient=wants_gradient)
        if real is None or not (trace.watch and is_marked(real)):
            return fake
        trace.watch.snapshot.add_tensor_argument(real, [*given].index(id(x)))
        self.exchange(real, fake)
        trace.originals[id(fake)] = real
        return real

    def for_real(self, x: torch.Tensor) -> torch.Tensor:
        """The fake in the place of a tensor from outside, which no op may touch or change."""
        if torch.nn.parameter.is_lazy(x):
            raise NewParameterError(self.trace.name)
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
        return self.made_for(ours, places.CPU, wants_gradient=False)

    def for_constant(self, real: torch.Tensor) -> Tensor:
        """Of a tensor that the code has made from data, as `from_numpy` does without a copy."""
        ours = self.trace.constant(real := real.cpu()).clone()
        arrays = current.watch.snapshot.read_arrays.values() if current.watch else ()
        memory = TORCH.to_numpy(real)
        if any(isinstance(x, np.ndarray) and np.may_share_memory(x, memory) for x, _ in arrays):
            self.trace.views_of_numpy[id(ours)] = ours, ours._node
        return ours

    def exchange(self, real: torch.Tensor, fake: torch.Tensor) -> None:
        """From now on, code that uses `real` gets this fake."""
        self._for_real[id(real)] = fake

    def _input(self, ours: Tensor, real: Any, *, wants_gradient: bool) -> torch.Tensor:
        has_layout = self.trace.runs_on_torch and ours._base is None and ours._node.op is ops.INPUT
        is_known = self.trace.runs_on_torch and real is not None
        place = places.of(real) if is_known else self._assumed
        fake = self.made_for(
            ours, place, wants_gradient=wants_gradient, like=real if has_layout else None
        )
        self.inputs[id(fake)] = Input(fake, ours, ours._node, real, _layout(fake))
        return fake

    # From fakes to ours

    def _is_own(self, x: torch.Tensor) -> bool:
        return id(x) in self._storages or self.is_by_product(x)

    def is_by_product(self, x: torch.Tensor) -> bool:
        return id(x) in self._by_products

    def ours(self, x: torch.Tensor) -> Tensor:
        if self.is_by_product(x):
            raise TraceError("from_torch met a by-product, such as pooling indices, that it lacks.")
        x = self._for_real.get(id(x), x)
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

    def found_in(self, value: Any) -> list[torch.Tensor]:
        """The fakes that `translated` would replace."""
        holes = Template(value, _hole_for).holes.values()
        return [x for (x,) in holes if id(x) in self._storages]

    def translated(self, value: Any, ours: Callable[[Any], Any] | None = None) -> Any:
        """`value`, with our tensors in the place of fake ones, also inside other objects."""
        ours = ours or self.ours

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return ours(leaf)
            template = Template(leaf, _hole_for)
            has_fakes = any(isinstance(x, FakeTensor) for (x,) in template.holes.values())
            return template.fill(lambda hole: convert(hole[0])) if has_fakes else leaf

        return map_leaves(convert, value, keeps_classes=True)


def is_marked(x: torch.Tensor) -> bool:
    """Whether code could tell it from a fake, by its class or by an attribute."""
    return type(x) is not torch.Tensor or bool(vars(x))


def _hole_for(x: Any) -> list[Any] | None:
    is_outside = is_varying(x) or (current.watch and id(x) in current.watch.snapshot.visits)
    return [x] if is_outside or isinstance(x, FakeTensor) else None


def _is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
