"""`backward`: on the tape when eager, and on the graph when tracing."""

from collections.abc import Iterable

import numpy as np

from opwright.autodiff.reverse import varying, vjp
from opwright.errors import DTypeError, GradientError, ShapeError, TraceError
from opwright.frontend.tensor import tape
from opwright.frontend.tensor.methods import METHODS
from opwright.frontend.tensor.tape import Leaf
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.primitive import primitive
from opwright.frontend.tracing.trace import Trace, node_of, without_gradient
from opwright.ir import ops
from opwright.ir.graph import ordered
from opwright.ir.node import apply, cast, rounded
from opwright.runtime.context import current, recording_gradients
from opwright.signals import uninterrupted


@primitive
def stop_gradient(x: Array) -> Array:
    """`x`, as a constant to every derivative."""
    return without_gradient(x)


def backward(output: Tensor, gradient: Array, keep: bool | None, record: bool) -> None:
    if gradient is None and output.size != 1:
        raise ShapeError(
            f"backward needs a single number, but got shape {output.shape}. Sum it, or pass the "
            "incoming gradient."
        )
    if gradient is None and output.dtype.kind == "c":
        raise DTypeError("backward needs a real number. Take .real or abs() of a complex one.")
    if gradient is not None and (given := tuple(np.shape(gradient))) != output.shape:
        raise ShapeError(f"backward got a gradient of shape {given} for shape {output.shape}.")
    if not output.requires_grad:
        raise GradientError("This tensor was not computed from any that requires a gradient.")
    keep = record if keep is None else keep
    if current.trace:
        _backward_in_trace(current.trace, output, gradient, keep, record)
        return
    seed = tape.moved(Tensor(np.ones(output.shape, output.dtype)), output.device)
    with recording_gradients(record):
        if gradient is not None:
            seed.copy_(gradient)
    start = tape.edge_of(output)
    assert start is not None
    found = tape.propagate({start: seed}, None, keep=keep, record=record)
    with recording_gradients(record), uninterrupted(), tape.ACCUMULATING:
        for (leaf, _), total in found.items():
            assert isinstance(leaf, Leaf)
            leaf.tensor._grad = tape.accumulate(leaf.tensor._grad, total)


def _backward_in_trace(
    trace: Trace, output: Tensor, gradient: Array, keep: bool, record: bool
) -> None:
    if trace.scope:
        raise TraceError("backward cannot run inside scan, chunked or checkpoint. Call it after.")
    with recording_gradients(True):
        node = trace.read(output)
    seed = node.like(1) if gradient is None else cast(node_of(gradient), node.dtype)
    tracked, is_recording = trace.tracked_inputs()
    if is_recording and node in varying(ordered([node]), tracked):
        raise GradientError(
            f"backward inside the primitive {trace.name} cannot leave gradients outside it. Use "
            "ow.grad, or ow.jit."
        )
    sources = dict(trace.leaves)
    if not keep:
        passed = varying(ordered([node]), sources).difference(sources)
        trace.freed.update(x for x in passed if x.op not in ops.VIEWS)
    for leaf, total in zip(sources.values(), vjp([node], [seed], list(sources)), strict=True):
        if total is None:
            continue
        if not leaf._is_leaf_with_grad:
            raise GradientError(
                f"backward inside {trace.name} reached a tensor that was computed outside it. "
                "Compute that tensor inside too, or detach it."
            )
        if (earlier := leaf.grad) is not None:
            total = trace.read(earlier) + total
        total = rounded(total, total.dtype)
        leaf.grad = trace.wrap(total if record else apply(ops.STOP_GRADIENT, total))


METHODS.update(backward=backward)


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    for tensor in tensors:
        if set_to_none:
            tensor.grad = None
        elif (gradient := tensor.grad) is not None:
            gradient.detach().copy_(0.0)
