"""Running an operation on the device that its tensors are on."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

from opwright.errors import DeviceError
from opwright.frontend.tensor.tensor import Tensor, held_by, memory_of
from opwright.runtime import devices
from opwright.runtime.context import current
from opwright.runtime.operation import Operation
from opwright.targets.device import DeviceArray, uploaded_together
from opwright.targets.recording import observer


def device_for(tensors: Sequence[Tensor], written: Container[int]) -> str | None:
    """None for the CPU, whose single numbers go with any device, as do NumPy's arrays."""
    found = {tensor.device for tensor in tensors if tensor.device != "cpu"}
    if current.device:
        found.add(current.device)
    if not found:
        return None
    for n, x in enumerate(tensors):
        if x.device == "cpu" and (n in written or (x.shape and not x._follows_any_device)):
            found.add("cpu")
    if len(found) > 1:
        raise DeviceError(
            f"An op got tensors on the devices {sorted(found)}. Move them to one with .to(), "
            "outside any compiled function."
        )
    return found.pop()


def run_on(
    name: str, operation: Operation, tensors: Sequence[Tensor], arguments: int | None
) -> list[Tensor]:
    """With the number of `arguments` of a `jit` function, its launches may be replayed."""
    device = devices.opened(name)
    visitors = [n for n, x in enumerate(tensors) if x.device == "cpu"]
    if arguments is None and not any(tensors[n].shape for n in visitors):
        return runner(name, operation, tensors)(tensors)
    uploads = iter(uploaded_together(device, [memory_of(tensors[n]) for n in visitors]))
    inputs = [
        x if isinstance(x := held_by(tensor), DeviceArray) else next(uploads) for tensor in tensors
    ]
    outputs = [DeviceArray.empty(device, *form) for form in operation.outputs]
    program = operation.program_on(device, tuple([x.strides for x in inputs]))
    if arguments is None:
        program.run([*inputs, *outputs])
    else:
        program.replay([*inputs, *outputs], [*range(arguments), *visitors])
    return [Tensor(array) for array in outputs]


def runner(
    name: str, operation: Operation, tensors: Sequence[Tensor]
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
    """For tensors with these strides. Each is on the device, or is a number on the CPU."""
    device, layouts = devices.opened(name), operation.layouts
    queue = operation.program_on(device, tuple([x._strides for x in tensors])).queue
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype, _ in layouts]

    def run(given: Sequence[Any]) -> list[Tensor]:
        if not device.is_selected():
            with device.selected():
                return run(given)
        owners, addresses, outputs = [], [], []
        for x in given:
            held = x._array if x.device != "cpu" else device.number(x._array.tobytes())
            owners.append(held.owner)
            addresses.append(held.address)
        for size, layout in zip(sizes, layouts):  # noqa: B905
            owner, address = device.allocate(size)
            if observer.recording:
                observer.recording.allocated(owner, size)
            owners.append(owner)
            addresses.append(address)
            outputs.append(Tensor(DeviceArray(device, owner, address, *layout)))
        queue(owners, addresses)
        return outputs

    return run
