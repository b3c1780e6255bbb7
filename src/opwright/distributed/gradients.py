"""Keeping the processes' copies of a model equal."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.distributed import link
from opwright.distributed.place import get_rank, get_world_size
from opwright.frontend.context import no_grad
from opwright.frontend.tensor import Tensor
from opwright.ir.dtypes import DType, widened

BUCKET_BYTES = 25 << 20


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrites every process's tensors with those of the first."""
    if get_world_size() == 1:
        return
    for bucket in _buckets(tensors, lambda x: x.dtype):
        flat = np.concatenate([x.numpy().ravel() for x in bucket])
        link.copy_from_first(flat)
        if get_rank() > 0:
            with no_grad():
                for x, part in zip(bucket, _parts(flat, bucket), strict=True):
                    x.copy_(part)


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replaces each gradient by its mean over the processes, where a missing one counts as 0.

    A parameter that has none in any process keeps none.
    """
    if (processes := get_world_size()) == 1:
        return
    trained = (x for x in parameters if x.requires_grad)
    buckets, packed = list(_buckets(trained, lambda x: widened(x.dtype))), []

    def pack() -> Iterator[NDArray[Any]]:
        for bucket in buckets:
            packed.append(_packed(bucket, 1 / processes))
            yield packed[-1]

    link.sum_each(pack())
    for bucket, flat in zip(buckets, packed, strict=True):
        for x, mean, holders in zip(
            bucket, _parts(flat, bucket), flat[-len(bucket) :], strict=True
        ):
            x.grad = Tensor(mean.astype(x.dtype, copy=False)) if holders else None


def _packed(bucket: list[Tensor], factor: float) -> NDArray[Any]:
    """The gradients end to end, and then a 1 for each that exists."""
    flat = np.zeros(sum(x.size for x in bucket) + len(bucket), widened(bucket[0].dtype))
    for x, part in zip(bucket, _parts(flat, bucket), strict=True):
        if x.grad is not None:
            np.multiply(x.grad.numpy(), factor, out=part, dtype=flat.dtype)
    flat[-len(bucket) :] = [x.grad is not None for x in bucket]
    return flat


def _parts(flat: NDArray[Any], bucket: list[Tensor]) -> Iterator[NDArray[Any]]:
    start = 0
    for x in bucket:
        yield flat[start : start + x.size].reshape(x.shape)
        start += x.size


def _buckets(
    tensors: Iterable[Tensor], sent_as: Callable[[Tensor], DType]
) -> Iterator[list[Tensor]]:
    """Each message has a fixed cost, so small tensors of one dtype travel together."""
    filling: dict[DType, tuple[list[Tensor], int]] = {}
    for x in tensors:
        bucket, size = filling.pop(dtype := sent_as(x), ([], 0))
        bucket.append(x)
        if (size := size + x.size * dtype.itemsize) >= BUCKET_BYTES:
            yield bucket
        else:
            filling[dtype] = bucket, size
    yield from (bucket for bucket, _ in filling.values())
