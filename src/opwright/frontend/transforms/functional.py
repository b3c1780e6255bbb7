"""Derivatives of functions, as in JAX. They nest, and take trees of any library's arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opwright.errors import ArgumentError, DTypeError, GradientError, ShapeError
from opwright.frontend.tensor.tape import TENSORS, moved
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tensor.trees import arranged_as, filled, leaves, map_leaves, outline
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.frontend.tracing.views import converted
from opwright.frontend.transforms.linearised import Linearised, as_tensor, linearise
from opwright.frontend.transforms.staging import StagedCall, run_staged
from opwright.ir import dtypes
from opwright.ir.graph import Graph
from opwright.ir.node import Node, const, placeholder
from opwright.runtime.array_libraries import ArrayLibrary, common_library, library_of, settled
from opwright.runtime.context import current
from opwright.runtime.operation import operation_for

Function = Callable[..., Any]
Positions = int | Sequence[int]


def _library_of_call(name: str, arguments: Any) -> ArrayLibrary:
    libraries = [library for leaf in leaves(arguments) if (library := library_of(settled(leaf)))]
    return TENSORS if current.trace else common_library(name, libraries, TENSORS)


def _returned(library: ArrayLibrary, result: Any) -> Any:
    """As NumPy arrays if those came in, unless that would cut an outer gradient."""
    tensors = [x for x in leaves(result) if isinstance(x, Tensor)]
    if library is TENSORS or any(x.requires_grad for x in tensors):
        return result
    return map_leaves(
        lambda x: library.from_numpy(x.numpy()) if isinstance(x, Tensor) else x, result
    )


def _on_any_arrays(name: str, on_tensors: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        library = _library_of_call(name, (args, kwargs))
        if library is not TENSORS and not library.yields:
            # As one operation, it takes part in the other library's autodiff.
            return run_staged(name, on_tensors, args, kwargs)
        if library is not TENSORS:
            args, kwargs = map_leaves(as_tensor, (args, kwargs))
        return _returned(library, on_tensors(*args, **kwargs))

    return call


def _at_arguments(
    name: str, fn: Function, argnums: Positions, args: Any, kwargs: Any
) -> Linearised:
    positions = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-len(args) <= n < len(args) for n in positions):
        raise ArgumentError(f"{name} was asked for argument {argnums} of only {len(args)}.")

    def of_chosen(chosen: dict[int, Any]) -> Any:
        return fn(*(chosen.get(n, arg) for n, arg in enumerate(args)), **kwargs)

    return linearise(name, of_chosen, {n % len(args): args[n] for n in positions})


def _by_argument(linear: Linearised, found: list[Tensor], argnums: Positions, count: int) -> Any:
    chosen = filled(linear.point, found)
    if isinstance(argnums, int):
        return chosen[argnums % count]
    return tuple(chosen[n % count] for n in argnums)


def _constant_like(y: Tensor, value: int) -> Tensor:
    if current.trace:
        return wrap(const(value, y.dtype, y.shape))
    return moved(Tensor(np.full(y.shape, value, y.dtype)), y.device)


def value_and_grad(
    fn: Callable[..., Array], argnums: Positions = 0
) -> Callable[..., tuple[Array, Any]]:
    """A function that gives `fn`'s value, a single number, and its gradient for `argnums`."""

    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        linear = _at_arguments("grad", fn, argnums, args, kwargs)
        value = linear.value
        if not isinstance(value, Tensor) or value.shape != () or dtypes.kind(value.dtype) != "f":
            got = f"{value.dtype} {value.shape}" if library_of(value) else type(value).__name__
            raise ShapeError(f"grad needs a function that returns a single float, but got {got}.")
        found = linear.pull([_constant_like(value, 1)])
        return value, _by_argument(linear, found, argnums, len(args))

    return functools.wraps(fn, updated=())(_on_any_arrays("grad", on_tensors))


def grad(fn: Callable[..., Array], argnums: Positions = 0) -> Function:
    """A function that gives the gradient of `fn`, which must return a single number."""
    both = value_and_grad(fn, argnums)

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient


def jacobian(fn: Function, argnums: Positions = 0) -> Function:
    """A function that gives the derivative of each element of `fn` by each of `argnums`.

    The result's axes come first, then the argument's. Each row takes one backward pass.
    """

    def on_tensors(*args: Any, **kwargs: Any) -> Any:
        linear = _at_arguments("jacobian", fn, argnums, args, kwargs)
        for y in leaves(linear.value):
            if not isinstance(y, Tensor) or dtypes.kind(y.dtype) != "f":
                got = y.dtype if isinstance(y, Tensor) else type(y).__name__
                raise DTypeError(f"jacobian needs a function that returns floats, but got {got}.")
        blocks = map(linear.jacobians, range(len(linear.outputs)))
        return filled(linear.value, (_by_argument(linear, x, argnums, len(args)) for x in blocks))

    return functools.wraps(fn, updated=())(_on_any_arrays("jacobian", on_tensors))


def hessian(fn: Function, argnums: Positions = 0) -> Function:
    """A function that gives the second derivatives of `fn`."""
    return jacobian(jacobian(fn, argnums), argnums)


def _matched(name: str, what: str, given: Any, models: Any) -> list[Tensor | None]:
    """One tensor for each of those in `models`, with its shape and dtype."""
    given = arranged_as(models, given)
    if len({outline(map_leaves(type, tree)) for tree in (given, models)}) > 1:
        raise ShapeError(f"{name} needs {what}s like {outline(models)}, not {outline(given)}.")
    values, wanted = leaves(given), leaves(models)
    found: list[Tensor | None] = []
    for value, model in zip(values, wanted, strict=True):
        if not (library := library_of(model)):
            continue
        shape, dtype = (model.shape, model.dtype) if library is TENSORS else library.describe(model)
        if value is None or not dtypes.is_inexact(dtype):
            found.append(None)
            continue
        if tuple(np.shape(value)) != shape:
            raise ShapeError(
                f"{name} needs a {what} of shape {shape}, not {tuple(np.shape(value))}."
            )
        if not current.trace and library_of(value := settled(value)) is not library:
            value = library.from_numpy(np.array(value))
        found.append(converted(value, dtype))
    return found


def vjp(fn: Function, *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`fn(*primals)`, and a function from a cotangent of that to one for each of `primals`."""
    library = _library_of_call("vjp", primals)
    if library is not TENSORS and not library.yields:
        return _foreign_vjp(fn, primals)
    if not current.trace:
        # The pullback comes later, and could not see a write to a NumPy array.
        primals = map_leaves(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, primals)
    linear = linearise("vjp", lambda point: fn(*point), primals)

    def pullback(cotangent: Any) -> Any:
        found = linear.pull(_matched("The pullback", "cotangent", cotangent, linear.value))
        return _returned(library, filled(primals, found))

    return _returned(library, linear.value), pullback


def _foreign_vjp(fn: Function, primals: Any) -> tuple[Any, Function]:
    """Two operations on the same arrays. The second recomputes whatever it needs."""
    seeds: list[Node] = []
    pulled: list[Node] = []

    def forward(*point: Any) -> Any:
        linear = linearise("vjp", lambda point: fn(*point), point)
        seeds.extend(placeholder(y.shape, y.dtype) for y in linear.outputs)
        pulled.extend(map(node_of, linear.pull([wrap(x) if x.is_inexact else None for x in seeds])))
        return linear.value

    call = StagedCall("vjp", forward, primals, {})
    library, arrays, value = call.library, call.foreign_arrays, call.run()
    writes = list(map(library.writes_to, arrays))
    backward = Graph((*call.trace.graph(()).inputs, *seeds), tuple(pulled))

    def pullback(cotangent: Any) -> Any:
        if writes != list(map(library.writes_to, arrays)):
            raise GradientError(
                "An array was changed in place after vjp, and its pullback needs it."
            )
        given = zip(_matched("The pullback", "cotangent", cotangent, value), seeds, strict=True)
        filled_in = (
            library.from_numpy(np.zeros(x.shape, x.dtype)) if g is None else g for g, x in given
        )
        return filled(primals, library.call(operation_for(backward), [*arrays, *filled_in]))

    return value, pullback


def jvp(fn: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`fn(*primals)`, and how fast it changes when `primals` move along `tangents`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise DTypeError("jvp needs its primals and its tangents as tuples, one for each argument.")

    def on_tensors(primals: Any, tangents: Any) -> Any:
        linear = linearise("jvp", lambda point: fn(*point), primals)
        directions = _matched("jvp", "tangent", tangents, linear.point)
        moving = [dtypes.is_inexact(y.dtype) for y in linear.outputs]
        zeros = [_constant_like(y, 0) for y in linear.outputs]
        # The pullback is linear, so its own pullback is the same at any point.
        transposed = linearise(
            "jvp",
            lambda some: linear.pull(_spread(some, moving)),
            [y for y, flag in zip(zeros, moving, strict=True) if flag],
        )
        found = _spread(transposed.pull(directions), moving)
        slopes = (
            zero if slope is None else slope for slope, zero in zip(found, zeros, strict=True)
        )
        return linear.value, map_leaves(
            lambda y: next(slopes) if isinstance(y, Tensor) else None, linear.value
        )

    result: tuple[Any, Any] = _on_any_arrays("jvp", on_tensors)(primals, tangents)
    return result


def _spread(values: Sequence[Tensor], places: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in places]
