"""NumPy arrays, read where they lie."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import DTypeError
from opwright.ir.dtypes import DType, as_dtype
from opwright.ir.node import Shape
from opwright.runtime import array_libraries
from opwright.runtime.array_libraries import Stub
from opwright.runtime.operation import Operation
from opwright.targets.llvm.allocator import address_of, empty


class _NumPyLibrary(array_libraries.ArrayLibrary):
    name = "NumPy"
    yields = True

    def describe(self, array: NDArray[Any]) -> tuple[Shape, DType]:
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise DTypeError("A masked array's mask would be ignored. Pass its .filled() values.")
        return array.shape, as_dtype(array.dtype)

    def requires_grad(self, array: NDArray[Any]) -> bool:
        return False

    def to_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(array)

    def can_stand_in(self, array: NDArray[Any]) -> bool:
        return type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "biufc"

    def from_numpy(self, array: NDArray[Any]) -> NDArray[Any]:
        return array

    def stub(self, operation: Operation, arrays: Sequence[NDArray[Any]]) -> Stub | None:
        if any(
            type(x) is not np.ndarray or array_libraries.addressable(x) is not x for x in arrays
        ):
            return None
        forms, outputs = [(x.shape, x.strides, x.dtype) for x in arrays], operation.outputs
        program = operation.program(tuple(map(array_libraries.strides_of, arrays)))

        def run(*given: Any) -> list[NDArray[Any]] | None:
            addresses, results = [], []
            for x, form in zip(given, forms):  # noqa: B905
                if type(x) is not np.ndarray or (x.shape, x.strides, x.dtype) != form:
                    return None
                if not x.flags.aligned:
                    return None
                addresses.append(address_of(x))
            for shape, dtype in outputs:
                y, address = empty(shape, dtype)
                results.append(y)
                addresses.append(address)
            program.run(addresses)
            return results

        return run

    def call(self, operation: Operation, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        inputs = [array_libraries.addressable(array) for array in arrays]
        outputs = [empty(shape, dtype) for shape, dtype in operation.outputs]
        program = operation.program(tuple(map(array_libraries.strides_of, inputs)))
        program.run([x.ctypes.data for x in inputs] + [address for _, address in outputs])
        return [array for array, _ in outputs]


NUMPY = _NumPyLibrary()
array_libraries.register(np.ndarray, NUMPY)
