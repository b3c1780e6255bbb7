"""Derivatives held against finite differences."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import ArgumentError, GradientError
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tensor.trees import leaves, map_leaves
from opwright.frontend.transforms.functional import grad
from opwright.ir import dtypes
from opwright.runtime import generator
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import no_grad, recording_gradients

_STEP = 1e-6
_TOLERANCE = 1e-6
_ROUNDING = 50 * np.finfo(np.float64).eps / _STEP
_DIRECTIONS = 3

Function = Callable[[Sequence[Tensor]], list[Tensor]]


def gradcheck(fn: Callable[..., Any], *args: Any, order: int = 1) -> bool:
    """Raises unless the derivatives of `fn`, up to `order`, match finite differences in float64.

    Each float array in `args` is moved in a few random directions, so the cost does not grow with
    its size. Keep the points away from kinks such as that of `relu`.
    """
    if not isinstance(order, int) or order < 1:
        raise ArgumentError(f"gradcheck needs an order of 1 or more, not {order!r}.")
    args = map_leaves(_in_float64, args)
    parameters = list(inspect.signature(fn).parameters)
    names = [
        parameters[n] if len(parameters) >= len(args) else f"argument {n}"
        for n, arg in enumerate(args)
        for _ in filter(_is_float, leaves(arg))
    ]
    point = list(filter(_is_float, leaves(args)))
    if not point:
        raise ArgumentError("gradcheck needs at least one float array among the arguments.")
    first_key = generator.get_rng_state()

    def function(values: Sequence[Tensor]) -> list[Tensor]:
        generator.set_rng_state(first_key)
        fresh = iter(values)
        result = fn(*map_leaves(lambda x: next(fresh) if _is_float(x) else x, args))
        return list(filter(_is_float, leaves(result)))

    random = np.random.default_rng(0)
    checked: Function = function
    with recording_gradients(True):
        for level in range(1, order + 1):
            checked = _check(checked, point, names, level, random)
    return True


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and dtypes.is_inexact(value.dtype)


def _in_float64(value: Any) -> Any:
    if (library := library_of(value)) is None:
        return value
    wide = Tensor(in_full_precision(library.to_numpy(value)))
    return wide.to(value.device) if isinstance(value, Tensor) else wide


def in_full_precision(array: NDArray[Any]) -> NDArray[Any]:
    is_inexact = dtypes.is_inexact(array.dtype)
    return np.array(array, dtypes.promote(array.dtype, dtypes.float64) if is_inexact else None)


def random_like(array: Any, random: np.random.Generator) -> NDArray[Any]:
    draws = random.standard_normal((2, *array.shape))
    return np.asarray(draws[0] + 1j * draws[1] if array.dtype.kind == "c" else draws[0])


def _check(
    function: Function,
    point: list[Tensor],
    names: list[str],
    level: int,
    random: np.random.Generator,
) -> Function:
    """Checks the gradient of a random mix of the outputs, and returns it as the next function."""
    with no_grad():
        weights = [Tensor(random_like(y, random)).to(y.device) for y in function(point)]
    if not weights:
        raise ArgumentError("gradcheck needs a function that returns a float array.")

    def terms(values: Sequence[Tensor]) -> list[Tensor]:
        return [(y * weight).real for y, weight in zip(function(values), weights, strict=True)]

    def flat_terms(n: int, shift: Any) -> Any:
        shifted = Tensor(np.asarray(point[n].numpy() + shift)).to(point[n].device)
        moved = [*point[:n], shifted, *point[n + 1 :]]
        return np.concatenate([term.numpy().ravel() for term in terms(moved)])

    gradient = grad(lambda values: sum(term.sum() for term in terms(values)))
    for n, derived in enumerate(gradient(point)):
        for _ in range(_DIRECTIONS):
            direction = random_like(derived, random)
            above, below = (flat_terms(n, sign * _STEP * direction) for sign in (1, -1))
            measured = (above - below).sum() / (2 * _STEP)
            claimed = (derived.numpy().conj() * direction).real
            allowed = _TOLERANCE * np.linalg.norm(claimed) + _ROUNDING * np.linalg.norm(above)
            if not abs(claimed.sum() - measured) <= allowed + _ROUNDING:
                raise GradientError(
                    f"The derivative of order {level} for '{names[n]}' is {claimed.sum():.9g} in "
                    f"a random direction, but finite differences give {measured:.9g}."
                )
    return lambda values: list(gradient(list(values)))
