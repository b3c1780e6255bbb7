"""How a module prints."""

from __future__ import annotations

import inspect
import textwrap
from typing import TYPE_CHECKING

from opwright.frontend.tensor.tensor import Tensor

if TYPE_CHECKING:
    from opwright.nn.module import Module

_ABSENT = object()


def describe(module: Module, above: tuple[Module, ...] = ()) -> str:
    """Its class and settings, then a line for each child."""
    name, settings = type(module).__name__, _settings(module)
    if module in above:
        return f"{name}(...)"
    children = [
        f"({key}): {describe(member, (module, *above))}"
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
