"""The collectives of `torch.distributed`, on the memory of our tensors and of NumPy's arrays."""

import atexit
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import JobError, TraceError
from opwright.extras import extra
from opwright.runtime.context import current

_POLL_SECONDS = 0.005
_cpu_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""By default group. PyTorch holds both, and their threads must end when it destroys them."""


@contextmanager
def _connected() -> Iterator[Any]:
    if current.trace:
        raise TraceError("Processes cannot talk inside ow.jit. Compile the parts before and after.")
    torch = extra("torch", "torch", "Training in several processes")
    try:
        if not torch.distributed.is_initialized():
            _connect(torch.distributed, torch.cuda.is_available())
        yield torch
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise JobError(f"Cannot reach the job's other processes: {cause}") from None


def _connect(library: Any, has_gpus: bool) -> None:
    store, rank, size = next(library.rendezvous("env://"))
    store = library.PrefixStore(_name_of_attempt(store, rank, size), store)
    backends = "cpu:gloo,cuda:nccl" if has_gpus and library.is_nccl_available() else "gloo"
    library.init_process_group(backends, store=store, rank=rank, world_size=size)
    atexit.register(_disconnect, library)


def _name_of_attempt(store: Any, rank: int, size: int) -> str:
    """A new name that all processes agree on.

    `torchrun` keeps its store when it restarts a job, with the dead processes' addresses in it.
    Its count of restarts will not do, since each machine has its own.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"question {rank}", token)
        name: str = store.get(f"answer {token}").decode()
        store.set(f"{name} heard {rank}", "yes")
        return name
    for other in range(1, size):
        # The question in the store may still be that of its dead predecessor.
        while not store.check([f"{token} heard {other}"]):
            store.set(f"answer {store.get(f'question {other}').decode()}", token)
            time.sleep(_POLL_SECONDS)
    return token


def _disconnect(library: Any) -> None:
    if library.is_initialized():
        library.destroy_process_group()


def _group_for(library: Any, tensor: Any) -> Any:
    """None stands for the default group. If the script made that, it may serve GPUs only."""
    if not tensor.is_cpu or "cpu:" in library.get_backend_config():
        return None
    if (world := library.group.WORLD) not in _cpu_groups:
        _cpu_groups[world] = weakref.ref(library.new_group(backend="gloo"))
    return _cpu_groups[world]()


def sum_each(arrays: Iterable[Any]) -> None:
    """Adds up each array over all processes, in place. One travels while the next is made."""
    with _connected() as torch:
        library = torch.distributed
        tensors = map(torch.from_dlpack, arrays)
        sent = [library.all_reduce(x, group=_group_for(library, x), async_op=True) for x in tensors]
        for transfer in sent:
            transfer.wait()


def copy_from_first(array: Any) -> None:
    """As bytes, since gloo does not know every dtype."""
    with _connected() as torch:
        tensor = torch.from_dlpack(array).view(torch.uint8)
        torch.distributed.broadcast(tensor, 0, _group_for(torch.distributed, tensor))


def gather(array: NDArray[Any]) -> NDArray[Any]:
    """One row for each process."""
    with _connected() as torch:
        library, own = torch.distributed, torch.from_numpy(array)
        rows = np.empty((library.get_world_size(), *array.shape), array.dtype)
        library.all_gather(list(torch.from_numpy(rows)), own, _group_for(library, own))
    return rows
