"""The library op that stands for every primitive in `torch.compile`, `torch.export`, `make_fx`.

Its first argument names a *recipe*, which gives the operation for any shapes. One graph then serves
all batch sizes, provided that the op's fake form gives symbolic sizes too.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from opwright.bridges.torch.eager import memory, portable, routes, sizes
from opwright.bridges.torch.eager.frames import unread
from opwright.errors import TraceError
from opwright.ir import ops
from opwright.ir.convolution import multiplications
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Shape
from opwright.runtime import derived
from opwright.runtime.context import current
from opwright.runtime.operation import Flags, Operation

Forms = Sequence[tuple[Shape, DType]]
Recipe = Callable[[Forms, bool], Operation]
"""With its flag set, it gives what it last gave for these forms, as a backward pass needs."""

_recipes: dict[str, Recipe] = {}


def forms_of(tensors: Sequence[torch.Tensor]) -> Forms:
    return [(sizes.present(x.shape), memory.FROM_TORCH[x.dtype]) for x in tensors]


def operation_named(name: str, forms: Forms, *, as_before: bool = False) -> Operation:
    if name not in _recipes:
        raise TraceError(
            f"The op {name} was recorded in another process. To export a graph that needs no "
            "Opwright, do so under ow.portable()."
        )
    return _recipes[name](forms, as_before)


@torch.library.custom_op("opwright::call", mutates_args=())
def _op(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    operation = operation_named(name, forms_of(tensors))
    sizes.verify(name, tensors, operation)
    return list(routes.run(operation, tensors))


@_op.register_fake
def _(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    forms, device = forms_of(tensors), portable.device_of(tensors)

    def result_shapes(shapes: Sequence[Shape]) -> list[Shape]:
        given = [(shape, dtype) for shape, (_, dtype) in zip(shapes, forms, strict=True)]
        return [shape for shape, _ in operation_named(name, given).outputs]

    pairs = zip(
        sizes.inferred(name, result_shapes, tensors),
        operation_named(name, forms).outputs,
        strict=True,
    )
    return [torch.empty(shape, dtype=memory.TO_TORCH[y[1]], device=device) for shape, y in pairs]


@register_flop_formula(torch.ops.opwright.call, get_raw=True)
def _(name: str, tensors: list[torch.Tensor], **_: Any) -> int:
    """As for PyTorch's own ops, only products count."""
    return _product_flops(operation_named(name, forms_of(tensors)).graph)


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
    _recipes[backward] = lambda forms, _: derived.gradient(
        operation_named(name, forms[: len(wanted)], as_before=True), wanted, present
    )
    found = iter(_op(backward, [*ctx.saved_tensors, *(g for g in given if g is not None)]))
    return None, [next(found) if flag else None for flag in wanted]


def _bits(flags: Flags) -> str:
    return "".join(str(int(flag)) for flag in flags)


_op.register_autograd(_backward, setup_context=_keep)


def named(title: str, identity: object, example: Operation, recipe: Recipe) -> str:
    """PyTorch caches compiled graphs between processes, so the name must cover the content."""
    name = f"{title} {hashlib.sha256(f'{identity}{example.graph}'.encode()).hexdigest()[:16]}"
    _recipes[name] = recipe
    return name


def record(operation: Operation, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For just these shapes."""
    expected = forms_of(tensors)

    def recipe(forms: Forms, _: bool) -> Operation:
        if forms != expected:
            raise TraceError(f"This op was recorded for {expected}, and cannot run on {forms}.")
        return operation

    return recorded(named("operation", "", operation, recipe), tensors)


def recorded(name: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tracked = torch.is_grad_enabled() and current.records_gradients
    outputs: list[torch.Tensor] = _op(name, [x if tracked else x.detach() for x in tensors])
    return outputs
