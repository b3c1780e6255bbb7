"""Runs PyTorch code on fake tensors, and mirrors each of its ops in the current trace."""

import functools
import inspect
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from opwright.aten.table import BY_RESULT, TABLE
from opwright.bridges.torch.memory import FROM_TORCH, TO_TORCH
from opwright.errors import DTypeError, TraceError
from opwright.frontend.context import current, guard, recording_gradients, setting
from opwright.frontend.primitive import Primitive
from opwright.frontend.tensor import Tensor
from opwright.frontend.trace import active, node_of, wrap
from opwright.ir.node import Node, cast

_CORE_DECOMPOSITIONS = core_aten_decompositions()
_WITHOUT_UNDERSCORE = {"normal_": "normal_functional"}


def translated(source: Any) -> Primitive:
    if not callable(source):
        raise DTypeError(f"from_torch needs a function or a module, not {type(source).__name__}.")

    @functools.wraps(source, updated=())
    def body(*args: Any, **kwargs: Any) -> Any:
        return Mirror().run(
            lambda _, *args, **kwargs: source(*args, **kwargs), args, kwargs, {}, ()
        )[0]

    if inspect.isbuiltin(source):
        del body.__wrapped__  # It has no signature to follow.
    return with_fixed_floats(body)


def with_fixed_floats(body: Callable[..., Any]) -> Primitive:
    """PyTorch code may do anything with a Python float, so it must get a real one."""
    primitive = Primitive(body)
    primitive.signature.floats_vary = False
    return primitive


def _autocast() -> Any:
    return torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")


class Mirror(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.trace, self.records_gradients = active(), current.records_gradients
        self._ours: dict[int, tuple[torch.Tensor, Tensor | None]] = {}
        self._storages: dict[int, int] = {}
        """Assigning `.data` dispatches no op, and shows only as a change of storage."""
        self._given: list[tuple[Tensor, Node]] = []
        """What came from outside, with its first value."""
        self._open: list[Any] = []
        """The op that the code called, and those that it is being decomposed through."""

    def run(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        state: dict[str, Tensor],
        learned: Container[str],
    ) -> Any:
        """Calls `function(state, ...)`. Gives its result, and what it changed in `state`."""
        guard("autocast", _autocast)
        guard("default dtype", torch.get_default_dtype)
        before = {name: x._node for name, x in state.items()}
        with self._faking():
            args, kwargs = tree_map_only(Tensor, self._argument, (args, kwargs))
            fakes = {
                name: self._fake(x, wants_gradient=name in learned) for name, x in state.items()
            }
            try:
                with self:
                    result = function(fakes, *args, **kwargs)
            except RuntimeError as error:
                if "is not differentiable with respect to argument" not in str(error):
                    raise
                raise TraceError(
                    f"{str(error).partition('. ')[0]}, and from_torch takes every float argument "
                    "to require a gradient. Call .detach() on it inside the function."
                ) from None
        _refuse_custom_gradients(result)
        if any(x._backward_hooks for x, _ in self._ours.values()):
            raise TraceError("from_torch cannot translate a gradient hook. Use .defvjp instead.")
        if any(x._node is not first for x, first in self._given):
            raise TraceError(
                f"{self.trace.name} changes an argument, or a tensor from outside, in place. A "
                "primitive cannot. Change a .clone() instead."
            )
        after = {name: self._mirrored(fake) for name, fake in fakes.items()}
        updates = [None if x._node is before[name] else x.detach() for name, x in after.items()]
        return tree_map_only(torch.Tensor, self._mirrored, result), updates

    @contextmanager
    def _faking(self) -> Iterator[None]:
        """Whatever PyTorch was doing when this primitive was called must not see its inside."""
        with ExitStack() as stack:
            for context in (_disable_current_modes, temporarily_clear_interpreter_stack):
                stack.enter_context(context())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(
                torch.autocast("cpu", _autocast() or None, bool(_autocast()), False)
            )
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            stack.enter_context(setting("trace", None))
            stack.enter_context(setting("portable", False))
            stack.callback(setattr, self.trace, "reshapes_are_views", self.trace.reshapes_are_views)
            self.trace.reshapes_are_views = True
            yield

    def _argument(self, x: Tensor) -> torch.Tensor:
        self._given.append((x, x._node))
        return self._fake(x, wants_gradient=True)

    def _fake(self, x: Tensor, *, wants_gradient: bool) -> torch.Tensor:
        fake = torch.empty(x.shape, dtype=TO_TORCH[x.dtype])
        if wants_gradient and (fake.is_floating_point() or fake.is_complex()):
            fake = fake.requires_grad_().clone()
        self._pair(fake, x)
        return fake

    def _pair(self, fake: torch.Tensor, ours: Tensor | None) -> None:
        self._ours[id(fake)] = (fake, ours)
        self._storages[id(fake)] = fake.untyped_storage()._cdata

    def _mirrored(self, tensor: torch.Tensor) -> Tensor:
        if id(tensor) not in self._ours and not isinstance(tensor, FakeTensor):
            constant = self.trace.adopt(tensor)
            self._given.append((constant, constant._node))
            self._ours[id(tensor)] = (tensor, constant)
        if (ours := self._ours.get(id(tensor), (None, None))[1]) is None:
            raise TraceError("from_torch met a by-product, such as pooling indices, that it lacks.")
        if (
            id(tensor) in self._storages
            and self._storages[id(tensor)] != tensor.untyped_storage()._cdata
        ):
            raise TraceError("from_torch cannot translate an assignment to .data. Use .copy_().")
        return ours

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._open:
            raise self._refusal()
        self._open.append(func)
        try:
            return self._dispatch(func, args, kwargs or {})
        finally:
            self._open.pop()

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "prim" or name.startswith("sym_"):
            return func(*args, **kwargs)
        if func.namespace == "prims":
            with self:
                return func.impl_aten(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            name = name.removesuffix("_")
        if (name in TABLE or name in BY_RESULT) and not any(
            x.is_out for x in func._schema.arguments
        ):
            return self._mirror(func, name, args, kwargs)
        with self:
            if name.endswith("_") and (
                plain := getattr(torch.ops.aten, _WITHOUT_UNDERSCORE.get(name, name[:-1]), None)
            ):
                return args[0].copy_(plain(*_with_defaults(func, args), **kwargs))
            for rule in (
                _CORE_DECOMPOSITIONS.get(func),
                decomposition_table.get(func),
                func.decompose,
            ):
                if rule and (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
        raise self._refusal()

    def _refusal(self, reason: str = "") -> TraceError:
        return TraceError(f"from_torch cannot translate {self._open[0]}{reason}.")

    def _mirror(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "index" and any(x is not None and x.dtype is torch.bool for x in args[1]):
            raise self._refusal(" with a boolean mask, whose result's shape depends on values")
        result = func(*args, **kwargs)
        fakes = tree_leaves(result)
        if func.is_view and self._ours.get(id(args[0]), (None, True))[1] is None:
            return result  # A view of a by-product matters only once it is used.
        # Our own op arrives from inside its autograd function, where that switch is always off.
        gradients = self.records_gradients and (torch.is_grad_enabled() or name == "call")
        with _disable_current_modes(), setting("trace", self.trace), recording_gradients(gradients):
            given, options = tree_map_only(
                torch.Tensor, self._mirrored, (_with_defaults(func, args), kwargs)
            )
            try:
                if name in BY_RESULT:
                    found = BY_RESULT[name](tuple(result.shape), FROM_TORCH[result.dtype], *given)
                else:
                    if dtype := options.pop("dtype", None):
                        given[0] = given[0].astype(FROM_TORCH[dtype])
                    found = TABLE[name](*given, **options)
            except NotImplementedError as error:
                raise self._refusal(f" {error}") from None
            except DTypeError as error:
                # PyTorch's operators would turn a TypeError into NotImplemented.
                raise self._refusal(f": {str(error).rstrip('.')}") from None
            for fake, ours in zip(
                fakes, found if isinstance(found, list | tuple) else [found], strict=True
            ):
                if fake is not None:
                    self._pair(fake, ours if ours is None else _conformed(ours, fake))
        return result


def _with_defaults(func: Any, args: Any) -> list[Any]:
    """The dispatcher drops trailing arguments that equal their defaults."""
    missing = func._schema.arguments[len(args) :]
    return [*args, *(x.default_value for x in missing if not x.kwarg_only)]


def _conformed(ours: Tensor, fake: torch.Tensor) -> Tensor:
    """PyTorch has the last word on dtypes."""
    assert ours.size == fake.numel(), f"{ours.shape} is not {fake.shape}"
    if ours._weak or ours.dtype != FROM_TORCH[fake.dtype]:
        ours = wrap(cast(node_of(ours), FROM_TORCH[fake.dtype]))
    return ours if ours.shape == fake.shape else ours.reshape(fake.shape)


def _refuse_custom_gradients(result: Any) -> None:
    pending = [x.grad_fn for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.grad_fn]
    seen = set(pending)
    while pending:
        step = pending.pop()
        if (
            isinstance(step, torch.autograd.function.BackwardCFunction)
            and "opwright" not in type(step).__name__
        ):
            raise TraceError(
                f"from_torch cannot translate the custom gradient {type(step).__name__}. Translate "
                "the forward code alone, and give the primitive its gradient with .defvjp."
            )
        fresh = {earlier for earlier, _ in step.next_functions if earlier} - seen
        seen |= fresh
        pending += fresh
