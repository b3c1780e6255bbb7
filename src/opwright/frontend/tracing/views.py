"""Views that share their base's memory, and writes through them."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np

from opwright.autodiff.rules import RULES
from opwright.compiler.graph.simplify import merge_views
from opwright.errors import DTypeError, GradientError, ShapeError
from opwright.frontend.tensor import tape
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.probabilities import carried, classes_after, note_write
from opwright.frontend.tensor.tape import TENSORS
from opwright.frontend.tensor.tensor import Array, Detachment, Tensor, alias, held_by, memory_of
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.state import tracks_gradient
from opwright.frontend.tracing.trace import as_stored, node_of, source_line, wrap
from opwright.ir import build, dtypes, ops
from opwright.ir.dtypes import DType
from opwright.ir.graph import Graph, ordered
from opwright.ir.node import Node, Shape, apply, cast, const, placeholder, rounded, where
from opwright.ir.strides import Layout, contiguous, through_view
from opwright.runtime.array_libraries import blank, library_of, settled
from opwright.runtime.context import current, recordable
from opwright.runtime.devices import Memory, made_on
from opwright.runtime.operation import Operation, shared
from opwright.targets.reference.evaluator import evaluate_node

_MOST_STEPS = 16


@primitive
def clone(x: Array) -> Array:
    """A copy that shares no memory with `x`. Gradients flow through it."""
    return wrap(node_of(x), weak=x._weak)


def view(x: Tensor, make: Callable[[Node], Node]) -> Tensor:
    """`x` seen through the view ops that `make` builds. A reshape copies where it must."""
    result = make(placeholder(x.shape, x.dtype))
    steps = ordered([result])[1:]
    if not current.records_gradients and result.is_inexact:
        steps.append(apply(ops.STOP_GRADIENT, result))
    base = x if x._base is None else x._base
    always = current.trace and current.trace.reshapes_are_views
    if not always and _layout(base, (*x._steps, *steps)) is None:
        x = base = clone(x)
    chain = _shortened((*x._steps, *steps))
    if current.trace:
        for step in chain:
            step.origin = step.origin or source_line()
        viewed: Tensor = current.trace.wrap(result, weak=x._weak)
    else:
        viewed = Tensor(reduce(_seen_through, steps, held_by(x)))
        viewed._version, viewed._follows_any_device = x._version, x._follows_any_device
    viewed._viewed, viewed._steps = base, chain
    if steps and steps[-1].op is ops.STOP_GRADIENT:
        viewed._detachment = Detachment(viewed.shape)
    elif x is not base and x._detachment:
        viewed._detachment = x._detachment
        viewed._steps_since_detached = _shortened((*x._steps_since_detached, *steps))
    if x._mark:
        carried(x, viewed, lambda logits: view(logits, make), classes_after(steps, x))
    return viewed


def _shortened(steps: tuple[Node, ...]) -> tuple[Node, ...]:
    """The same view. Otherwise, a loop of `x = x[1:]` would take longer with each turn."""
    if len(steps) <= _MOST_STEPS:
        return steps
    node = placeholder(steps[0].inputs[0].shape, steps[0].dtype)
    views = (step for step in steps if step.op in ops.VIEWS)
    for keeps_axes, run in groupby(views, lambda step: step.op in (ops.SLICE, ops.PERMUTE)):
        if keeps_axes:
            node = _sliced_then_permuted(node, run)
            continue
        for step in run:
            node = merge_views(longer := step.with_inputs([node])) or longer
    if any(step.op is ops.STOP_GRADIENT for step in steps):
        node = apply(ops.STOP_GRADIENT, node)
    return tuple(ordered([node])[1:])


def _sliced_then_permuted(node: Node, steps: Iterable[Node]) -> Node:
    order, kept = list(range(node.ndim)), list(map(range, node.shape))
    for step in steps:
        if step.op is ops.PERMUTE:
            order = [order[axis] for axis in step.attr]
        else:
            axis, start, stride = step.attr
            kept[order[axis]] = kept[order[axis]][start::stride][: step.shape[axis]]
    for axis, positions in enumerate(kept):
        node = build.slice_axis(node, axis, positions.start, len(positions), positions.step)
    return build.permute(node, order)


def _seen_through(memory: Memory, step: Node) -> Memory:
    return evaluate_node(step, memory) if isinstance(memory, np.ndarray) else memory.through(step)


def _layout(base: Tensor, steps: tuple[Node, ...]) -> Layout | None:
    layout: Layout | None = Layout(0, getattr(base, "_strides", None) or contiguous(base.shape))
    for step in steps:
        if layout and step.op in ops.VIEWS:
            layout = through_view(step, layout)
    return layout


@recordable
def detach(x: Tensor) -> Tensor:
    """The same memory, through which no gradient flows."""
    base = x if x._base is None else x._base
    if current.trace or base._edge is None:
        return view(x, lambda node: apply(ops.STOP_GRADIENT, node))
    detached: Tensor = carried(x, alias(x), detach)  # A view would keep the tape behind `x` alive.
    return detached


@recordable
def assign(target: Tensor, value: Array) -> None:
    """Overwrites `target`, and so its base and that base's other views."""
    base, value = target if target._base is None else target._base, settled(value)
    if base._has_copied_view:
        raise DTypeError(
            "The .real and .imag of a tensor are not views, nor are PyTorch's unfold, as_strided "
            "and views as another dtype. Write to a .clone()."
        )
    if any(step.op is ops.BROADCAST for step in target._steps):
        raise ShapeError("Cannot write to a broadcast tensor, whose elements share memory.")
    detachment = None if target is base else target._detachment
    recorded = current.records_gradients and not detachment
    if recorded and base._is_leaf_with_grad:
        raise GradientError(
            "Cannot update a leaf that requires a gradient in place. Do it under ow.no_grad()."
        )
    note_write(value, target)
    steps = tape.recipe_of(target._steps)
    if current.trace:
        if isinstance(value, Tensor):  # It may be a view of what is about to change.
            value = wrap(node_of(value), weak=value._weak)
        if detachment:
            _extend_history(target, detachment, value)
        current.trace.write(base, node_of(_written.function(base, value, steps=steps)), recorded)
        return
    if (library := library_of(value)) and library is not TENSORS:
        value = TENSORS.from_numpy(library.to_numpy(value))
    if isinstance(value, Tensor):
        value = tape.moved(value, target.device)
    if not (
        isinstance(value, Tensor) and (value.shape, value.dtype) == (target.shape, target.dtype)
    ):
        value = made_on(target.device, partial(_fitted, value, target.shape, target.dtype))
    if detachment:
        _extend_history(target, detachment, value)
    if recorded and (base._edge or tracks_gradient(value)):
        base._edge = _written(base, value, steps=steps)._edge
    if target.device == "cpu":
        target._version.count += 1
        np.copyto(memory_of(target), memory_of(value))
    else:
        # A kernel of ours, which writes nothing after an index check has failed.
        overlaps = value._span[0] < target._span[1] and target._span[0] < value._span[1]
        source = tape.private_copy(value) if overlaps else value
        tape.run(_assignment(target.shape, target.dtype), [target, source])
    if current.observer:
        written = placeholder(target.shape, target.dtype)
        current.observer(Graph((written,), (written,)), [value], [target])


def _extend_history(target: Tensor, detachment: Detachment, value: Array) -> None:
    """As in PyTorch, gradients follow a write to a detached tensor, but not into its base."""
    if not (current.records_gradients and dtypes.is_inexact(target.dtype)):
        return
    history, steps = detachment.history, tape.recipe_of(target._steps_since_detached)
    is_tracked = isinstance(value, Tensor) and (target._array is None or value.requires_grad)
    if history is None and not is_tracked:
        return
    if trace := current.trace:
        if target._array is not None:
            raise GradientError(
                f"{trace.name} writes to a tensor from outside, and gradients cannot follow that "
                "write. Do it under ow.no_grad(), or return the value."
            )
        if history is None:
            history = detachment.history = wrap(const(0, target.dtype, detachment.shape))
            history._scope = detachment.scope
        trace.write(history, node_of(_written.function(history, value, steps=steps)))
        return
    if history is None:
        history = detachment.history = TENSORS.from_numpy(blank(detachment.shape, target.dtype))
    history._edge = _written(history, value, steps=steps)._edge


@shared
def _assignment(shape: Shape, dtype: DType) -> Operation:
    old, new = placeholder(shape, dtype), placeholder(shape, dtype)
    return Operation(Graph((old, new), (), {0: new}))


def update(target: Tensor, function: Callable[..., Array], other: Array) -> None:
    """`target = function(target, other)`, in place."""
    # The gradient may need the old value, which is about to be overwritten.
    needs_old = not current.trace and current.records_gradients
    needs_old = needs_old and any(
        isinstance(x, Tensor) and x.requires_grad for x in (target, other)
    )
    old = clone(target) if needs_old else target
    result = function(old, old if other is target else other)
    if dtypes.category(result.dtype) > dtypes.category(target.dtype):
        raise DTypeError(f"A result of {result.dtype} does not fit a tensor of {target.dtype}.")
    assign(target, result)


def stored_as(value: Array, dtype: DType) -> Node:
    node = node_of(value)
    if node.is_complex and dtype.kind != "c":
        raise DTypeError(f"Complex values do not fit a tensor of {dtype}. Take their .real.")
    return node if node.dtype == dtype else cast(as_stored(node), dtype)


def fit(value: Array, shape: Shape, dtype: DType) -> Node:
    node = const(value, dtype) if isinstance(value, int) else stored_as(value, dtype)
    while node.ndim > len(shape) and node.shape[0] == 1:
        node = build.reshape(node, node.shape[1:])
    trailing = zip(reversed(node.shape), reversed(shape), strict=False)
    if node.ndim > len(shape) or any(old not in (1, new) for old, new in trailing):
        raise ShapeError(
            f"Cannot write a value of shape {node.shape} to a tensor of shape {shape}."
        )
    return build.broadcast(node, shape)


@primitive
def _fitted(value: Array, shape: Shape, dtype: DType) -> Array:
    return wrap(fit(value, shape, dtype))


def _put_back(view: Node, values: Node) -> Node:
    """`values` where the view's elements came from, and zeros elsewhere: its derivative rule."""
    (placed,) = RULES[view.op](view, values, *view.inputs)
    assert placed is not None
    return placed


@primitive
def _written(base: Tensor, value: Array, *, steps: tuple[Any, ...]) -> Tensor:
    """The new value of `base`, once `value` is written to its view through `steps`."""
    chain = [node_of(base)]
    for op, attr, shape in steps:
        chain.append(Node(op, (chain[-1],), shape, base.dtype, attr))
    new = fit(value, chain[-1].shape, base.dtype)
    covers_all = new.size == base.size
    touched = const(True, dtypes.boolean, new.shape)
    for step in reversed(chain[1:]):
        new, touched = _put_back(step, new), _put_back(step, touched)
    if not covers_all:
        return wrap(where(touched, new, chain[0]))
    return wrap(apply(ops.REPLACE, new, chain[0]) if new.is_inexact else new)


@primitive
def converted(x: Array, dtype: DType) -> Array:
    node = node_of(x)
    return wrap(rounded(node if node.dtype == dtype else as_stored(node), dtype))


METHODS.update(clone=clone, detach=detach, assign=assign, update=update)
