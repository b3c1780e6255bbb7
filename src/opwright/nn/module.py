"""`Module`: a tree of named parameters and buffers."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

from opwright.errors import ArgumentError, DTypeError, NewParameterError, ShapeError, TraceError
from opwright.extras import extra
from opwright.frontend.tensor.tensor import Array, Tensor, held_by
from opwright.frontend.transforms.derivatives import clear_gradients
from opwright.ir import dtypes
from opwright.ops import create
from opwright.ops.convert import device_and_dtype
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current, no_grad
from opwright.signals import uninterrupted

Member: TypeAlias = "Tensor | Module"
"""A tensor that is not a `Parameter` is a buffer."""
_Named = TypeVar("_Named")
_ABSENT = object()

_setting_modes: ContextVar[tuple[Module, ...]] = ContextVar("setting_modes", default=())
"""Those whose `train` is running. A child may hold a reference back to one."""


class Parameter(Tensor):
    """A tensor that a module lists as one of its own when it is assigned to an attribute."""

    def __init__(self, data: Array, requires_grad: bool = True) -> None:
        if current.trace:
            raise NewParameterError(current.trace.name)
        super().__init__(held_by(_own_copy(data)))
        self.requires_grad = requires_grad


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """The base of layers and models. A subclass assigns its members and defines `forward`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise DTypeError(f"{cls.__name__} takes no arguments.")
        module = super().__new__(cls)
        vars(module).update(_members={}, _persists={}, training=True)
        return module

    _members: dict[str, Member]
    _persists: dict[str, bool]
    """For the name of each buffer, even one that is None: whether `state_dict` lists it."""
    training: bool
    """Whether dropout drops and batch norm learns."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """What a call of the module computes. A subclass defines it."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __repr__(self) -> str:
        return _described(self)

    # Members

    def __getattr__(self, name: str) -> Any:
        try:
            return self._members[name]
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter | Module):
            self._set_member(name, value)
            self._persists.pop(name, None)
        elif name in self._persists and value is not None:
            # `self.count += 1` has updated the buffer in place, and now assigns it to itself.
            if value is not getattr(self, name):
                self._set_member(name, _as_buffer(name, value))
        else:
            self._set_plain(name, value)

    def _set_member(self, name: str, member: Member) -> None:
        if hasattr(type(self), name) or name == "training":
            raise ArgumentError(f"'{name}' is taken by the class {type(self).__name__}.")
        vars(self).pop(name, None)
        self._members[name] = member

    def _set_plain(self, name: str, value: Any) -> None:
        if name in self._members:
            if value is not None and name not in vars(self):
                raise DTypeError(
                    f"'{name}' must stay a Parameter, a Module or None. To change a parameter's "
                    "values, use .copy_() under ow.no_grad()."
                )
            del self._members[name]
        # `checkpoint(layer)` is not a module, but the layer's parameters must still be found.
        inner = inspect.unwrap(value) if callable(value) else None
        if isinstance(inner, Module) and inner not in self.modules():
            self._members[name] = inner
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._members.pop(name, None) is None or name in vars(self):
            super().__delattr__(name)
        self._persists.pop(name, None)

    def register_buffer(self, name: str, tensor: Array, persistent: bool = True) -> None:
        """Adds state that is not trained. `state_dict` lists it if it is `persistent`."""
        self._check_name(name, may_replace=name in self._persists)
        if tensor is None:
            self._set_plain(name, None)
        else:
            self._set_member(name, _as_buffer(name, tensor))
        self._persists[name] = persistent

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """As assigning an attribute, but a name that something else has taken is an error."""
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """As assigning an attribute, but a name that something else has taken is an error."""
        self._register(name, module, Module)

    def _register(self, name: str, member: Member | None, kind: type) -> None:
        if member is not None and not isinstance(member, kind):
            raise DTypeError(f"{name!r} must be a {kind.__name__}, not {type(member).__name__}.")
        self._check_name(name, may_replace=isinstance(self._members.get(name), kind))
        setattr(self, name, member)

    def _check_name(self, name: str, *, may_replace: bool) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ArgumentError(f"A member's name must be a string with no dot, not {name!r}.")
        if not may_replace and getattr(self, name, None) is not None:
            raise ArgumentError(f"'{name}' is taken by another attribute of {type(self).__name__}.")

    # Walking the tree

    def _own(self, kind: type[_Named]) -> list[tuple[str, _Named]]:
        return [(name, x) for name, x in self._members.items() if isinstance(x, kind)]

    def _walk(self, path: str = "", above: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Every module under every name. A reference back to a parent is not followed."""
        yield path, self
        for name, child in self._own(Module):
            if child not in (self, *above):
                yield from child._walk(_joined(path, name), (self, *above))

    def _tensors(
        self, prefix: str = "", *, recurse: bool = True, only_saved: bool = False
    ) -> Iterator[tuple[str, Tensor]]:
        """Every tensor under every name: a module's parameters, its buffers, then its children."""
        for path, module in self._walk(prefix) if recurse else [(prefix, self)]:
            for name, x in sorted(module._own(Tensor), key=lambda own: _is_buffer(own[1])):
                if not only_saved or module._persists.get(name, True):
                    yield _joined(path, name), x

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """This module, whose name is empty, and all those below it, each once."""
        return _each_once(self._walk())

    def modules(self) -> Iterator[Module]:
        """This module and all those below it, each once."""
        return iter([module for _, module in self.named_modules()])

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, each once, under its first name."""
        return _each_once(self._own(Module))

    def children(self) -> Iterator[Module]:
        """The modules directly below this one, each once."""
        return (child for _, child in self.named_children())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """A parameter with several names comes once, under the first."""
        tensors = self._tensors(prefix, recurse=recurse)
        return _each_once((name, x) for name, x in tensors if isinstance(x, Parameter))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, frozen ones too. Without `recurse`, only this module's own."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        """A buffer with several names comes once, under the first."""
        tensors = self._tensors(prefix, recurse=recurse)
        return _each_once((name, x) for name, x in tensors if _is_buffer(x))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Each buffer once, persistent or not. Without `recurse`, only this module's own."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Calls `fn` once on each module, on children before their parent."""
        seen = set()

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen.add(id(module))
                for child in module.children():
                    visit(child)
                fn(module)

        visit(self)
        return self

    # Training

    def train(self, mode: bool = True) -> Self:
        """Sets `training`, and calls each child's `train`, which a subclass may override."""
        self.training = mode
        above: tuple[Module, ...] = (*_setting_modes.get(), self)
        token = _setting_modes.set(above)
        try:
            for child in self.children():
                if child not in above:
                    child.train(mode)
        finally:
            _setting_modes.reset(token)
        return self

    def eval(self) -> Self:
        """`train(False)`. It does not stop gradients: use `ow.no_grad()` for that."""
        return self.train(False)

    @uninterrupted()
    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    @uninterrupted()
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the parameters' gradients, or without `set_to_none` fills them with zeros."""
        clear_gradients(self.parameters(), set_to_none)

    # State

    @uninterrupted()
    def to(self, target: Any = None, dtype: Any = None, *, device: str | None = None) -> Self:
        """Moves tensors and their gradients, and converts floats. Each stays the same object."""
        device, dtype = device_and_dtype(target, dtype, device)
        if dtype is not None and dtypes.kind(dtype) != "f":
            raise DTypeError(f"A module converts only to a float dtype, not to {dtype}.")
        if current.trace:
            raise TraceError("A module cannot move or change its dtype while it is being traced.")
        for _, x in self._tensors():
            kept = dtype is None or dtypes.kind(x.dtype) != "f"
            if (form := (device or x.device, x.dtype if kept else dtype)) != (x.device, x.dtype):
                x._convert(*form)
        return self

    def to_torch(self) -> Any:
        """A `torch.nn.Module` that runs this one on our kernels, in its tensors' memory."""
        theirs = extra("opwright.bridges.torch.eager.module", "torch").TorchModule(self)
        for path, module in self._walk():
            if type(module)._translate_state is not Module._translate_state:
                theirs.get_submodule(path).register_load_state_dict_pre_hook(_translate_for_torch)
        return theirs

    def state_dict(self) -> dict[str, Tensor]:
        """Every parameter and persistent buffer under every name, in the same memory."""
        return {name: x.detach() for name, x in self._tensors(only_saved=True)}

    def load_state_dict(
        self, state_dict: Mapping[str, Array], strict: bool = True
    ) -> IncompatibleKeys:
        """Copies the values in. Nothing changes unless all shapes fit and, if `strict`, names."""
        own, state_dict = self.state_dict(), dict(state_dict)
        for path, module in self._walk():
            module._translate_state(state_dict, _joined(path, ""))
        missing = [name for name in own if name not in state_dict]
        unexpected = [name for name in state_dict if name not in own]
        if strict and (missing or unexpected):
            raise ArgumentError(
                f"The state does not fit {type(self).__name__}. Missing: {sorted(missing)}. "
                f"Unexpected: {sorted(unexpected)}."
            )
        values = {name: create.tensor(x) for name, x in state_dict.items() if name in own}
        for name, value in values.items():
            if value.shape != own[name].shape:
                raise ShapeError(f"'{name}' needs shape {own[name].shape}, not {value.shape}.")
            if value.dtype.kind == "c" and own[name].dtype.kind != "c":
                raise DTypeError(f"'{name}' holds {own[name].dtype}, so cannot take {value.dtype}.")
        with no_grad(), uninterrupted():
            for name, value in values.items():
                own[name].copy_(value)
        return IncompatibleKeys(missing, unexpected)

    def _translate_state(self, state: dict[str, Any], prefix: str) -> None:
        """A module that loads other formats rewrites its entries of `state`, and not itself."""


def _translate_for_torch(part: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    part._module._translate_state(state, prefix)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _each_once(named: Iterable[tuple[str, _Named]]) -> Iterator[tuple[str, _Named]]:
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member


def _is_buffer(x: Tensor) -> bool:
    return not isinstance(x, Parameter)


def _as_buffer(name: str, value: Array) -> Tensor:
    if current.trace:
        raise TraceError(
            f"The buffer '{name}' cannot be replaced while it is being traced. Update it in "
            "place, with .copy_()."
        )
    if not library_of(value):
        raise DTypeError(f"The buffer '{name}' must be an array, not {type(value).__name__}.")
    # A view is copied, since traces would read its base even after `to` or `to_torch`.
    owns_memory = type(value) is Tensor and value._base is None
    return value if owns_memory else _own_copy(value)


def _own_copy(data: Array) -> Tensor:
    return create.tensor(data, device=data.device if isinstance(data, Tensor) else "cpu")


def _described(module: Module, above: tuple[Module, ...] = ()) -> str:
    """A module's class and settings, then a line for each child."""
    name, settings = type(module).__name__, _settings(module)
    if module in above:
        return f"{name}(...)"
    children = [
        f"({key}): {_described(member, (module, *above))}"
        for key, member in module._members.items()
        if not isinstance(member, Tensor)
    ]
    if not children:
        return f"{name}({settings})"
    lines = "\n".join([settings, *children] if settings else children)
    return f"{name}(\n{textwrap.indent(lines, '  ')}\n)"


def _settings(module: Module) -> str:
    """The constructor's arguments that the module keeps as plain attributes of the same name."""
    if extra_repr := getattr(type(module), "extra_repr", None):
        return str(extra_repr(module))
    shown = []
    for name, argument in inspect.signature(type(module).__init__).parameters.items():
        value = getattr(module, name, _ABSENT)
        if isinstance(argument.default, bool) and isinstance(value, Tensor | None):
            value = value is not None  # `bias=True` is kept as the bias itself.
        if isinstance(value, int | float | str | tuple | None):
            shown.append(f"{name}={value!r}")
    return ", ".join(shown)
