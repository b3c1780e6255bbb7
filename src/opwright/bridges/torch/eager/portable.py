"""Operations as ATen ops: for other devices, tensor subclasses, and `ow.portable()`."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from opwright.bridges.torch.eager import memory
from opwright.compiler.graph.records import Record, deliver
from opwright.errors import DTypeError
from opwright.ir import dtypes, ops
from opwright.ir.build import Bounds
from opwright.ir.dtypes import DType
from opwright.ir.node import Node, Shape
from opwright.ir.ops import Op
from opwright.runtime.operation import Operation
from opwright.targets.reference.evaluator import out_of_bounds
from opwright.targets.reference.portable import Array, OpSet

# PyTorch has almost no arithmetic on these, so they are held as signed integers of the same bits.
_SIGNED = {dtypes.uint32: dtypes.int32, dtypes.uint64: dtypes.int64}


def device_of(tensors: Sequence[torch.Tensor]) -> torch.device:
    """As in PyTorch, single numbers on the CPU go with any device. So do NumPy arrays."""
    bound = (
        x for x in tensors if not (x.is_cpu and (not x.ndim or hasattr(x, "_follows_any_device")))
    )
    devices = {tensor.device for tensor in bound}
    if len(devices) > 1:
        raise DTypeError(
            f"A primitive got tensors on the devices {sorted(map(str, devices))}. Move them to one."
        )
    return devices.pop() if devices else torch.device("cpu")


def run(
    operation: Operation, tensors: Sequence[torch.Tensor], *, is_traced: bool = False
) -> tuple[torch.Tensor, ...]:
    device = device_of(tensors)
    kinds = [memory.TO_TORCH[dtype] for _, dtype in operation.outputs]
    if device.type == "meta":
        return tuple(
            torch.empty(y[0], dtype=kind, device=device)
            for y, kind in zip(operation.outputs, kinds, strict=True)
        )
    with contextlib.ExitStack() as modes:
        if torch.is_autocast_enabled(device.type):
            modes.enter_context(torch.autocast(device.type, enabled=False))
        if (sharding := sys.modules.get("torch.distributed.tensor")) and any(
            isinstance(x, sharding.DTensor) for x in tensors
        ):
            from torch.distributed.tensor.experimental import implicit_replication

            modes.enter_context(implicit_replication())
        results = operation.portable.run(
            _Aten(device, is_traced), [x if x.device == device else x.to(device) for x in tensors]
        )
    # A primitive's results share no memory with its arguments, or with one another.
    pairs = zip(results, kinds, operation.portable.graph.outputs, strict=False)
    seen: set[Node] = set()
    outputs = []
    for y, kind, node in pairs:
        is_fresh = node.op.cost and node.inputs and node.op is not ops.CAST and node not in seen
        seen.add(node)
        y = y if is_fresh and y.is_contiguous() else y.clone(memory_format=torch.contiguous_format)
        outputs.append(y if y.dtype == kind else y.view(kind))
    return tuple(outputs)


class _Aten(OpSet):
    xp = torch
    NAMES: ClassVar[dict[Op, str]] = OpSet.NAMES | {
        ops.POW: "pow",
        ops.EQ: "eq",
        ops.SHL: "bitwise_left_shift",
        ops.SHR: "bitwise_right_shift",
    }

    def __init__(self, device: torch.device, is_traced: bool) -> None:
        self.device, self.is_traced = device, is_traced

    def elementwise(self, node: Node, *inputs: Array) -> Array:
        dtype, x = node.inputs[0].dtype, inputs[0]
        if node.op is ops.REM and node.is_float:
            return _remainder_in_stages(x, inputs[1])
        if dtype not in _SIGNED:
            return super().elementwise(node, *inputs)
        bits = 8 * dtype.itemsize
        top = -(1 << bits - 1)
        if node.op is ops.SHR:
            return (x >> inputs[1]) & ~((torch.full_like(x, top) >> inputs[1]) << 1)
        if node.op in (ops.LT, ops.LE, ops.MAX, ops.MIN):
            result = self.function(node.op)(x ^ top, inputs[1] ^ top)
            return result if node.op in ops.COMPARISONS else result ^ top
        if node.op is ops.CAST and bits == 32:
            return x.long() & 0xFFFFFFFF
        if node.op is ops.CAST and node.is_float:
            return x.double() + (x < 0).double() * 2.0**64
        if node.op in (ops.DIV, ops.REM):
            return _divide_unsigned(x, inputs[1], top)[node.op is ops.REM]
        return x if node.op is ops.ABS else super().elementwise(node, *inputs)

    def structural(self, node: Node, *inputs: Any) -> Array:
        compares = node.op is ops.ARGSORT or (node.op is ops.REDUCE and node.attr[0] is not ops.ADD)
        if not (compares and node.inputs[0].dtype in _SIGNED and node.inputs[0].size):
            return super().structural(node, *inputs)
        top = torch.iinfo(inputs[0].dtype).min
        result = super().structural(node, inputs[0] ^ top)
        return result if node.op is ops.ARGSORT else result ^ top

    def dtype(self, dtype: DType) -> Any:
        return memory.TO_TORCH[_SIGNED.get(dtype, dtype)]

    def cast(self, x: Array, dtype: DType) -> Array:
        return x if x.dtype == self.dtype(dtype) else x.to(self.dtype(dtype))

    def constant(self, array: Any) -> Array:
        held = array.astype(_SIGNED.get(array.dtype) or dtypes.widened(array.dtype))
        return torch.tensor(held, dtype=self.dtype(array.dtype), device=self.device)

    def full(self, shape: Shape, value: Any, dtype: DType) -> Array:
        value = np.array(value, dtype).astype(_SIGNED[dtype]).item() if dtype in _SIGNED else value
        return torch.full((), value, dtype=self.dtype(dtype), device=self.device).expand(shape)

    def arange(self, length: int) -> Array:
        return torch.arange(length, device=self.device)

    # NumPy's spellings of these two have no rule under `is_grads_batched`.

    def broadcast(self, x: Array, shape: Shape) -> Array:
        return x.expand(shape)

    def concat(self, pieces: list[Array], axis: int) -> Array:
        return torch.cat(pieces, axis)

    def permute(self, x: Array, order: Sequence[int]) -> Array:
        return x.permute(order)

    def slice(self, x: Array, axis: int, start: int, step: int, length: int) -> Array:
        if step > 0:
            return super().slice(x, axis, start, step, length)
        return super().slice(x, axis, start + step * (length - 1), -step, length).flip(axis)

    def reduce(self, x: Array, combine: Op, axes: Sequence[int]) -> Array:
        return {ops.ADD: x.sum, ops.MAX: x.amax, ops.MIN: x.amin}[combine](axes, True)

    def gather(self, table: Array, index: Array, axis: int) -> Array:
        return table.gather(axis, index)

    def scatter(self, base: Array, index: Array, updates: Array, axis: int, combine: Op) -> Array:
        if combine is ops.MAX:
            return base.scatter_reduce(axis, index, updates, "amax")
        return base.scatter_add(axis, index, updates)

    def argsort(self, x: Array, axis: int) -> Array:
        return x.argsort(dim=axis, stable=True)

    def from_pairs(self, x: Array) -> Array:
        return torch.complex(x[..., 0], x[..., 1])

    def stop_gradient(self, x: Array) -> Array:
        return x.detach()

    def checked(self, index: Array, bad: Array, bounds: Bounds) -> Array:
        if self.is_traced or not memory.is_plain(bad):
            failed = bad.any()
            message = f"{bounds.what} is out of range." if bounds.is_index else bounds.what
            torch._assert_async(~failed, message)
            # TorchScript and ONNX drop assertions, but not this read past the end.
            zero = self.full((1,), 0, dtypes.int64)
            return index + zero.index_select(0, failed.long().reshape(1)).reshape(())
        if bad.any():
            raise out_of_bounds(bounds, int(index[bad][0]))
        return index

    def record(self, records: Sequence[Record], arrays: Sequence[Array]) -> None:
        if not self.is_traced:
            deliver(records, [memory.to_numpy(array) for array in arrays])


def _remainder_in_stages(a: Array, b: Array) -> Array:
    """PyTorch's `fmod` is NaN where `a / b` overflows, so large multiples of `b` go first."""
    scale = 2.0 ** (100 if b.dtype == torch.float32 else 800)
    return a.fmod(b * scale * scale).fmod(b * scale).fmod(b)


def _divide_unsigned(a: Array, b: Array, top: int) -> tuple[Array, Array]:
    """Half of `a` fits the signed range, and the quotient from that is at most 1 short."""
    quotient = torch.where(b > 0, ((a >> 1) & ~top) // b.clamp(min=1) << 1, 0)
    quotient = quotient + (((a - quotient * b) ^ top) >= (b ^ top)).to(a.dtype)
    return torch.where(b == 0, 0, quotient), torch.where(b == 0, 0, a - quotient * b)
