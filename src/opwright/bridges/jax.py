"""JAX arrays. An operation is a JAX primitive, whose rules bind the same one to derived operations.

Reverse mode in JAX transposes a tangent map, so that is a second primitive. Its transpose is our
backward half, and under `grad` it never runs itself.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from numpy.typing import NDArray

from opwright.bridges.jax_sharding import result_specs
from opwright.bridges.numpy import NUMPY
from opwright.compiler.graph.records import Record
from opwright.errors import DTypeError, TraceError, look_past
from opwright.ir import dtypes, ops
from opwright.ir.build import Bounds
from opwright.ir.dtypes import DType
from opwright.ir.loops import Loop
from opwright.ir.node import Shape
from opwright.ir.ops import Op
from opwright.runtime import array_libraries, derived, generator
from opwright.runtime.context import current
from opwright.runtime.derived import Tangent
from opwright.runtime.operation import Operation
from opwright.targets.reference.evaluator import out_of_bounds
from opwright.targets.reference.portable import Array, OpSet

_NARROW = {
    dtypes.int64: dtypes.int32,
    dtypes.uint64: dtypes.uint32,
    dtypes.float64: dtypes.float32,
    dtypes.complex128: dtypes.complex64,
}


def _varying_axes(arrays: Sequence[Array]) -> frozenset[Any]:
    """The axes of a `shard_map` along which any of these differs from one device to the next."""
    traced = (x for x in arrays if isinstance(x, jax.core.Tracer))
    return frozenset(axis for x in traced for axis in jax.typeof(x).manual_axis_type.varying)


def _made_varying(arrays: Sequence[Array], axes: frozenset[Any]) -> list[Array]:
    """The transpose of this cast is what sums a shared weight's gradient over the devices."""
    if not axes:
        return list(arrays)
    return [jax.lax.pcast(x, tuple(axes - _varying_axes([x])), to="varying") for x in arrays]


class _Jax(OpSet):
    xp = jnp

    def __init__(self, inputs: Sequence[Array]) -> None:
        self._axes = _varying_axes(inputs)

    def function(self, op: Op) -> Any:
        if op is ops.LOG1P:  # XLA's float64 form loses two digits near -0.4.
            return lambda x: jnp.where(abs(x) < 0.25, jnp.log1p(x), jnp.log(1 + x))
        return jax.lax.erf if op is ops.ERF else super().function(op)

    def reduce(self, x: Array, combine: Op, axes: Sequence[int]) -> Array:
        result = super().reduce(x, combine, axes)
        if combine is ops.ADD or not jnp.issubdtype(x.dtype, jnp.floating):
            return result
        # On a CPU, XLA's maximum and minimum of a large array pass over NaN.
        return jnp.where(jnp.isnan(x).any(axes, keepdims=True), jnp.nan, result)

    def from_pairs(self, x: Array) -> Array:
        return jax.lax.complex(x[..., 0], x[..., 1])

    def stop_gradient(self, x: Array) -> Array:
        return x

    def checked(self, index: Array, bad: Array, bounds: Bounds) -> Array:
        def refuse(value: Any) -> Any:
            raise out_of_bounds(bounds, int(value))

        # The host is handed one number, so that a sharded index is not gathered.
        value = jnp.max(index, where=bad, initial=jnp.iinfo(index.dtype).min)
        if not isinstance(bad, jax.core.Tracer):
            return refuse(value) if bad.any() else index
        flag = jax.ShapeDtypeStruct((), bool)
        failed = jax.lax.cond(
            bad.any(), lambda: jax.pure_callback(refuse, flag, value), lambda: False
        )
        return jnp.where(failed, 0, index)

    def live(self, array: Any) -> Array:
        raise _no_telemetry()

    def record(self, records: Sequence[Record], arrays: Sequence[Array]) -> None:
        raise _no_telemetry()

    def scan(
        self, step: Callable[..., Any], carried: list[Array], sliced: list[Array], spec: Loop
    ) -> Any:
        def keeping_types(carry: list[Array], items: list[Array]) -> Any:
            following, results = step(carry, items)
            return _made_varying(following, self._axes), results

        first = _made_varying(carried, self._axes)
        return jax.lax.scan(keeping_types, first, sliced, spec.iterations, spec.reverse)


def _no_telemetry() -> TraceError:
    return TraceError("On JAX arrays, telemetry works only on the CPU and outside ow.portable().")


def _result_types(operation: Operation, wide: bool, **_: Any) -> list[Any]:
    """Unless told otherwise, JAX has no 64-bit types. They are narrowed on the way in and out."""
    forms = operation.outputs
    return [jax.core.ShapedArray(shape, x if wide else _NARROW.get(x, x)) for shape, x in forms]


def _as_jax_ops(*arrays: Array, operation: Operation, wide: bool, **_: Any) -> list[Array]:
    with jax.enable_x64(True):
        results = operation.portable.run(_Jax(arrays), arrays)
        return [
            y.astype(x.dtype) for y, x in zip(results, _result_types(operation, wide), strict=True)
        ]


def _kernel_inputs(operation: Operation, arrays: Sequence[Any]) -> list[NDArray[Any]]:
    return [
        np.asarray(np.asarray(array), x.dtype)
        for array, x in zip(arrays, operation.graph.inputs, strict=True)
    ]


def _as_kernels(*arrays: Array, operation: Operation, wide: bool, **_: Any) -> list[Array]:
    def run(context: Any, buffers: list[Any], *given: Any) -> None:
        inputs, targets = _kernel_inputs(operation, given), [np.asarray(x) for x in buffers]
        pairs = zip(targets, operation.outputs, strict=True)
        outputs = [x if x.dtype == dtype else np.empty(shape, dtype) for x, (shape, dtype) in pairs]
        program = operation.program(tuple(map(array_libraries.strides_of, inputs)))
        program.run([array.ctypes.data for array in (*inputs, *outputs)])
        for target, output in zip(targets, outputs, strict=True):
            if target is not output:
                target[...] = output

    return list(buffer_callback(run, _result_types(operation, wide))(*arrays))


def _lowered_for_cpu(context: Any, *values: Any, portable: bool, **options: Any) -> Any:
    """XLA cannot partition a call of our kernels, and would gather its operands."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        devices = math.prod(n for x, n in axes.mesh.shape.items() if x not in axes.manual_axes)
    else:
        devices = axes.num_devices
    rule = _as_jax_ops if portable or devices > 1 else _as_kernels
    return mlir.lower_fun(rule)(context, *values, **options)


def _on_current_mesh(array: Array) -> Array:
    """Outside `jit`, JAX passes a cotangent into `auto_axes` with its axes still explicit."""
    x, mesh = jnp.asarray(array), jax.sharding.get_abstract_mesh()
    if not (mesh.auto_axes and jax.typeof(x).sharding.mesh.explicit_axes):
        return x
    placed: Any = x.sharding
    return jax.device_put(x, placed.update(mesh=placed.mesh.update(axis_types=mesh.axis_types)))


def _at_once(*arrays: Array, operation: Operation, wide: bool, portable: bool) -> list[Array]:
    devices = {device for x in arrays if getattr(x, "committed", False) for device in x.devices()}
    sharded = any(len(x.devices()) > 1 for x in arrays if isinstance(x, jax.Array))
    if len(devices) > 1 and not sharded:
        raise DTypeError(
            f"A primitive got arrays on the devices {sorted(map(str, devices))}. Move them to one."
        )
    device = next(iter(devices), None)
    if portable or sharded or (device.platform if device else jax.default_backend()) != "cpu":
        return _as_jax_ops(*map(_on_current_mesh, arrays), operation=operation, wide=wide)
    results = NUMPY.call(operation, _kernel_inputs(operation, arrays))
    pairs = zip(results, _result_types(operation, wide), strict=True)
    return [jax.device_put(y.astype(x.dtype, copy=False), device) for y, x in pairs]


def _jvp(primals: Any, tangents: Any, *, operation: Operation, **options: Any) -> tuple[Any, Any]:
    split = operation.differentiable(tuple(type(t) is not ad.Zero for t in tangents))
    outputs = _run.bind(*primals, operation=split.forward, **options)
    values, tangent = (*primals, *outputs), Tangent(split)
    given = (*(values[n] for n in split.saved), *(tangents[n] for n in tangent.moving))
    found = iter(_push.bind(*given, tangent=tangent, **options) if tangent.moving else ())
    slopes = [
        next(found) if tracked and tangent.moving else ad.Zero(jax.typeof(y).to_tangent_aval())
        for y, tracked in zip(outputs, split.tracked, strict=True)
    ]
    return outputs[: len(operation.outputs)], slopes[: len(operation.outputs)]


def _transpose(cotangents: Any, *given: Any, tangent: Tangent, **options: Any) -> list[Any]:
    saved, linear = given[: len(tangent.split.saved)], given[len(tangent.split.saved) :]
    # JAX's complex cotangents are the conjugates of ours.
    present = [jnp.conj(g) for g in cotangents if type(g) is not ad.Zero]
    operation, reaches = tangent.transposed(tuple(type(g) is not ad.Zero for g in cotangents))
    found = dict(
        zip(
            reaches,
            _run.bind(*saved, *present, operation=operation, **options) if reaches else (),
            strict=True,
        )
    )
    pairs = zip(tangent.moving, linear, strict=True)
    return [
        *[None] * len(saved),
        *(
            jnp.conj(found[n]) if n in found and ad.is_undefined_primal(x) else None
            for n, x in pairs
        ),
    ]


def _to_front(arrays: Any, axes: Any) -> tuple[list[Array], int, tuple[bool, ...]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    moved = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return moved, size, tuple(axis is not None for axis in axes)


def _run_batched(
    arrays: Any, axes: Any, *, operation: Operation, **options: Any
) -> tuple[Any, Any]:
    moved, size, flags = _to_front(arrays, axes)
    outputs = _run.bind(*moved, operation=derived.batched(operation, size, flags), **options)
    return outputs, [0] * len(outputs)


def _push_batched(arrays: Any, axes: Any, *, tangent: Tangent, **options: Any) -> tuple[Any, Any]:
    (moved, size, flags), saved = _to_front(arrays, axes), len(tangent.split.saved)
    for n in range(saved, len(moved)):
        moved[n] = moved[n] if flags[n] else jnp.broadcast_to(moved[n], (size, *moved[n].shape))
    outputs = _push.bind(
        *moved,
        tangent=tangent._replace(batches=(*tangent.batches, (size, flags[:saved]))),
        **options,
    )
    return outputs, [0] * len(outputs)


def _pushed_types(tangent: Tangent, wide: bool, **_: Any) -> list[Any]:
    sizes = tuple(size for size, _ in reversed(tangent.batches))
    types = zip(_result_types(tangent.split.forward, wide), tangent.split.tracked, strict=True)
    return [x.update(shape=sizes + x.shape) for x, tracked in types if tracked]


def _varying_like_inputs(rule: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    def types(*given: Any, **options: Any) -> list[Any]:
        found = rule(**options)
        if (model := next((x for x in given if x.manual_axis_type.varying), None)) is None:
            return found
        local = jax.NamedSharding(model.sharding.mesh, jax.P())
        return [y.update(sharding=local, manual_axis_type=model.manual_axis_type) for y in found]

    return types


def _on_tangents(rule: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, tangent, **options: rule(*args, operation=tangent.operation, **options)


_run, _push = Primitive("opwright"), Primitive("opwright_tangent")
for _primitive, _adapted in ((_run, lambda rule: rule), (_push, _on_tangents)):
    _primitive.multiple_results = True
    _primitive.def_impl(_adapted(_at_once))
    ad.primitive_jvps[_primitive] = _adapted(_jvp)
    mlir.register_lowering(_primitive, mlir.lower_fun(_adapted(_as_jax_ops)))
    mlir.register_lowering(_primitive, _adapted(_lowered_for_cpu), platform="cpu")
_run.def_abstract_eval(_varying_like_inputs(_result_types))
_push.def_abstract_eval(_varying_like_inputs(_pushed_types))
batching.primitive_batchers[_run], batching.primitive_batchers[_push] = _run_batched, _push_batched
ad.primitive_transposes[_push] = _transpose


def _bound(operation: Operation, arrays: Sequence[Array], **options: bool) -> Any:
    """On a mesh with explicit axes, XLA shards the inside, and we say how the results lie."""
    bind = functools.partial(_run.bind, operation=operation, **options)
    shardings = [jax.typeof(x).sharding for x in arrays]
    mesh = next((x.mesh for x in shardings if x.mesh.explicit_axes), None)
    if mesh is None:
        return bind(*arrays)
    specs = result_specs(operation.graph, [tuple(x.spec) for x in shardings], mesh.shape)
    results = [jax.NamedSharding(mesh, jax.P(*spec)) for spec in specs]
    spread = jax.sharding.auto_axes(bind, axes=mesh.explicit_axes, out_sharding=results)
    # A `shard_map` that runs op by op cannot change its mesh between two of them.
    return (jax.jit(spread) if mesh.manual_axes else spread)(*arrays)


def _plain(array: Any) -> Any:
    """A random key counts as its two words."""
    return jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else array


class _JaxLibrary(array_libraries.ArrayLibrary):
    name = "JAX"

    def describe(self, array: Any) -> tuple[Shape, DType]:
        array = _plain(array)
        return array.shape, dtypes.as_dtype(array.dtype)

    def requires_grad(self, array: Any) -> bool:
        return isinstance(array, jax.core.Tracer)

    def is_readable(self, array: Any) -> bool:
        return not isinstance(array, jax.core.Tracer)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(_plain(array))

    def from_numpy(self, array: NDArray[Any]) -> Any:
        return jnp.array(array)

    def gradient(self, function: Callable[[list[Any]], Any], point: list[Any]) -> list[Any]:
        return [g.conj() for g in jax.grad(function)(point)]

    def take_keys(self, count: int, arrays: Sequence[Any]) -> Any:
        if not all(map(self.is_readable, arrays)):
            raise TraceError(
                "This op draws random numbers, and JAX is tracing it, which would fix them for "
                "good. Pass key=, as from jax.random.split."
            )
        # Scrambled first, so that JAX may cut it to 32 bits.
        return jnp.array(
            np.random.SeedSequence(generator.take_keys(count).item()).generate_state(1)[0]
        )

    def call(self, operation: Operation, arrays: Sequence[Any]) -> Sequence[Any]:
        arrays = [
            _plain(x) if current.records_gradients else jax.lax.stop_gradient(_plain(x))
            for x in arrays
        ]
        arrays = _made_varying(arrays, _varying_axes(arrays))
        return list(_bound(operation, arrays, wide=jax.enable_x64.value, portable=current.portable))


look_past(jax)
_JAX = _JaxLibrary()
for _class in (jax.Array, jax.core.Tracer):
    array_libraries.register(_class, _JAX)
