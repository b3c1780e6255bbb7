"""MLX arrays. Operations run as MLX's own ops, but with our derivatives and our batching."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from opwright.errors import DTypeError
from opwright.ir import dtypes, ops
from opwright.ir.build import Bounds
from opwright.ir.dtypes import DType
from opwright.ir.node import Shape
from opwright.ir.ops import Op
from opwright.runtime import array_libraries, derived
from opwright.runtime.context import current
from opwright.runtime.derived import Tangent
from opwright.runtime.operation import Operation
from opwright.targets.reference.evaluator import out_of_bounds
from opwright.targets.reference.portable import Array, OpSet

_TO_MLX = {x: getattr(mx, x.name, mx.complex64) for x in dtypes.SUPPORTED} | {
    dtypes.boolean: mx.bool_
}
_FROM_MLX = {theirs: ours for ours, theirs in _TO_MLX.items() if ours != dtypes.complex128}


class _Mlx(OpSet):
    xp = mx

    def __init__(self, arrays: Sequence[Array] = ()) -> None:
        self._arrays = arrays
        self._faults: list[Array] = []
        """For each check that MLX is only tracing, whether it fails."""

    def dtype(self, dtype: DType) -> Any:
        """Apple's GPUs have no float64."""
        is_narrowed = dtype == dtypes.float64 and mx.default_device() != mx.cpu
        return mx.float32 if is_narrowed else _TO_MLX[dtype]

    def function(self, op: Op) -> Any:
        if op is ops.REM:
            return _truncated_remainder
        function = super().function(op)
        if op in (ops.EXP, ops.ERF):
            # On a CPU, MLX's float32 forms are approximations: erf(1e-9) is 0, exp(88.5) infinite.
            return lambda x: function(self.cast(x, dtypes.float64)).astype(x.dtype)
        return function

    def constant(self, array: Any) -> Array:
        dtype = dtypes.as_dtype(array.dtype)
        return mx.array(np.asarray(array, dtypes.widened(dtype), order="C"), self.dtype(dtype))

    def from_pairs(self, x: Array) -> Array:
        return mx.view(mx.contiguous(x.astype(mx.float32)), mx.complex64)[..., 0]

    def stop_gradient(self, x: Array) -> Array:
        return x

    def checked(self, index: Array, bad: Array, bounds: Bounds) -> Array:
        if not _is_readable(bad):
            self._faults.append(bad.any())
        elif bad.any().item():
            raise out_of_bounds(bounds, int(np.array(index)[np.array(bad)][0]))
        return index

    def live(self, array: Any) -> Array:
        """`mx.compile` would keep a metric's present value for ever."""
        if not all(map(_is_readable, self._arrays)):
            self._faults.append(mx.array(True))
        return super().live(array)

    def finished(self, results: list[Array]) -> list[Array]:
        if not self._faults:
            return results
        failed = mx.stack(self._faults).any()
        # MLX has no assertion, but inverting 0 raises. That is for results that cannot hold NaN.
        one = mx.linalg.inv(mx.where(failed, 0.0, 1.0).reshape(1, 1), stream=mx.cpu).reshape(())
        return [
            mx.where(failed, mx.nan, y)
            if mx.issubdtype(y.dtype, mx.floating)
            else y * one.astype(y.dtype)
            for y in results
        ]


def _truncated_remainder(a: Array, b: Array) -> Array:
    """From MLX's, which has the sign of `b`. The most negative integer cannot be negated."""
    if mx.issubdtype(a.dtype, mx.floating):
        return mx.where(a < 0, -(-a % mx.abs(b)), a % mx.abs(b))
    rest = a % b
    return mx.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _is_readable(array: Array) -> bool:
    """MLX tells that it is tracing for `compile` or `vmap` only by refusing to evaluate."""
    try:
        mx.eval(array)
    except ValueError:
        return False
    return True


def _listed(values: Any) -> list[Any]:
    """MLX passes a single argument without its tuple."""
    return list(values) if isinstance(values, tuple | list) else [values]


def _call(operation: Operation, arrays: Sequence[Array]) -> list[Array]:
    @mx.custom_function
    def function(*arrays: Array) -> list[Array]:
        return operation.portable.run(_Mlx(arrays), arrays)

    def linearised(
        primals: list[Array], wanted: Sequence[bool]
    ) -> tuple[Any, list[Array], list[Array]]:
        """MLX is lazy, so of this second forward pass only what is saved ever runs."""
        split = operation.differentiable(tuple(wanted))
        outputs = _call(derived.without_effects(split.forward), primals)
        return split, outputs, [[*primals, *outputs][n] for n in split.saved]

    @function.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> tuple[Array, ...]:
        primals = _listed(primals)
        split, _, saved = linearised(primals, derived.floats_of(operation))
        present = tuple(flag and n < len(cotangents) for n, flag in enumerate(split.tracked))
        backward, reaches = split.backward(present)
        given = [g for g, flag in zip(cotangents, present, strict=False) if flag]
        found = dict(
            zip(reaches, _call(backward, [*saved, *given]) if reaches else (), strict=True)
        )
        return tuple(found[n] if n in found else mx.zeros_like(x) for n, x in enumerate(primals))

    @function.jvp
    def _(primals: Any, tangents: Any) -> list[Array]:
        tangents = _listed(tangents)
        split, outputs, saved = linearised(_listed(primals), [t is not None for t in tangents])
        tangent = Tangent(split)
        slopes = iter(_call(tangent.operation, [*saved, *(tangents[n] for n in tangent.moving)]))
        pairs = zip(outputs[: len(operation.outputs)], split.tracked, strict=False)
        return [next(slopes) if tracked else mx.zeros_like(y) for y, tracked in pairs]

    @function.vmap
    def _(inputs: Any, axes: Any) -> tuple[list[Array], list[int]]:
        pairs = list(zip(_listed(inputs), _listed(axes), strict=True))
        moved = [x if axis is None else mx.moveaxis(x, axis, 0) for x, axis in pairs]
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        outputs = _call(
            derived.batched(operation, size, tuple(axis is not None for _, axis in pairs)), moved
        )
        return outputs, [0] * len(outputs)

    return _listed(function(*arrays))


class _MlxLibrary(array_libraries.ArrayLibrary):
    name = "MLX"

    def describe(self, array: Array) -> tuple[Shape, DType]:
        if array.dtype not in _FROM_MLX:
            raise DTypeError(
                f"The dtype {array.dtype} is not supported. Convert it with .astype()."
            )
        return array.shape, _FROM_MLX[array.dtype]

    def requires_grad(self, array: Array) -> bool:
        """Under `mx.grad` an array has a value, and only this refusal tells that it is traced."""
        try:
            mx.async_eval(mx.expand_dims(array, 0))
        except ValueError:
            return True
        return False

    def is_readable(self, array: Array) -> bool:
        return _is_readable(array)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        dtype = self.describe(array)[1]
        return np.asarray(array.astype(_TO_MLX[dtypes.widened(dtype)])).astype(dtype, copy=False)

    def from_numpy(self, array: NDArray[Any]) -> Array:
        return _Mlx().constant(array)

    def gradient(self, function: Callable[[list[Any]], Any], point: list[Any]) -> list[Any]:
        return list(mx.grad(function)(point))

    def take_keys(self, count: int, arrays: Sequence[Array]) -> Array:
        """From MLX's generator, which `mx.random.seed` controls and `mx.compile` can carry."""
        return mx.random.randint(0, 2**31 - 1, (2,)).view(mx.uint64).reshape(())

    def call(self, operation: Operation, arrays: Sequence[Array]) -> list[Array]:
        return _call(
            operation, arrays if current.records_gradients else [*map(mx.stop_gradient, arrays)]
        )


array_libraries.register(mx.array, _MlxLibrary())
