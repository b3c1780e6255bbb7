"""The four array libraries that a model can be compiled for. They hold no mathematics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opwright.blueprint.shapes.ports import dtype_of
from opwright.errors import DTypeError
from opwright.extras import extra
from opwright.frontend.tensor.tensor import Array
from opwright.ir import dtypes
from opwright.runtime.array_libraries import library_of

Arrays: TypeAlias = dict[str, Array]
Forward: TypeAlias = Callable[[Arrays], Arrays]

REGISTERED: dict[str, dict[str, tuple[Callable[..., object], Callable[..., object] | None]]] = {}
"""For each key and backend, the function and its gradient."""


class Backend(ABC):
    """`dtype` is that of the weights and inputs for which nothing else is declared."""

    name: ClassVar[str]

    def __init__(self, empty: Array, dtype: Any) -> None:
        library = library_of(empty)
        assert library
        self._library, self.dtype = library, dtype_of(dtype)
        if dtypes.kind(self.dtype) != "f" or self._held(self.dtype) != self.dtype:
            raise DTypeError(f"{self.name} needs a float dtype that it can hold, not {self.dtype}.")

    @classmethod
    def register_primitive(cls, name: str, fn: Callable[..., Any]) -> None:
        """Computes the layers with this key by `fn`, which the library must differentiate."""
        cls._register(name, fn, None)

    @classmethod
    def _register(cls, name: str, fn: Any, gradient: Any) -> None:
        if not (isinstance(name, str) and callable(fn) and callable(gradient or fn)):
            raise DTypeError("register_primitive takes a layer's key, and then a function.")
        REGISTERED.setdefault(name, {})[cls.name] = fn, gradient

    def array(self, data: Any, dtype: Any = None) -> Array:
        """A copy of `data`, in which floats take the backend's dtype unless one is given."""
        values = self.to_numpy(data)
        default = self.dtype if dtypes.kind(values.dtype) == "f" else values.dtype
        return self._placed(np.array(values, default if dtype is None else dtype_of(dtype)))

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """The values of any library's array."""
        return library.to_numpy(array) if (library := library_of(array)) else np.asarray(array)

    def _placed(self, values: NDArray[Any]) -> Array:
        return self._library.from_numpy(values)

    def _own(self, array: Any) -> Array:
        """Another library's array keeps its dtype."""
        if (library := library_of(array)) is self._library:
            return array
        return self.array(array, library and library.describe(array)[1])

    def _held(self, dtype: dtypes.DType) -> dtypes.DType:
        """JAX narrows 64 bits to 32 unless it is told otherwise."""
        return self._library.describe(self._placed(np.zeros(0, dtype)))[1]

    @abstractmethod
    def _copy(self, array: Array) -> Array: ...

    @abstractmethod
    def _detached_copy(self, array: Array) -> Array: ...

    def _pulled_back(
        self, forward: Forward, point: Arrays, cotangents: Mapping[str, Array]
    ) -> tuple[Arrays, Arrays]:
        """`forward(point)` and its gradients, by the library's own autodiff."""
        raise NotImplementedError


class NumpyBackend(Backend):
    """Runs a model on NumPy arrays. Opwright takes the gradients."""

    name = "NumpyBackend"

    def __init__(self, dtype: Any = dtypes.float32) -> None:
        super().__init__(np.zeros(0), dtype)

    @classmethod
    def register_primitive(
        cls, name: str, fn: Callable[..., Any], gradient: Callable[..., Any] | None = None
    ) -> None:
        """`gradient(grad, output, *args)` gives a gradient, or None, for each array of `args`."""
        cls._register(name, fn, gradient)

    def _copy(self, array: Array) -> Array:
        return array.copy()

    _detached_copy = _copy


class TorchBackend(Backend):
    """Runs a model on PyTorch tensors on `device`."""

    name = "TorchBackend"

    def __init__(self, dtype: Any = dtypes.float32, device: Any = "cpu") -> None:
        self._torch, self.device = extra("torch", "torch", self.name), device
        super().__init__(self._torch.zeros(0), dtype)

    def _placed(self, values: NDArray[Any]) -> Array:
        return super()._placed(values).to(self.device)

    def _copy(self, array: Array) -> Array:
        return array.clone()

    def _detached_copy(self, array: Array) -> Array:
        return array.detach().clone()

    def _pulled_back(
        self, forward: Forward, point: Arrays, cotangents: Mapping[str, Array]
    ) -> tuple[Arrays, Arrays]:
        torch = self._torch
        point = {key: x.detach().requires_grad_() for key, x in point.items()}
        with torch.enable_grad():
            outputs = forward(point)
        gradients = {key: torch.zeros_like(x) for key, x in point.items()}
        if reached := [key for key in cotangents if outputs[key].requires_grad and point]:
            ends = [outputs[key] for key in reached], [*point.values()]
            seeds = [cotangents[key] for key in reached]
            found = torch.autograd.grad(*ends, seeds, materialize_grads=True)
            gradients = dict(zip(point, found, strict=True))
        return {key: y.detach() for key, y in outputs.items()}, gradients


class JaxBackend(Backend):
    """Runs a model on JAX arrays."""

    name = "JaxBackend"

    def __init__(self, dtype: Any = dtypes.float32) -> None:
        self._jax = extra("jax", "jax", self.name)
        super().__init__(self._jax.numpy.zeros(0), dtype)

    def _copy(self, array: Array) -> Array:
        return array

    def _detached_copy(self, array: Array) -> Array:
        return self._jax.lax.stop_gradient(array)

    def _pulled_back(
        self, forward: Forward, point: Arrays, cotangents: Mapping[str, Array]
    ) -> tuple[Arrays, Arrays]:
        def split(point: Arrays) -> tuple[Arrays, Arrays]:
            outputs = forward(point)
            return {key: outputs[key] for key in cotangents}, outputs

        _, pull, outputs = self._jax.vjp(split, point, has_aux=True)
        # JAX's complex gradients are the conjugates of the other libraries'.
        (found,) = pull({key: g.conj() for key, g in cotangents.items()})
        return outputs, {key: found[key].conj() for key in point}


class MlxBackend(Backend):
    """Runs a model on MLX arrays."""

    name = "MlxBackend"

    def __init__(self, dtype: Any = dtypes.float32) -> None:
        self._mx = extra("mlx.core", "mlx", self.name)
        super().__init__(self._mx.zeros(0), dtype)

    def _copy(self, array: Array) -> Array:
        return self._mx.array(array)

    def _detached_copy(self, array: Array) -> Array:
        return self._mx.stop_gradient(array)

    def _pulled_back(
        self, forward: Forward, point: Arrays, cotangents: Mapping[str, Array]
    ) -> tuple[Arrays, Arrays]:
        mx = self._mx
        if not (point and cotangents):
            return forward(point), {key: mx.zeros_like(x) for key, x in point.items()}
        outputs: Arrays = {}

        def seeded(*arrays: Array) -> list[Array]:
            outputs.update(forward(dict(zip(point, arrays, strict=True))))
            return [outputs[key] for key in cotangents]

        _, found = mx.vjp(seeded, [*point.values()], [*cotangents.values()])
        return outputs, dict(zip(point, found, strict=True))
