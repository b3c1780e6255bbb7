"""The array libraries whose arrays a primitive can take. Bridges register themselves here."""

import importlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import DTypeError
from opwright.ir.dtypes import DType, as_dtype
from opwright.ir.node import Shape
from opwright.ir.strides import Strides
from opwright.runtime import generator
from opwright.runtime.operation import Operation

Stub = Callable[..., Sequence[Any] | None]
"""Runs one operation on arrays, or gives None if they are not such as it was made for."""


class ArrayLibrary(ABC):
    name: str
    yields: bool = False
    """Whether its arrays serve as constants beside another library's."""
    defers: bool = False
    """Whether its arrays are promises, which take in those of any other library."""

    reports_reads: bool = False
    """Whether a watch learns when Python reads the values of one of its arrays."""

    @abstractmethod
    def describe(self, array: Any) -> tuple[Shape, DType]: ...

    @abstractmethod
    def requires_grad(self, array: Any) -> bool: ...

    @abstractmethod
    def to_numpy(self, array: Any) -> NDArray[Any]:
        """The same memory, outside any autodiff."""

    @abstractmethod
    def from_numpy(self, array: NDArray[Any]) -> Any: ...

    def is_readable(self, array: Any) -> bool:
        """Whether `to_numpy` works, as it does not for the stand-ins of a library's own tracing."""
        return True

    def content(self, array: Any) -> bytes:
        return self.to_numpy(array).tobytes()

    def can_stand_in(self, array: Any) -> bool:
        """Whether a trace may put an object of ours in the array's place, to see how it is used."""
        return not self.reports_reads and self.is_readable(array)

    def facts(self, array: Any) -> Hashable:
        """What a trace assumes of an array that it takes from outside."""
        return array.shape, array.dtype

    def modes(self) -> Hashable:
        """The library's own switches, on which traced code may depend."""
        return ()

    def reporting_to(self, watch: Any) -> AbstractContextManager[Any]:
        """Inside it, the watch is told of the library's reads and random draws."""
        return nullcontext()

    def untraced(self) -> AbstractContextManager[Any]:
        """Inside it, the library's ops run on real arrays, even while a trace is being made."""
        return nullcontext()

    def overwriting(self, written: Sequence[Any], others: Sequence[Any]) -> list[Any] | None:
        """What a program may read in place of arrays that `overwrite` will then change.

        None if one of them shares memory with another, or with any of `others`.
        """
        raise NotImplementedError

    def overwrite(self, array: Any, value: Any, is_tracked: bool) -> None:
        raise NotImplementedError

    def writes_to(self, array: Any) -> int:
        """How often it has been changed in place, if the library keeps count."""
        return 0

    def is_recording(self) -> bool:
        """Whether the library's own switch for gradients, if it has one, is on."""
        return True

    def recording(self) -> AbstractContextManager[Any]:
        """Turns that switch on."""
        return nullcontext()

    def settled(self, array: Any) -> Any:
        """The array that a promise stands for."""
        return array

    def gradient(self, function: Callable[[list[Any]], Any], point: list[Any]) -> list[Any] | None:
        """By the library's own autodiff, in a way that nests. None if it has none."""
        return None

    def take_keys(self, count: int, arrays: Sequence[Any]) -> Any:
        """The first of `count` consecutive random keys, for a call on `arrays`."""
        return self.from_numpy(generator.take_keys(count))

    def stub(self, operation: Operation, arrays: Sequence[Any]) -> Stub | None:
        """`call`, with all that follows from the forms of these arrays done already."""
        forms = [(type(x), self.describe(x)) for x in arrays]

        def run(*given: Any) -> Sequence[Any] | None:
            for x, (kind, form) in zip(given, forms, strict=True):
                if type(x) is not kind or self.describe(x) != form:
                    return None
            return self.call(operation, given)

        return run

    @abstractmethod
    def call(self, operation: Operation, arrays: Sequence[Any]) -> Sequence[Any]:
        """Runs `operation`, as a part of the library's own autodiff."""


_by_class: dict[type, ArrayLibrary | None] = {}
_by_type: dict[type, ArrayLibrary | None] = {}

BRIDGES: dict[str, str] = {}
"""For a library's top-level package, the module to import when one of its objects turns up."""
REPORTING: dict[str, str] = {}
"""For the package of a library that `reports_reads`, the name of its class of arrays."""


def register(array_class: type, library: ArrayLibrary | None) -> None:
    _by_class[array_class] = library
    _by_type.clear()


def library_of(value: object) -> ArrayLibrary | None:
    try:
        return _by_type[type(value)]
    except KeyError:
        return _library_of_class(type(value))


def _library_of_class(kind: type) -> ArrayLibrary | None:
    for ancestor in kind.__mro__:
        if bridge := BRIDGES.get(str(ancestor.__module__).partition(".")[0]):
            importlib.import_module(bridge)
    library = next((_by_class[base] for base in kind.__mro__ if base in _by_class), None)
    _by_type[kind] = library
    return library


def library_for(array: object) -> ArrayLibrary:
    library = library_of(array)
    assert library is not None
    return library


def reporting() -> dict[str, ArrayLibrary]:
    """By package, the imported libraries that have something to tell a watch."""
    kinds = {name: getattr(sys.modules.get(name), x, None) for name, x in REPORTING.items()}
    return {name: library for name, x in kinds.items() if x and (library := _library_of_class(x))}


def readable_or_blank(library: ArrayLibrary, array: Any) -> NDArray[Any]:
    """The array's memory or, if that cannot be read, a blank of its shape and dtype."""
    return (
        library.to_numpy(array) if library.is_readable(array) else blank(*library.describe(array))
    )


def blank(shape: Shape, dtype: DType) -> NDArray[Any]:
    return np.broadcast_to(np.zeros((), dtype), shape)


def settled(value: Any) -> Any:
    return library.settled(value) if (library := library_of(value)) else value


def common_library(
    name: str, libraries: Sequence[ArrayLibrary], default: ArrayLibrary
) -> ArrayLibrary:
    chosen = libraries[0] if libraries else default
    for library in libraries:
        if chosen.yields:
            chosen = library
        elif library is not chosen and not library.yields:
            raise DTypeError(
                f"{name} got arrays of both {chosen.name} and {library.name}. Convert one of them."
            )
    return chosen


def addressable(array: NDArray[Any]) -> NDArray[Any]:
    """`array`, or a copy if its byte order or alignment is one that kernels cannot read."""
    if array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, as_dtype(array.dtype))


def strides_of(array: NDArray[Any]) -> Strides:
    size = array.itemsize
    return tuple([stride // size for stride in array.strides])
