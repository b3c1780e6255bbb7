"""The `inplace` option of activations and dropout."""

from collections.abc import Callable

import numpy as np

from opwright.errors import DTypeError
from opwright.frontend.tensor.tensor import Array, Tensor
from opwright.frontend.tracing.views import update
from opwright.nn.checks import name_of
from opwright.nn.module import Module
from opwright.runtime.array_libraries import library_of
from opwright.runtime.context import current


class MayOverwrite(Module):
    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def _applied(self, function: Callable[[Array], Array], input: Array) -> Array:
        """`function(input)`. With `inplace`, that is written to `input`, which is returned."""
        # In a trace, another library's array is a constant.
        if not self.inplace or (current.trace and not isinstance(input, Tensor)):
            return function(input)
        if isinstance(input, Tensor):
            update(input, lambda old, _: function(old), None)
        elif isinstance(input, np.ndarray):
            np.copyto(input, function(input))
        elif (library := library_of(input)) and library.name == "PyTorch":
            input.copy_(function(input.clone()))
        else:
            raise DTypeError(
                f"{name_of(self)} cannot overwrite a {type(input).__name__}. Leave inplace off."
            )
        return input
