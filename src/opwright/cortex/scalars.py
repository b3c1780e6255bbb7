"""The library's elementwise functions, which on plain numbers need no tensors.

Python's `math` would be as quick, but it rounds differently, so `exp[x]` would depend on whether
`x` is a number or a tensor. These run the library's own formulas.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import opwright as ow
from opwright.cortex.native import Native
from opwright.cortex.tensors import LIBRARY
from opwright.frontend.tracing.trace import Trace, node_of
from opwright.runtime.context import current, setting
from opwright.runtime.operation import Operation
from opwright.targets.llvm.scalar_function import scalar_function

_BY_ARITY = {
    1: """
        exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh
        arccosh arctanh erf erfc erfinv lgamma digamma rsqrt sign negative relu sigmoid silu gelu
        softplus
    """,
    2: "arctan2 power fmod remainder floor_divide maximum minimum add subtract multiply divide",
    3: "clip",
}


class Scalar(Native):
    def __init__(self, name: str, arity: int) -> None:
        super().__init__(name, LIBRARY[name].function)
        self.arity = arity

    @cached_property
    def on_numbers(self) -> Callable[..., float]:
        """It must be given `arity` floats."""
        trace = Trace(self.__name__)
        with setting("autocast", None), trace.entered(gradients=False):
            inputs = [trace.input((), ow.float64) for _ in range(self.arity)]
            result = node_of(getattr(ow, self.__name__)(*inputs))
        return scalar_function(Operation(trace.graph([result])).graph)

    def invoke(self, args: list[Any], keywords: dict[str, Any]) -> Any:
        are_numbers = len(args) == self.arity and all(type(x) is float for x in args)
        if are_numbers and not (keywords or current.trace or current.debugging or current.portable):
            return self.on_numbers(*args)
        return super().invoke(args, keywords)


SCALARS = {name: Scalar(name, n) for n, names in _BY_ARITY.items() for name in names.split()}
