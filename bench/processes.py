"""Each contender lives in a process of its own, and works only when it is asked to."""

import multiprocessing
import os
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from bench.contenders import CHECKED_CALL, Run

ROUND_SECONDS = 0.2


class Contender:
    """Starts with empty compiler caches. The "reference" writes the results that others check."""

    def __init__(self, name: str, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, folder))
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def enter(self, workload: str) -> tuple[float, float]:
        """The seconds that its first call takes, and its error."""
        self._pipe.send(workload)
        return self._pipe.recv()

    def time_round(self) -> list[float]:
        self._pipe.send(ROUND_SECONDS)
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.send(None)
        self._process.join()


def _serve(pipe: Connection, name: str, folder: Path) -> None:
    caches = tempfile.mkdtemp(dir=folder)
    os.environ.update(OPWRIGHT_CACHE_DIR=caches, TORCHINDUCTOR_CACHE_DIR=caches, TMPDIR=caches)
    tempfile.tempdir = None
    from bench.workloads import EVERY  # Late, so that its libraries find the empty caches.

    pipe.send("ready")
    while request := pipe.recv():
        if isinstance(request, str):
            run = EVERY[request].prepare(name)
            first_call = _timed(run)
            for _ in range(CHECKED_CALL - 2):
                run()
            pipe.send((first_call, _error(name, [np.asarray(x) for x in run()], folder)))
            continue
        run()
        times: list[float] = []
        end = time.perf_counter() + request
        while time.perf_counter() < end:
            times.append(_timed(run))
        pipe.send(times)


def _timed(run: Run) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _error(name: str, results: list[Any], folder: Path) -> float:
    """The worst result's distance from float64, relative to its size."""
    path = folder / "reference.npz"
    if name == "reference":
        np.savez(path, *results)
    with np.load(path) as reference:
        pairs = zip(results, reference.values(), strict=True)
        errors = [np.linalg.norm(found - exact) / np.linalg.norm(exact) for found, exact in pairs]
    return float(np.max(errors))
