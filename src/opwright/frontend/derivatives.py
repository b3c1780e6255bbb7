"""`backward`, `grad` and `value_and_grad`: on the tape when eager, on the graph when tracing."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opwright.autodiff.reverse import varying, vjp
from opwright.errors import ArgumentError, DTypeError, GradientError, ShapeError
from opwright.frontend import tape
from opwright.frontend.context import current, recording_gradients
from opwright.frontend.hosts import common_host, host_of
from opwright.frontend.primitive import primitive
from opwright.frontend.tape import TENSORS, Leaf
from opwright.frontend.tensor import METHODS, Array, Tensor, memory_of
from opwright.frontend.trace import Trace, node_of, wrap
from opwright.frontend.trees import leaves, map_leaves
from opwright.frontend.views import clone, detach
from opwright.ir import dtypes, ops
from opwright.ir.graph import ordered
from opwright.ir.node import apply, cast


@primitive
def stop_gradient(x: Array) -> Array:
    """`x`, as a constant to every derivative."""
    return wrap(apply(ops.STOP_GRADIENT, node_of(x)), weak=getattr(x, "_weak", False))


def backward(output: Tensor, gradient: Array, keep: bool | None, record: bool) -> None:
    if gradient is None and output.size != 1:
        raise ShapeError(
            f"backward needs a single number, but got shape {output.shape}. Sum it, or pass the "
            "incoming gradient."
        )
    if gradient is not None and (given := tuple(np.shape(gradient))) != output.shape:
        raise ShapeError(f"backward got a gradient of shape {given} for shape {output.shape}.")
    if not output.requires_grad:
        raise GradientError("This tensor was not computed from any that requires a gradient.")
    keep = record if keep is None else keep
    if current.trace:
        _backward_in_trace(current.trace, output, gradient, keep, record)
        return
    seed = Tensor(np.ones(output.shape, output.dtype))
    with recording_gradients(record):
        if gradient is not None:
            seed.copy_(gradient)
    start = tape.edge_of(output)
    assert start is not None
    found = tape.propagate(start, seed, None, keep=keep, record=record)
    with recording_gradients(record):
        for (leaf, _), total in found.items():
            assert isinstance(leaf, Leaf)
            leaf.tensor._grad = tape.accumulate(leaf.tensor._grad, total)


def _backward_in_trace(
    trace: Trace, output: Tensor, gradient: Array, keep: bool, record: bool
) -> None:
    with recording_gradients(True):
        node = trace.read(output)
    seed = node.like(1) if gradient is None else cast(node_of(gradient), node.dtype)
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
        leaf.grad = trace.wrap(total if record else apply(ops.STOP_GRADIENT, total))


METHODS["backward"] = backward


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    for tensor in tensors:
        if set_to_none:
            tensor.grad = None
        elif (gradient := tensor.grad) is not None:
            gradient.detach().copy_(0.0)


def value_and_grad(
    fn: Callable[..., Array], argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[Array, Any]]:
    """A function that gives `fn`'s value, a single number, and its gradient for `argnums`."""
    positions = [argnums] if isinstance(argnums, int) else list(argnums)

    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= n < len(args) for n in positions):
            raise ArgumentError(f"grad was asked for argument {argnums} of only {len(args)}.")
        chosen = {n % len(args): map_leaves(_variable, args[n]) for n in positions}
        with recording_gradients(True):
            value = fn(*(chosen.get(n, arg) for n, arg in enumerate(args)), **kwargs)
        if not isinstance(value, Tensor) or value.shape != () or value.dtype.kind != "f":
            got = f"{value.dtype} {value.shape}" if host_of(value) else type(value).__name__
            raise ShapeError(f"grad needs a function that returns a single float, but got {got}.")
        value, found = _differentiate(value, leaves(chosen))
        remaining = iter(found)
        gradients = map_leaves(lambda _: next(remaining), chosen)
        picked = tuple(gradients[n % len(args)] for n in positions)
        return value, picked[0] if isinstance(argnums, int) else picked

    @functools.wraps(fn, updated=())
    def on_any_arrays(*args: Any, **kwargs: Any) -> Any:
        hosts = [host for leaf in leaves((args, kwargs)) if (host := host_of(leaf))]
        host = TENSORS if current.trace else common_host("grad", hosts, TENSORS)
        if host is TENSORS:
            return on_tensors(*args, **kwargs)
        if not host.yields:
            # As one primitive, it takes part in the other library's autodiff.
            return primitive(on_tensors)(*args, **kwargs)
        args, kwargs = map_leaves(_as_tensor, (args, kwargs))
        result = on_tensors(*args, **kwargs)
        if any(x.requires_grad for x in leaves(result)):
            return result  # It depends on a tensor from outside, whose gradient must not be cut.
        return map_leaves(lambda x: host.from_numpy(memory_of(x)), result)

    return on_any_arrays


def grad(fn: Callable[..., Array], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """A function that gives the gradient of `fn`, which must return a single number. It nests."""
    both = value_and_grad(fn, argnums)

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient


def _as_tensor(value: Any) -> Any:
    host = host_of(value)
    return TENSORS.from_numpy(host.to_numpy(value)) if host and host is not TENSORS else value


def _variable(value: Any) -> Tensor:
    """The same value under a new identity, so that nested gradients cannot be confused."""
    if current.trace:
        x = current.trace.adopt(value)
    else:
        x = Tensor(np.array(value, dtypes.float32)) if type(value) is float else _as_tensor(value)
        x = Tensor(np.array(x)) if isinstance(x, np.floating) else x
    if not isinstance(x, Tensor) or x.dtype.kind != "f":
        got = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise DTypeError(f"grad can only differentiate against floats, but got {got}.")
    if current.trace:
        return wrap(apply(ops.ALIAS, node_of(x)), weak=x._weak)
    if x.requires_grad and current.records_gradients:
        copy: Tensor = clone(x)
        return copy
    return detach(x).requires_grad_()


def _differentiate(value: Tensor, variables: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    if trace := current.trace:
        with recording_gradients(True):
            node, sources = trace.read(value), [trace.read(x) for x in variables]
        nodes = zip(vjp([node], [node.like(1)], sources), sources, variables, strict=True)
        return value, [wrap(found or source.like(0), weak=x._weak) for found, source, x in nodes]

    start, targets = tape.edge_of(value), [edge for x in variables if (edge := tape.edge_of(x))]
    gradients, matters_outside = {}, False
    if start:
        own = {edge.entry for edge in targets}
        others = (x for x in tape.reachable(start) if isinstance(x, Leaf) and x not in own)
        matters_outside = current.records_gradients and next(others, None) is not None
        seed = Tensor(np.ones((), value.dtype))
        gradients = tape.propagate(start, seed, targets, keep=True, record=matters_outside)
    results = [
        gradients[edge] if edge in gradients else Tensor(np.zeros(x.shape, x.dtype))
        for edge, x in zip(targets, variables, strict=True)
    ]
    return value if matters_outside else detach(value), results
