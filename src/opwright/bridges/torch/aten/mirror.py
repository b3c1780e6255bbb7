"""Mirrors each ATen op that is run on fake tensors in the current trace."""

import math
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from opwright.bridges.torch.aten import float8, outs, sizes
from opwright.bridges.torch.aten.checks import rehearse
from opwright.bridges.torch.aten.decompositions import DECOMPOSITIONS
from opwright.bridges.torch.aten.entries import Entry
from opwright.bridges.torch.aten.fakes import Fakes, NeedsValuesError
from opwright.bridges.torch.aten.float8 import HELD_AS
from opwright.bridges.torch.aten.handovers import hand_over, reason_to_leave
from opwright.bridges.torch.aten.strided import as_strided_of, forbid_writes
from opwright.bridges.torch.aten.table import BY_RESULT, TABLE
from opwright.bridges.torch.eager import modes
from opwright.errors import DTypeError, TraceError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir.node import cast
from opwright.runtime.context import current

_CORE_DECOMPOSITIONS = core_aten_decompositions()
_WITHOUT_UNDERSCORE = {"normal_": "normal_functional"}


class NoTranslationError(TraceError):
    def __init__(self, func: Any, detail: str = "") -> None:
        super().__init__(f"from_torch cannot translate {func}{detail}.")
        self.detail = detail


def _needs_its_memory(func: Any) -> bool:
    """Whether it looks beyond its operand's elements, or changes how they lie."""
    name = func.overloadpacket.__name__
    return torch.Tag.inplace_view in func.tags or name.startswith(("as_strided", "resize", "set"))


class Mirror(TorchDispatchMode):
    def __init__(self, fakes: Fakes, *, is_recording: bool) -> None:
        """`is_recording` is PyTorch's grad mode, as the code finds it."""
        super().__init__()
        self._fakes, self._records_gradients = fakes, current.records_gradients
        self._follows_grad_mode = is_recording
        self._open: list[Any] = []
        """The op that the code called, and those that it is being decomposed through."""

    def records(self) -> bool:
        """Under the caller's `no_grad` nothing is cut, since forward mode does not heed that."""
        self._follows_grad_mode |= torch.is_grad_enabled()
        return self._records_gradients and (torch.is_grad_enabled() or not self._follows_grad_mode)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._fakes.is_being_made:
            return func(*args, **(kwargs or {}))
        if func in self._open:
            raise self._refusal()
        self._open.append(func)
        try:
            handle = self._outermost if len(self._open) == 1 else self._dispatch
            return handle(func, args, kwargs or {})
        finally:
            self._open.pop()

    def _outermost(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An op that the code called. If any part of it is refused, PyTorch gets all of it."""
        trace = self._fakes.trace
        if current.trace:  # In the body of one of our loops, nothing has exchanged them yet.
            args, kwargs = tree_map_only(torch.Tensor, self._fakes.for_real, (args, kwargs))
        can_leave = trace.hands_over and not trace.scope and not _needs_its_memory(func)
        if can_leave and (reason := reason_to_leave(func, args, kwargs)):
            return self._leave(func, args, kwargs, reason)
        if kwargs.get("generator") is not None:
            raise self._refusal(" with a generator of its own")
        effects = len(trace.effects)
        try:
            result = self._dispatch(func, args, kwargs)
            if strides := rehearse(func, args, kwargs, result):
                with self:
                    result = result.new_empty_strided(result.shape, strides).copy_(result)
        except NoTranslationError as error:
            if not can_leave:
                raise
            del trace.effects[effects:]
            result = self._leave(func, args, kwargs, f"it has no translation{error.detail}")
        if func.is_view:
            self._fakes.note_views(func, args, kwargs, result)
        return result

    def _leave(self, func: Any, args: Any, kwargs: Any, reason: str) -> Any:
        fakes = self._fakes
        args, kwargs = tree_map_only(torch.Tensor, fakes.for_real, (args, kwargs))
        named = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
        writes = (x.name for x in func._schema.arguments if x.alias_info and x.alias_info.is_write)
        written = [x for x in tree_leaves([named.get(name) for name in writes]) if x is not None]
        shapes = [x.shape for x in written]
        result = func(*args, **kwargs)
        # An op may resize an empty operand, though its fake does not.
        if shapes != [x.shape for x in written] or any(x.shape == (0,) for x in written):
            raise self._refusal(" into a tensor of another shape")
        # Autocast has done its work before an op is dispatched to us.
        switches = modes.present()._replace(grad=self.records(), autocast=None, gpu_autocast=None)
        pairs = hand_over(fakes, str(func), reason, func, (args, kwargs), result, switches, written)
        for fake, ours in pairs:
            fakes.pair(fake, ours)
            fakes.note_in_memory(fake)
            if func.is_view:
                forbid_writes(ours, fakes.ours(args[0]))
        return result

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "prim" or name.startswith("sym_"):
            return func(*args, **kwargs)
        if func.namespace == "prims":
            with self:
                return func.impl_aten(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            name = name.removesuffix("_")
        has_entry = name in TABLE or name in BY_RESULT or name == "as_strided"
        if has_entry and not outs.names_of(func):
            return self._mirror(func, name, args, kwargs)
        try:
            copy = outs.as_copy(func, args, kwargs, has_entry)
        except NotImplementedError as error:
            raise self._refusal(f" {error}") from None
        with self:
            if copy:
                return copy()
            if name.endswith("_") and (
                plain := getattr(torch.ops.aten, _WITHOUT_UNDERSCORE.get(name, name[:-1]), None)
            ):
                return args[0].copy_(plain(*_with_defaults(func, args), **kwargs))
            for rule in (
                DECOMPOSITIONS.get(func),
                _CORE_DECOMPOSITIONS.get(func),
                decomposition_table.get(func),
                func.decompose,
            ):
                if rule and (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
        raise self._refusal()

    def _refusal(self, reason: str = "") -> TraceError:
        return NoTranslationError(self._open[0], reason)

    def _entry(self, name: str, args: Any, result: Any) -> Entry:
        """These two depend on what only a fake has: its memory, or a dtype that we lack."""
        if name == "as_strided":
            return as_strided_of(args[0], knows_offset=not self._fakes.has_real_memory(args[0]))
        if name == "_to_copy" and _has_float8((args, result)):
            return lambda lengths, dtype, x: float8.converted(x, args[0].dtype, result.dtype)
        return BY_RESULT.get(name) or TABLE[name]

    def _ours(self, x: Any) -> Any:
        return self._fakes.ours(x) if isinstance(x, torch.Tensor) else sizes.ours(x)

    def _mirror(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name == "index" and any(x is not None and x.dtype is torch.bool for x in args[1]):
            raise NeedsValuesError(self._fakes.trace.name, "selects with a boolean mask")
        if _has_float8((args, kwargs)) and not float8.is_translated(func):
            raise self._refusal(" for 8-bit floats")
        with sizes.shape_rules():
            result = func(*args, **kwargs)
        entry = self._entry(name, args, result)
        fakes = tree_leaves(result)
        if func.is_view and self._fakes.is_by_product(args[0]):
            for fake in fakes:
                self._fakes.pair(fake, None)
            return result  # A view of a by-product matters only once it is used.
        # Our own op arrives from inside its autograd function, where that switch is always off.
        with self._fakes.in_trace(self.records() or (name == "call" and self._records_gradients)):
            if name == "detach":
                self._fakes.note_detached(args[0], result)
            if name == "lift_fresh" and not isinstance(args[0], FakeTensor):
                self._fakes.pair(result, self._fakes.for_constant(args[0]))
                return result
            given, options = tree_map(self._ours, (_with_defaults(func, args), kwargs))
            try:
                if name in BY_RESULT:
                    found = entry(sizes.shape_of(result), HELD_AS[result.dtype], *given)
                else:
                    if dtype := options.pop("dtype", None):
                        given[0] = given[0].astype(HELD_AS[dtype])
                    found = entry(*given, **options)
            except NotImplementedError as error:
                raise self._refusal(f" {error}") from None
            except DTypeError as error:
                # PyTorch's operators would turn a TypeError into NotImplemented.
                raise self._refusal(f": {str(error).rstrip('.')}") from None
            for fake, ours in zip(
                fakes, found if isinstance(found, list | tuple) else [found], strict=True
            ):
                if not isinstance(fake, torch.Tensor):
                    continue
                # Entries give the CPU's by-products. Some are empty there, or only elsewhere.
                is_other = fake is not fakes[0] and not fake.is_cpu and ours is not None
                if ours is None or (is_other and ours.size != math.prod(sizes.shape_of(fake))):
                    self._fakes.pair(fake, None)
                else:
                    self._fakes.pair(fake, _conformed(ours, fake))
        return result


def _has_float8(tree: Any) -> bool:
    kinds = (getattr(x, "dtype", x) for x in tree_leaves(tree))
    return any(isinstance(x, torch.dtype) and x in float8.FORMATS for x in kinds)


def _with_defaults(func: Any, args: Any) -> list[Any]:
    """The dispatcher drops trailing arguments that equal their defaults."""
    missing = func._schema.arguments[len(args) :]
    return [*args, *(x.default_value for x in missing if not x.kwarg_only)]


def _conformed(ours: Tensor, fake: torch.Tensor) -> Tensor:
    """PyTorch has the last word on dtypes."""
    shape = sizes.shape_of(fake)
    assert ours.size == math.prod(shape), f"{ours.shape} is not {shape}"
    if ours._weak or ours.dtype != HELD_AS[fake.dtype]:
        ours = wrap(cast(node_of(ours), HELD_AS[fake.dtype]))
    return ours if ours.shape == shape else ours.reshape(shape)
