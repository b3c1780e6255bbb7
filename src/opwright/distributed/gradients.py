"""Keeping the processes' copies of a model equal."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from opwright.distributed import link
from opwright.distributed.place import get_rank, get_world_size
from opwright.frontend.tensor.tensor import Array, Tensor, held_by
from opwright.frontend.tracing.primitive import primitive
from opwright.ir.dtypes import DType, widened
from opwright.ops.create import zeros_like
from opwright.ops.shape import concat
from opwright.runtime.context import no_grad
from opwright.signals import uninterrupted

BUCKET_BYTES = 25 << 20


@primitive
def _end_to_end(arrays: list[Array], factor: float | None, *, dtype: DType) -> Array:
    flat = concat([x.reshape(x.size).astype(dtype) for x in arrays])
    return flat if factor is None else flat * factor


def _message(arrays: Sequence[Array], factor: float | None, dtype: DType) -> Tensor:
    """PyTorch carries it, and cannot reach OpenCL's memory."""
    flat: Tensor = _end_to_end(list(arrays), factor, dtype=dtype)
    return flat.to("cpu") if flat.device.startswith("opencl") else flat


@no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrites every process's tensors with those of the first."""
    received: list[tuple[Tensor, Tensor]] = []
    for dtype, bucket in _buckets(tensors) if get_world_size() > 1 else ():
        link.copy_from_first(flat := _message(bucket, None, dtype))
        received += zip(bucket, _parts(flat, bucket), strict=True) if get_rank() else ()
    with uninterrupted():
        for x, part in received:
            x.copy_(part)


@no_grad()
def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replaces each gradient by its mean over the processes, where a missing one counts as 0.

    A parameter that has none in any process keeps none.
    """
    if (processes := get_world_size()) == 1:
        return
    buckets, packed = list(_buckets(x for x in parameters if x.requires_grad)), []

    def pack() -> Iterator[Tensor]:
        for dtype, bucket in buckets:
            grads = [zeros_like(x) if x.grad is None else x.grad for x in bucket]
            exist = np.array([x.grad is not None for x in bucket])
            packed.append(_message([*grads, exist], 1 / processes, dtype))
            yield packed[-1]

    link.sum_each(pack())
    with uninterrupted():
        for (_, bucket), flat in zip(buckets, packed, strict=True):
            exist = flat[-len(bucket) :].tolist()
            for x, mean, is_held in zip(bucket, _parts(flat, bucket), exist, strict=True):
                x.grad = mean.to(x.dtype) if is_held else None


def _parts(flat: Tensor, bucket: list[Tensor]) -> Iterator[Tensor]:
    """Not as views, so that a compiled step takes each for a tensor of its own."""
    start = 0
    for x in bucket:
        yield Tensor(held_by(flat[start : start + x.size].reshape(x.shape).to(x.device)))
        start += x.size


def _buckets(tensors: Iterable[Tensor]) -> Iterator[tuple[DType, list[Tensor]]]:
    """Each message has a fixed cost, so small tensors travel together. 16-bit ones are widened."""
    filling: dict[tuple[DType, str], tuple[list[Tensor], int]] = {}
    for x in tensors:
        bucket, size = filling.pop(kind := (widened(x.dtype), x.device), ([], 0))
        bucket.append(x)
        if (size := size + x.size * kind[0].itemsize) >= BUCKET_BYTES:
            yield kind[0], bucket
        else:
            filling[kind] = bucket, size
    yield from ((dtype, bucket) for (dtype, _), (bucket, _) in filling.items())
