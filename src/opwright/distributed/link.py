"""The collectives of `torch.distributed`, on the memory of our tensors and of NumPy's arrays."""

import atexit
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opwright.errors import JobError, TraceError
from opwright.extras import extra
from opwright.frontend.context import current

_POLL_SECONDS = 0.005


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


def sum_each(arrays: Iterable[Any]) -> None:
    """Adds up each array over all processes, in place. One travels while the next is made."""
    with _connected() as torch:
        sent = [torch.distributed.all_reduce(torch.from_dlpack(x), async_op=True) for x in arrays]
        for transfer in sent:
            transfer.wait()


def copy_from_first(array: Any) -> None:
    """As bytes, since gloo does not know every dtype."""
    with _connected() as torch:
        torch.distributed.broadcast(torch.from_dlpack(array).view(torch.uint8), 0)


def gather(array: NDArray[Any]) -> NDArray[Any]:
    """One row for each process."""
    with _connected() as torch:
        rows = np.empty((torch.distributed.get_world_size(), *array.shape), array.dtype)
        torch.distributed.all_gather(list(torch.from_numpy(rows)), torch.from_numpy(array))
    return rows
