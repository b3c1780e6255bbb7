"""The library's public names as builtins, and the few that Cortex spells differently."""

import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

import opwright as ow
from opwright import optim
from opwright.cortex.conversion import as_indices, tensor_of, with_integers
from opwright.cortex.native import Builtin, Native, as_callable
from opwright.cortex.values import DENSE, kind_of, leaves_of, mapped
from opwright.errors import ArgumentError, DTypeError
from opwright.frontend.tensor.probabilities import marked
from opwright.ir import dtypes
from opwright.ops.sparse import SparseTensor
from opwright.runtime.array_libraries import settled
from opwright.runtime.context import current

_NOT_FOR_CORTEX = {"Error", "ShapeError", "Tensor", "Optimizer", "LRScheduler", "from_torch"}
_ACT_AT_ONCE = {
    "seed",
    "get_rng_state",
    "set_rng_state",
    "set_num_threads",
    "stats",
    "save",
    "load",
    "export",
    "load_exported",
    "computation_graph",
}
_FLOAT64_BY_DEFAULT = {"full", "eye", "arange", "linspace"}


def _tensor(
    *data: Any,
    shape: Any = None,
    dtype: Any = None,
    device: Any = "cpu",
    requires_grad: Any = False,
) -> Any:
    if not data:
        raise ArgumentError("tensor needs data. For a blank one, use zeros.")
    given = data[0] if len(data) == 1 else list(data)
    if type(given) is not dict and all(type(x) in (float, bool) for x in leaves_of(given)):
        made = ow.tensor(given, dtype or ow.float64, device)
    else:
        made = tensor_of(_widened(given) if dtype and type(given) is list else given).eval()
        # Cut off in silence, it would give gradients of zero.
        if made.requires_grad and not requires_grad:
            made = made.to(device, dtype or made.dtype).clone()
        else:
            made = ow.tensor(made, dtype, device)
    if shape is not None:
        made = made.reshape(with_integers(shape)).clone()
    return made.requires_grad_() if requires_grad else made


def _widened(data: Any) -> Any:
    """So that numbers beside narrow tensors are rounded only to the dtype that was asked for."""

    def widened(x: Any) -> Any:
        return x.astype(ow.float64) if isinstance(x, DENSE) and dtypes.kind(x.dtype) == "f" else x

    return mapped(widened, data)


def _sparse(indices: Any, values: Any, shape: Any, *, layout: Any = None) -> Any:
    table = as_indices(indices)
    if (
        type(indices) is list
        and current.trace
        and all(type(x) is float for x in leaves_of(indices))
    ):
        table = with_integers(indices)  # As a tensor, a trace would hide its values.
    return ow.sparse(table, tensor_of(values), with_integers(shape), layout=layout)


def _lazy(value: Any) -> Any:
    return mapped(lambda x: ow.lazy(x) if isinstance(x, ow.Tensor) else x, value)


def _taking_lengths(create: Callable[..., Any]) -> Callable[..., Any]:
    """`zeros[2, 3]`, `zeros[[2, 3]]` and `zeros[shape: [2, 3]]` are the same."""

    def made(*lengths: Any, shape: Any = None, dtype: Any = ow.float64, **options: Any) -> Any:
        if unknown := options.keys() - inspect.signature(create).parameters.keys():
            raise ArgumentError(f"{create.__name__} has no option {min(unknown)}.")
        if shape is None:
            shape = lengths[0] if len(lengths) == 1 else lengths
        elif lengths:
            raise ArgumentError(f"{create.__name__} got both lengths and a shape.")
        return create(shape, dtype=dtype, **options)

    return made


def in_float64(create: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, with float64 as the default of its dtype."""
    signature = inspect.signature(create)

    @functools.wraps(create, updated=())
    def made(*args: Any, **kwargs: Any) -> Any:
        is_given = "dtype" in kwargs or "dtype" in signature.bind(*args, **kwargs).arguments
        return create(*args, **kwargs) if is_given else create(*args, **kwargs, dtype=ow.float64)

    return made


def _sum(x: Any, *args: Any, **kwargs: Any) -> Any:
    return x.sum(*args, **kwargs) if isinstance(x, SparseTensor) else ow.sum(x, *args, **kwargs)


def _flatten(x: Any, start_axis: Any = 0.0, end_axis: Any = -1.0) -> Any:
    """An array gives an array, since its items may be ragged, or no numbers."""

    def items(value: Any) -> Iterator[Any]:
        for item in value:
            yield from items(item) if type(item) is list else [item]

    if type(x) is not list or (start_axis, end_axis) != (0, -1):
        return Native("flatten", ow.flatten).invoke([x, start_axis, end_axis], {})
    leaves_of(x)  # It refuses an array that is too deep or too long.
    return list(items(x))


def _softmax(x: Any, axis: int = -1) -> Any:
    """Marked as a softmax layer's output is, so that `cross_entropy` does not repeat it."""
    p = ow.softmax(x, axis)
    return marked(p, ow.log_softmax(x, axis), classes=[axis % p.ndim - p.ndim] if p.ndim else [])


def _sigmoid(x: Any) -> Any:
    # The logits are a copy, since the program may write to its `x`.
    p, logits = ow.sigmoid(x), x.clone() if isinstance(x, DENSE) else None
    return marked(p, logits, is_sigmoid=True, classes=range(-p.ndim, 0))


def _within(name: str, context: Callable[..., Any]) -> Builtin:
    """Cortex has no `with`, so `no_grad[f]` gives a function that runs `f` in that setting."""

    def wrap(function: Any, **options: Any) -> Builtin:
        if not callable(function):
            raise DTypeError(f"{name} needs a function to run, not {kind_of(function)}.")

        def run(*args: Any, **keywords: Any) -> Any:
            with context(**options) as report:
                result = as_callable(function).invoke(list(args), keywords)
            return result if report is None else [result, report]

        return Builtin(name, run)

    return Builtin(name, wrap)


def _adapted(name: str, value: Any) -> Any:
    if isinstance(value, np.dtype):
        return str(value)
    if isinstance(value, ModuleType):
        return value
    if inspect.isgeneratorfunction(inspect.unwrap(value)):
        return _within(name, value)
    if name in ("zeros", "ones", "rand", "randn"):
        return Native(name, _taking_lengths(value))
    if name in _FLOAT64_BY_DEFAULT:
        return Native(name, in_float64(value))
    return Native(name, value, traceable=name not in _ACT_AT_ONCE and not inspect.isclass(value))


LIBRARY: dict[str, Any] = {
    **{
        name: _adapted(name, getattr(module, name))
        for module in (ow, optim, optim.lr_scheduler)
        for name in module.__all__
        if name not in _NOT_FOR_CORTEX
    },
    "tensor": Builtin("tensor", _tensor),
    "sparse": Builtin("sparse", _sparse),
    "sum": Native("sum", functools.wraps(ow.sum, updated=())(_sum)),
    "softmax": Native("softmax", functools.wraps(ow.softmax, updated=())(_softmax)),
    "sigmoid": Native("sigmoid", functools.wraps(ow.sigmoid, updated=())(_sigmoid)),
    "flatten": Builtin("flatten", _flatten),
    "swish": Native("swish", ow.silu),
    "lazy": Builtin("lazy", _lazy),
    "force": Builtin("force", lambda value: mapped(settled, value)),
}
