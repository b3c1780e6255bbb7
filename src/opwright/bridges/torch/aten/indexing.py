"""Entries that read or write by position. Only some of PyTorch's ops count from the end."""

from collections.abc import Sequence
from typing import Any

from opwright.bridges.torch.aten.checks import held, position
from opwright.bridges.torch.aten.entries import Entry, only_if, with_an_axis
from opwright.frontend.tensor.tensor import Tensor
from opwright.frontend.tracing.custom import graded
from opwright.ir import dtypes
from opwright.ops import contract, create, indexing, scatter
from opwright.ops import elementwise as each


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (dtypes.boolean, dtypes.uint8)


def _checked(x: Tensor, indices: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    if any(map(_is_mask, indices)):
        return [n.astype(dtypes.boolean) if n is not None and _is_mask(n) else n for n in indices]
    return [
        None if index is None else position(index, size, from_end=True)
        for index, size in zip(indices, x.shape, strict=False)
    ]


def _key(indices: Sequence[Tensor | None]) -> Any:
    key = tuple(slice(None) if index is None else index for index in indices)
    return key[0] if len(key) == 1 else key


def _assigned(x: Tensor, indices: Sequence[Tensor | None], values: Any) -> Tensor:
    x = x.clone()
    x[_key(indices)] = values
    return x


def _added(x: Tensor, indices: Sequence[Tensor | None], values: Any) -> Any:
    places = create.arange(x.size).reshape(x.shape)[_key(indices)]
    values = values if isinstance(values, Tensor) else create.full((), values, x.dtype)
    values = values.reshape(values.shape[max(values.ndim - places.ndim, 0) :])
    values = values.broadcast_to(places.shape).reshape(-1)
    return scatter.scatter_add(x.reshape(-1), places.reshape(-1), values).reshape(x.shape)


def _put(x: Tensor, indices: Sequence[Tensor | None], values: Any, accumulate: bool) -> Any:
    """Of several values for one place the last stays, but PyTorch gives each the gradient."""
    if accumulate:
        return _added(x, indices, values)
    result = _assigned(x, indices, values)
    if (
        not isinstance(values, Tensor)
        or not dtypes.is_inexact(x.dtype)
        or any(map(_is_mask, indices))
    ):
        return result
    return graded(result, _added(_assigned(x, indices, 0), indices, values))


def _corner(x: Tensor, index: Tensor, dim: int | None = None) -> Tensor:
    return x[tuple(slice(None if axis == dim else n) for axis, n in enumerate(index.shape))]


def _gather(x: Tensor, dim: int, index: Tensor, **_: Any) -> Any:
    if not index.size:
        return x.reshape(-1)[:0].clone()
    index = position(index, x.shape[dim])
    return indexing.take_along_axis(_corner(x, index, dim % x.ndim), index, dim)


def _scatter(
    x: Tensor, dim: int, index: Tensor, source: Any, *, accumulate: bool = False, reduce: Any = None
) -> Any:
    only_if(reduce is None, "with reduce=")
    if not index.size:
        return x.clone()
    places = [
        create.arange(n).reshape(n, *[1] * (index.ndim - 1 - axis))
        for axis, n in enumerate(index.shape)
    ]
    places[dim] = position(index, x.shape[dim])
    values = _corner(source, index) if isinstance(source, Tensor) else held(source, x.dtype)
    return _put(x, places, values, accumulate)


def _reduce_into(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool = True
) -> Any:
    """`index` names whole slices if it has one axis, and otherwise single elements."""
    is_float = dtypes.kind(x.dtype) == "f"
    only_if(how != "prod" and (is_float or how != "mean"), f"with {how!r} of {x.dtype}")
    index, how = position(index, x.shape[dim]), how.removeprefix("a")

    def into(base: Tensor, how: str, include_self: bool) -> Any:
        return scatter.scatter_reduce(
            base, index, source, dim, reduce=how, include_self=include_self
        )

    y = into(x, how, include_self)
    if include_self or how in ("sum", "mean") or not is_float:
        return y
    # A value of `x` that is left out still takes a share of the gradient from those that it ties.
    is_replaced = scatter.scatter_add(create.zeros(x.shape, dtypes.int32), index, 1, dim) > 0
    return each.where(is_replaced & (x == y), into(x.detach(), how, True), y)


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *how: Any, **options: Any
) -> Any:
    if not index.size:
        return x.clone()
    result = x.clone()
    corner = _corner(result, index, dim % x.ndim)
    corner.copy_(_reduce_into(corner, dim, index, _corner(source, index), *how, **options))
    return result


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Any:
    source = source if alpha == 1 else source * held(alpha, x.dtype)
    return scatter.scatter_add(x, position(index, x.shape[dim]), source, dim)


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return _put(x, [*[None] * (dim % x.ndim), position(index, x.shape[dim])], source, False)


def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    index = position(index, x.shape[dim], from_end=True)
    counts = scatter.scatter_add(create.zeros(x.shape[dim], dtypes.int64), index, 1)
    chosen = (counts > 0).reshape(x.shape[dim], *[1] * (x.ndim - 1 - dim % x.ndim))
    return each.where(chosen, held(value, x.dtype), x)


def _embedding(table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Any:
    only_if(not by_frequency, "with scale_grad_by_freq")
    rows = contract.embedding(position(ids, table.shape[0], "The id"), table)
    return rows if padding < 0 else each.where((ids == padding)[..., None], rows.detach(), rows)


_ALONG_AN_AXIS: dict[str, Entry] = {
    "index_select": lambda x, dim, index: indexing.take(x, position(index, x.shape[dim]), dim),
    "index_add": _index_add,
    "index_reduce": _reduce_into,
    "index_copy": _index_copy,
    "index_fill": _index_fill,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_reduce": _scatter_reduce,
    "scatter_add": lambda *args: _scatter(*args, accumulate=True),
}

TABLE: dict[str, Entry] = {
    **{name: with_an_axis(entry) for name, entry in _ALONG_AN_AXIS.items()},
    "index": lambda x, indices: x[_key(_checked(x, indices))],
    "index_put": lambda x, indices, *rest: _put(x, _checked(x, indices), *rest),
    "embedding": _embedding,
}
