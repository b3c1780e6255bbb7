"""What the files of entries share."""

from collections.abc import Callable, Sequence
from typing import Any

from opwright.autodiff.reverse import vjp
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.trace import node_of, wrap
from opwright.ir import build, ops
from opwright.ir.node import apply, cast
from opwright.runtime.context import recording_gradients

Entry = Callable[..., Any]


def only_if(supported: bool, what: str) -> None:
    if not supported:
        raise NotImplementedError(what)


def for_all(names: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)


def with_an_axis(entry: Entry) -> Entry:
    """PyTorch lets an op along an axis take a single number as a vector of one."""
    return lambda *args, **options: entry(
        *(x[None] if isinstance(x, Tensor) and not x.ndim else x for x in args), **options
    )


def along(x: Tensor, dim: int, item: Any) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (item,)]


def pulled_back(forward: Entry, grad: Tensor, *inputs: Any) -> Sequence[Any]:
    """The gradient of each of `inputs`, given that of `forward(*inputs)`. None stays None."""
    sources = [None if x is None else apply(ops.ALIAS, node_of(x)) for x in inputs]
    with recording_gradients(True):
        result = node_of(forward(*(x and wrap(x) for x in sources)))
    seed = build.reshape(cast(node_of(grad), result.dtype), result.shape)
    found = iter(vjp([result], [seed], [x for x in sources if x]))
    return [x and wrap(next(found) or x.like(0)) for x in sources]


def backward_of(forward: Entry) -> Entry:
    """For a backward op that takes the gradient, and then the forward op's arguments."""
    return lambda grad, x, *rest: pulled_back(lambda x: forward(x, *rest), grad, x)[0]
