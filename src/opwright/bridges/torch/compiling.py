"""The library op that stands for every primitive in `torch.compile`, `torch.export`, `make_fx`.

Its first argument names a *recipe*, which gives the operation for any shapes. One graph then serves
all batch sizes, provided that the op's fake form gives symbolic sizes too.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from opwright.bridges.torch import memory, portable, sizes
from opwright.errors import TraceError
from opwright.frontend import derived
from opwright.frontend.context import current
from opwright.frontend.hosts import blank, host_of
from opwright.frontend.operation import Flags, Operation
from opwright.frontend.primitive import BY_NUMBER, Primitive
from opwright.frontend.trees import leaves, map_leaves
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape

Forms = Sequence[tuple[Shape, DType]]
Recipe = Callable[[Forms], Operation]

_recipes: dict[str, Recipe] = {}


def forms_of(tensors: Sequence[torch.Tensor]) -> Forms:
    return [(sizes.present(x.shape), memory.FROM_TORCH[x.dtype]) for x in tensors]


def operation_named(name: str, forms: Forms) -> Operation:
    if name not in _recipes:
        raise TraceError(
            f"The op {name} was recorded in another process. To export a graph that needs no "
            "Opwright, do so under ow.portable()."
        )
    return _recipes[name](forms)


@torch.library.custom_op("opwright::call", mutates_args=())
def _op(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    operation = operation_named(name, forms_of(tensors))
    sizes.verify(name, tensors, operation)
    return list(
        (memory.run if all(map(memory.is_plain, tensors)) else portable.run)(operation, tensors)
    )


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


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.name, tensors = inputs
    ctx.wanted = tuple(x.requires_grad for x in tensors)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, given: list[torch.Tensor | None]) -> Any:
    """It starts again from the inputs, since what is worth saving changes with the shapes."""
    name, wanted, present = ctx.name, ctx.wanted, tuple(g is not None for g in given)
    backward = f"{name} back {_bits(wanted)} {_bits(present)}"
    _recipes[backward] = lambda forms: derived.gradient(
        operation_named(name, forms[: len(wanted)]), wanted, present
    )
    found = iter(_op(backward, [*ctx.saved_tensors, *(g for g in given if g is not None)]))
    return None, [next(found) if flag else None for flag in wanted]


def _bits(flags: Flags) -> str:
    return "".join(str(int(flag)) for flag in flags)


_op.register_autograd(_backward, setup_context=_keep)


def _named(title: str, identity: object, example: Operation, recipe: Recipe) -> str:
    """PyTorch caches compiled graphs between processes, so the name must cover the content."""
    name = f"{title} {hashlib.sha256(f'{identity}{example.graph}'.encode()).hexdigest()[:16]}"
    _recipes[name] = recipe
    return name


def record(operation: Operation, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For just these shapes."""
    expected = forms_of(tensors)

    def recipe(forms: Forms) -> Operation:
        if forms != expected:
            raise TraceError(f"This op was recorded for {expected}, and cannot run on {forms}.")
        return operation

    return _recorded(_named("operation", "", operation, recipe), tensors)


def _recorded(name: str, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    tracked = torch.is_grad_enabled() and current.records_gradients
    outputs: list[torch.Tensor] = _op(name, [x if tracked else x.detach() for x in tensors])
    return outputs


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def while_compiling(number: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    primitive = BY_NUMBER[number]
    args, kwargs = map_leaves(
        lambda x: int(x) if isinstance(x, torch.SymInt) else x, (tuple(args), dict(kwargs))
    )
    given = leaves((args, kwargs))
    only_torch = all(isinstance(x, torch.Tensor) or not host_of(x) for x in given)
    is_special = (
        current.portable or primitive.has_backends or torch._C._are_functorch_transforms_active()
    )
    if is_special or not only_torch or not any(isinstance(x, torch.Tensor) for x in given):
        return primitive.run(*map_leaves(_fixed, (args, kwargs)))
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

    def sorted_for(forms: Forms) -> Any:
        blanks = (blank(*form) for form in forms)
        return primitive.sorted(*map_leaves(lambda x: next(blanks) if x is _Hole else x, template))

    call = sorted_for(forms_of(tensors))
    traced, remaining = primitive.traced(call), iter(tensors)
    inputs = [
        next(remaining)
        if host
        else torch.tensor(value, dtype=memory.TO_TORCH[np.asarray(value).dtype])
        for value, host in zip(call.values, call.hosts, strict=True)
    ]
    inputs += [memory.new_key()] if traced.draws else []
    places = [n for n, host in enumerate(call.hosts) if host]

    def recipe(forms: Forms) -> Operation:
        return primitive.traced(sorted_for([forms[n] for n in places])).operation

    name = _named(primitive.signature.name, (primitive.number, call.key), traced.operation, recipe)
    return traced.result.fill(_recorded(name, inputs))
