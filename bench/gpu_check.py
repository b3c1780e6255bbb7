"""Runs the GPU target's tests on a device, then times it beside PyTorch, within eight minutes.

python -m bench.gpu_check [--device cuda] [--rows ...]
"""

import argparse
import contextlib
import math
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

import opwright as ow
from bench import ops, steps
from bench.contenders import CHECKED_CALL, PEERS, Run, torch_options
from opwright.targets.llvm import team

ROOT = Path(__file__).parents[1]
WORKLOADS = ops.WORKLOADS | steps.WORKLOADS
TESTS = [
    str(path)
    for path in sorted(ROOT.glob("tests/targets/test_gpu_*.py"))
    if path.stem not in ("test_gpu_check", "test_gpu_compile")
]
TOLERANCE = 1e-4
TEST_SECONDS, TOTAL_SECONDS = 290, 440
"""No row starts after the second, which leaves the last one time to end."""
_ROUNDS, _ROUND_SECONDS = 5, 0.03
_MOST_WORKERS = 8


def run_together(
    commands: Sequence[Sequence[str]], device: str, seconds: float
) -> list[int | None]:
    """Each command's exit status, or None if it had to be stopped."""
    deadline, variables = time.monotonic() + seconds, os.environ | {"OPWRIGHT_TEST_DEVICE": device}
    started = [
        subprocess.Popen(x, cwd=ROOT, env=variables, start_new_session=True) for x in commands
    ]
    try:
        for process in started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        return [process.returncode for process in started]
    finally:
        for process in started:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def seconds_per_call(runs: Mapping[str, Callable[[], Any]], device: str) -> dict[str, float]:
    """Medians of interleaved rounds. A round queues many calls, and then waits for the device."""

    def timed(run: Callable[[], Any], calls: int) -> float:
        wait = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
        wait()
        started = time.perf_counter()
        for _ in range(calls):
            run()
        wait()
        return (time.perf_counter() - started) / calls

    calls = {name: math.ceil(_ROUND_SECONDS / timed(run, 1)) for name, run in runs.items()}
    rounds = [{name: timed(run, calls[name]) for name, run in runs.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(found[name] for found in rounds) for name in runs}


def copy_bandwidth(device: str) -> float:
    """In bytes read and written each second, on arrays larger than any cache."""
    source, target = torch.ones(2, 1 << 26, **torch_options("eager", device))
    return 2 * source.nbytes / seconds_per_call({"": lambda: target.copy_(source)}, device)[""]


def _results(run: Run) -> list[Any]:
    for _ in range(CHECKED_CALL):
        results = run()
    return [np.asarray(x.cpu() if isinstance(x, torch.Tensor) else x) for x in results]


def measure(workload: Any, peers: Sequence[str], device: str) -> dict[str, float]:
    """Nothing is timed unless it agrees with float64."""
    torch.compiler.reset()  # All rows pass through one function, which it would stop compiling.
    exact, runs = _results(workload.prepare("reference", device)), {}
    for name in ("opwright", *peers):
        runs[name] = workload.prepare(name, device)
        pairs = zip(_results(runs[name]), exact, strict=True)
        error = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])
        if not error <= TOLERANCE:
            raise ArithmeticError(f"{name} is off by {error:.1e} from float64")
    return seconds_per_call(runs, device)


def table(
    workloads: Sequence[Any], peers: Sequence[str], device: str, deadline: float
) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is free of trouble."""
    bandwidth = copy_bandwidth(device)
    yield f"Copy bandwidth: {bandwidth / 1e9:,.0f} GB/s.\n", True
    names = [
        "Milliseconds per call",
        "Ratio",
        "Opwright",
        *map(PEERS.get, peers),
        "Bytes at that rate",
    ]
    yield f"| {' | '.join(names)} |\n| --- |" + " --: |" * (len(names) - 1), True
    for workload in workloads:
        if time.monotonic() > deadline:
            yield f"| {workload.title} | not run: out of time |", False
            continue
        try:
            ours, *theirs = measure(workload, peers, device).values()
        except Exception as error:  # The other rows are still worth their minutes.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            yield f"| {workload.title} | failed: {cause} |", False
            continue
        times = (f"{1e3 * x:.3g}" for x in (ours, *theirs, workload.bytes / bandwidth))
        yield f"| {workload.title} | {min(theirs) / ours:.2f} | {' | '.join(times)} |", True


def _warm_up(rows: Sequence[str], peers: Sequence[str], device: str) -> None:
    for row in rows:
        torch.compiler.reset()
        for name in ("opwright", *peers):
            WORKLOADS[row].prepare(name, device)()


def main(argv: Sequence[str] | None = None) -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--peers", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"]
    )
    parser.add_argument("--tests", nargs="+", default=TESTS)
    parser.add_argument("--warm-up", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    try:
        device = ow.zeros(0, device=options.device).device
    except ow.Error as error:
        parser.exit(1, f"{error.message}\n")
    torch.backends.cudnn.allow_tf32 = False  # All contenders work in float32.
    if options.warm_up:
        _warm_up(options.rows, options.peers, device)
        return 0

    # Compiling is most of the time, so the benchmark's fills the disk caches beside the tests.
    workers = max(1, min(team.cores() // 2, _MOST_WORKERS))
    shares = [rows for n in range(workers) if (rows := options.rows[n::workers])] * (workers > 1)
    warm_up = [
        sys.executable,
        "-m",
        "bench.gpu_check",
        "--warm-up",
        "--device",
        device,
        "--peers",
        *options.peers,
    ]
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-n",
        str(workers * (workers > 1)),
        *options.tests,
    ]
    status, *_ = run_together(
        [tests, *([*warm_up, "--rows", *x] for x in shares)], device, TEST_SECONDS
    )

    is_real = device.startswith("cuda")
    name = (
        torch.cuda.get_device_name(device)
        if is_real
        else "The interpreter, whose times mean nothing"
    )
    print(f"\n{name}; torch {version('torch')}, triton {version('triton')}.")
    print(f"Tests: { {0: 'passed', None: 'not finished in time'}.get(status, 'failed') }.")
    is_sound = status == 0
    with torch.cuda.device(device) if is_real else contextlib.nullcontext():
        for line, is_fine in table(
            [WORKLOADS[x] for x in options.rows], options.peers, device, started + TOTAL_SECONDS
        ):
            print(line, flush=True)
            is_sound &= is_fine
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
