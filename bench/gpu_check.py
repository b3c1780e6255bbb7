"""Runs the GPU target's tests on a device, then times it beside PyTorch, within eight minutes.

python -m bench.gpu_check [--device cuda] [--rows ...] [--flash-clifford FOLDER]
"""

import argparse
import contextlib
import faulthandler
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

import torch

import opwright as ow
from bench.contenders import CHECKED_CALL, PEERS, Run, torch_options
from bench.gpu_workloads import RIVALS, WORKLOADS, beside_flash_clifford
from opwright.targets.llvm import team

ROOT = Path(__file__).parents[1]
TESTS = [
    str(path)
    for path in sorted(ROOT.glob("tests/targets/test_gpu_*.py"))
    if path.stem not in ("test_gpu_check", "test_gpu_compile")
]
TOLERANCE = 1e-4
TEST_SECONDS, TOTAL_SECONDS, LAST_SECOND = 270, 440, 470
"""No row starts after the second. At the third, one that is still running ends the process."""
_COLUMNS = ("eager", "compiled")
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


def _results(run: Run) -> list[torch.Tensor]:
    for _ in range(CHECKED_CALL):
        results = run()
    return [torch.tensor(x.tolist()) if isinstance(x, ow.Tensor) else x for x in results]


def _checked(workload: Any, name: str, device: str, exact: list[torch.Tensor]) -> Run:
    run = workload.prepare(name, device)
    pairs = zip(_results(run), exact, strict=True)
    error = torch.stack([((a.to(b) - b).norm() / b.norm()).cpu() for a, b in pairs]).max()
    if not error <= getattr(workload, "tolerance", TOLERANCE):
        raise ArithmeticError(f"{name} is off by {error:.1e} from float64")
    return run


def _cause(error: Exception) -> str:
    return " ".join(f"failed: {type(error).__name__}: {error}".replace("|", "/").split())[:300]


def measure(
    workload: Any, peers: Sequence[str], device: str
) -> tuple[dict[str, float], dict[str, str]]:
    """The times, and why any peer has none. Nothing is timed unless it agrees with float64."""
    torch.compiler.reset()  # All rows pass through one function, which it would stop compiling.
    exact, failures = _results(workload.prepare("reference", device)), {}
    runs = {"opwright": _checked(workload, "opwright", device, exact)}
    for name in (x for x in workload.peers if x in peers):
        try:
            runs[name] = _checked(workload, name, device, exact)
        except Exception as error:
            failures[name] = _cause(error)
    return seconds_per_call(runs, device), failures


def table(
    workloads: Sequence[Any], peers: Sequence[str], device: str, deadline: float
) -> Iterator[tuple[str, bool]]:
    """Each line, and whether it is free of trouble. The ratio is to the fastest peer."""
    bandwidth, columns = copy_bandwidth(device), [x for x in _COLUMNS if x in peers]
    yield f"Copy bandwidth: {bandwidth / 1e9:,.0f} GB/s.\n", True
    names = ["Ratio", "Opwright", *map(PEERS.get, columns), "Bytes at that rate", "Others"]
    yield f"| Milliseconds per call | {' | '.join(names)} |\n| --- |" + " --: |" * len(names), True
    for workload in workloads:
        if time.monotonic() > deadline:
            yield f"| {workload.title} | not run: out of time |", False
            continue
        try:
            seconds, failures = measure(workload, peers, device)
        except Exception as error:  # The other rows are still worth their minutes.
            yield f"| {workload.title} | {_cause(error)} |", False
            continue
        shown = {name: f"{1e3 * x:.3g}" for name, x in seconds.items()} | failures
        ours, *theirs = seconds.values()
        cells = [
            f"{min(theirs) / ours:.2f}" if theirs else "",
            *(shown.get(name, "") for name in ("opwright", *columns)),
            f"{1e3 * workload.bytes / bandwidth:.3g}",
            "; ".join(f"{title} {shown[name]}" for name, title in RIVALS.items() if name in shown),
        ]
        yield f"| {workload.title} | {' | '.join(cells)} |", not failures


def _warm_up(workloads: Sequence[Any], peers: Sequence[str], device: str) -> None:
    for workload in workloads:
        torch.compiler.reset()
        for name in ("opwright", *(x for x in workload.peers if x in peers)):
            with contextlib.suppress(Exception):  # The table will report it.
                workload.prepare(name, device)()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    peers = [*_COLUMNS, *RIVALS]
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--tests", nargs="+", default=TESTS)
    parser.add_argument("--flash-clifford", type=Path, metavar="FOLDER", help="a checkout of it")
    parser.add_argument("--warm-up", action="store_true", help=argparse.SUPPRESS)
    return parser


def _test_and_warm_up(options: argparse.Namespace, device: str) -> int | None:
    """Compiling is most of the time, so the benchmark's fills the disk caches beside the tests."""
    workers = max(1, min(team.cores() // 2, _MOST_WORKERS))
    shares = [rows for n in range(workers) if (rows := options.rows[n::workers])] * (workers > 1)
    warm_up = [sys.executable, "-m", "bench.gpu_check", "--warm-up", "--device", device]
    warm_up += ["--peers", *options.peers]
    if options.flash_clifford:
        warm_up += ["--flash-clifford", str(options.flash_clifford.resolve())]
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(workers * (workers > 1))]
    commands = [[*tests, *options.tests], *([*warm_up, "--rows", *x] for x in shares)]
    return run_together(commands, device, TEST_SECONDS)[0]


def main(argv: Sequence[str] | None = None) -> int:
    started, parser = time.monotonic(), _parser()
    options = parser.parse_args(argv)
    try:
        device = ow.zeros(0, device=options.device).device
    except ow.Error as error:
        parser.exit(1, f"{error.message}\n")
    known = dict(WORKLOADS)
    if folder := options.flash_clifford:
        if not (folder / "ops" / "__init__.py").is_file():
            parser.exit(1, f"{folder} is no checkout of flash-clifford: it has no ops package.\n")
        known |= beside_flash_clifford(known, folder)
    workloads = [known[x] for x in options.rows]
    torch.backends.cudnn.allow_tf32 = False  # Float32 means float32 for all contenders.
    if options.warm_up:
        _warm_up(workloads, options.peers, device)
        return 0
    status = _test_and_warm_up(options, device)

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
        for line, is_fine in table(workloads, options.peers, device, started + TOTAL_SECONDS):
            print(line, flush=True)
            is_sound &= is_fine
    return 0 if is_sound else 1


if __name__ == "__main__":
    faulthandler.dump_traceback_later(LAST_SECOND, exit=True)
    sys.exit(main())
