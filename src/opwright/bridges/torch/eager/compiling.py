"""The library op that stands for every primitive in `torch.compile`, `torch.export`, `make_fx`.

Its first argument names a *recipe*, which gives the operation for any shapes. One graph then serves
all batch sizes, provided that the op's fake form gives symbolic sizes too. For an export, the name
also holds the graphs, from which another process makes the recipe.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode, flop_registry, register_flop_formula

from opwright.bridges.torch.eager import memory, portable, routes, shipping, sizes
from opwright.bridges.torch.eager.frames import unread
from opwright.errors import TraceError
from opwright.frontend.exported.writing import Writer
from opwright.frontend.tracing.arguments import Arguments
from opwright.frontend.tracing.primitive import Primitive
from opwright.ir import ops
from opwright.ir.convolution import multiplications
from opwright.ir.encoding import UnexportableError
from opwright.ir.graph import Graph, ordered
from opwright.runtime import derived
from opwright.runtime.array_libraries import blank
from opwright.runtime.context import current, setting
from opwright.runtime.operation import Flags, Form, Operation

Forms = Sequence[Form]


class Recipe(NamedTuple):
    operation: Callable[[Forms, bool], Operation]
    """With its flag set, it gives what it last gave for these forms, as a backward pass needs."""
    shape_rule: Callable[[Forms, sizes.Labels], sizes.ShapeRule] | None = None
    """Without one, it serves just these sizes."""


_recipes: dict[str, Recipe] = {}


def forms_of(tensors: Sequence[torch.Tensor]) -> Forms:
    return [(sizes.present(x.shape), memory.FROM_TORCH[x.dtype]) for x in tensors]


def _recipe(name: str) -> Recipe:
    if name not in _recipes:
        if shipping.MARK not in name:
            raise TraceError(
                f"The op {name} was recorded in another process, and without its graph: not by "
                "torch.export, or with a telemetry probe inside."
            )
        _recipes[name] = recipe_of(shipping.unpacked(name))
    return _recipes[name]


def recipe_of(op: Primitive) -> Recipe:
    def call_for(forms: Forms) -> Arguments:
        return op.sorted(tuple(blank(*form) for form in forms), {})

    def operation(forms: Forms, _: bool) -> Operation:
        with setting("autocast", None):
            bound = op.bound(call_for(forms), fused=True)
        assert bound
        found: Operation = bound[0].operation
        return found

    return Recipe(operation, lambda forms, labels: sizes.shape_rule(op, call_for(forms), labels))


def operation_named(name: str, forms: Forms, *, as_before: bool = False) -> Operation:
    return _recipe(name).operation(forms, as_before)


@torch.library.custom_op("opwright::call", mutates_args=())
def _op(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(routes.run(operation_named(name, forms_of(tensors)), tensors))


@_op.register_fake
def _(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    forms, device = forms_of(tensors), portable.device_of(tensors)
    outputs, (labels, symbols) = operation_named(name, forms).outputs, sizes.labelled(tensors)
    shapes: Sequence[Any] = [shape for shape, _ in outputs]
    if " back " in name:  # Gradients have the shapes of their inputs.
        flags = name.split()[-2]
        shapes = [x.shape for x, flag in zip(tensors, flags, strict=False) if flag == "1"]
    elif symbols and (rule := _recipe(name).shape_rule):
        shapes = rule(forms, labels).applied(symbols)
    else:
        for symbol in symbols:
            torch._check(symbol == symbol.node.hint)
    pairs = zip(shapes, outputs, strict=True)
    return [torch.empty(shape, dtype=memory.TO_TORCH[y[1]], device=device) for shape, y in pairs]


@register_flop_formula(torch.ops.opwright.call, get_raw=True)
def _(name: str, tensors: list[torch.Tensor], **_: Any) -> int:
    """As for PyTorch's own ops, only products count."""
    return _product_flops(operation_named(name, forms_of(tensors)).graph)


# A counter that is already running has made its own copy of the formulas.
for _mode in _get_current_dispatch_mode_stack():
    if isinstance(_counter := getattr(_mode, "counter", None), FlopCounterMode):
        _counter.flop_registry[torch.ops.opwright.call] = flop_registry[torch.ops.opwright.call]


def _product_flops(graph: Graph) -> int:
    total = 0
    for node in ordered(graph.results):
        if node.op in ops.PRODUCTS:
            total += 2 * multiplications(node)
        elif node.op is ops.LOOP:
            total += node.attr.iterations * _product_flops(node.attr.body)
    return total


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.name, tensors = inputs
    ctx.wanted = tuple(x.requires_grad for x in tensors)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


@unread
def _backward(ctx: Any, given: list[torch.Tensor | None]) -> Any:
    """It starts again from the inputs, since what is worth saving changes with the shapes."""
    name, wanted, present = ctx.name, ctx.wanted, tuple(g is not None for g in given)
    backward = f"{name} back {_bits(wanted)} {_bits(present)}"
    _recipes[backward] = Recipe(
        lambda forms, _: derived.gradient(
            operation_named(name, forms[: len(wanted)], as_before=True), wanted, present
        )
    )
    found = iter(_op(backward, [*ctx.saved_tensors, *(g for g in given if g is not None)]))
    return None, [next(found) if flag else None for flag in wanted]


def _bits(flags: Flags) -> str:
    return "".join(str(int(flag)) for flag in flags)


_op.register_autograd(_backward, setup_context=_keep)


def named(title: str, identity: object, example: Operation, recipe: Recipe, graphs: str) -> str:
    """PyTorch caches compiled graphs between processes, so the name must cover the content."""
    name = f"{title} {hashlib.sha256(f'{identity}{example.graph}'.encode()).hexdigest()[:16]}"
    _recipes[name + graphs] = recipe
    return name + graphs


def record(operation: Operation, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For just these shapes."""
    expected = forms_of(tensors)

    def recipe(forms: Forms, _: bool) -> Operation:
        if forms != expected:
            raise TraceError(f"This op was recorded for {expected}, and cannot run on {forms}.")
        return operation

    graphs = ""
    if torch.compiler.is_exporting():
        writer = Writer(operation.name, [[None] * x.ndim for x in tensors])
        with suppress(UnexportableError):
            writer.add_graph(operation.graph)
            graphs = shipping.packed(writer)
    return recorded(named("operation", "", operation, Recipe(recipe), graphs), tensors)


def recorded(name: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # `torch.jit.trace` must record the same under `no_grad`, where it checks itself.
    tracked = (
        torch.is_grad_enabled() or bool(torch._C._get_tracing_state())
    ) and current.records_gradients
    outputs: list[torch.Tensor] = _op(name, [x if tracked else x.detach() for x in tensors])
    return outputs
