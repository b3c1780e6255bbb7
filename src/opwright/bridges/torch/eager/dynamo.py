"""What `torch.compile` calls in place of a primitive.

Importing this loads PyTorch's compiler, which takes seconds, so eager code must not.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from opwright.bridges.torch.eager import memory, modes, shipping, sizes
from opwright.bridges.torch.eager.compiling import (
    Forms,
    Recipe,
    forms_of,
    named,
    recipe_of,
    recorded,
)
from opwright.cache import Cache
from opwright.errors import TraceError
from opwright.frontend.exported.writing import Writer
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.tracing.primitive import BY_NUMBER, Primitive
from opwright.ir.encoding import UnexportableError
from opwright.runtime.array_libraries import blank, library_of
from opwright.runtime.context import current, setting
from opwright.runtime.operation import Operation

_MOST_FORMS = 512


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def while_compiling(number: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    primitive = BY_NUMBER[number]
    if current.capture or not torch.compiler.is_compiling():
        return primitive.run(tuple(args), dict(kwargs))  # A backend is running Dynamo's graph.
    args, kwargs = map_leaves(
        lambda x: int(x) if isinstance(x, torch.SymInt) else x, (tuple(args), dict(kwargs))
    )
    given = leaves((args, kwargs))
    only_torch = all(isinstance(x, torch.Tensor) or not library_of(x) for x in given)
    is_special = (
        current.portable or primitive.has_backends or torch._C._are_functorch_transforms_active()
    )
    if is_special or not only_torch or not any(isinstance(x, torch.Tensor) for x in given):
        return primitive.run(*map_leaves(_fixed, (args, kwargs)), closed=True)
    return _for_any_sizes(primitive, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def outside_graph(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _fixed(value: Any) -> Any:
    return float(value) if isinstance(value, torch.SymFloat) else value


class _Hole:
    """Where a tensor stood."""


def _for_any_sizes(primitive: Primitive, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    template = map_leaves(
        lambda x: _Hole if isinstance(x, torch.Tensor) else _fixed(x), (args, kwargs)
    )
    tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]

    switches, is_exported = modes.present(), torch.compiler.is_exporting()
    if not any(x.is_cuda for x in tensors):  # The trace sees only blanks, and goes by this.
        switches = switches._replace(gpu_autocast=None)
    flags = primitive.sorted(
        *map_leaves(
            lambda x: (
                torch.empty(0).requires_grad_(x.requires_grad)
                if isinstance(x, torch.Tensor)
                else _fixed(x)
            ),
            (args, kwargs),
        )
    ).gradient_flags()

    def sorted_for(forms: Forms) -> Any:
        blanks = (blank(*form) for form in forms)
        given = map_leaves(lambda x: next(blanks) if x is _Hole else x, template)
        return primitive.sorted(given[0], given[1], flags)

    call = sorted_for(forms_of(tensors))
    with modes.restored(switches):
        traced, remaining = primitive.traced(call), iter(tensors)
    inputs = [
        next(remaining)
        if library
        else torch.tensor(value, dtype=memory.TO_TORCH[np.asarray(value).dtype])
        for value, library in zip(call.values, call.libraries, strict=True)
    ]
    inputs += [memory.new_key()] if traced.draws else []
    places = [n for n, library in enumerate(call.libraries) if library]

    last = Cache[Any, Operation](_MOST_FORMS)
    last.add(tuple(forms_of(tensors)), traced.operation)

    def recipe(forms: Forms, as_before: bool) -> Operation:
        """The compiled graph runs with PyTorch's switches off, and guards nothing of ours."""
        key = tuple(forms[n] for n in places)
        if key not in last or not (as_before or is_exported):
            with setting("autocast", None), modes.restored(switches):
                again = primitive.traced(sorted_for(key))
            if bool(again.draws) != bool(traced.draws) or len(again.result.nodes) != len(
                traced.result.nodes
            ):
                raise TraceError(
                    f"What {primitive.signature.name} reads from outside has changed since "
                    "torch.compile saw it. Pass that as an argument."
                )
            last.add(key, again.operation)
        return last[key]

    rules = Cache[Any, sizes.ShapeRule](_MOST_FORMS)
    graphs, needs_guards = "", True

    def shape_rule(forms: Forms, labels: sizes.Labels) -> sizes.ShapeRule:
        given = tuple(forms[n] for n in places)
        if not (rule := rules.get((given, labels))):
            with setting("autocast", None), modes.restored(switches):
                rule = sizes.shape_rule(primitive, sorted_for(given), labels)
            rules.add((given, labels), rule)
        return rule if needs_guards else rule._replace(relations=[])

    if is_exported:
        forms, (labels, symbols) = forms_of(inputs), sizes.labelled(inputs)
        writer = Writer(primitive.signature.name, labels)
        with suppress(UnexportableError):
            writer.cover(
                primitive,
                lambda values: sorted_for([writer.resized(forms, values)[n] for n in places]),
                sizes.present(symbols),
                closed=True,
            )
            if writer.has_one_shape_rule:
                writer.keep_to_first_rule()
            graphs, needs_guards = shipping.packed(writer), not writer.has_one_shape_rule
    identity = primitive.number, call.key, switches
    # With no guard of PyTorch's, only the stored graphs know where its recorded shapes hold.
    operation = recipe if needs_guards else recipe_of(shipping.unpacked(graphs)).operation
    name = named(
        primitive.signature.name, identity, traced.operation, Recipe(operation, shape_rule), graphs
    )
    return traced.result.fill(recorded(name, inputs))
