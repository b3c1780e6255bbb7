"""Which cores this process may run on, and how many of them it may keep busy."""

import ctypes
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

PROCESS = Path("/proc/self")
_OPENMP_LIBRARY = re.compile(r"/.*/lib[gi]?omp5?[-.][^/\n]*$", re.MULTILINE)
_CGROUP_MOUNT = re.compile(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)


def allowed() -> set[int]:
    """Under OMP_PROC_BIND, loading OpenMP pins the calling thread to one place out of several."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    own = os.sched_getaffinity(0)
    for path in set(_OPENMP_LIBRARY.findall(_text(PROCESS / "maps"))):
        with suppress(OSError, AttributeError):
            if own in (places := list(_places(ctypes.CDLL(path, os.RTLD_NOLOAD)))):
                own = own.union(*places)
    return own


def _places(openmp: ctypes.CDLL) -> Iterator[set[int]]:
    for place in range(openmp.omp_get_num_places()):
        numbers = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
        openmp.omp_get_place_proc_ids(place, numbers)
        yield set(numbers)


def confine(cores: set[int]) -> None:
    """Lets the calling thread run on just these."""
    if hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # A sandbox may forbid it, which only costs speed.
            os.sched_setaffinity(0, cores)


def usable() -> int:
    """A quota rounds down, since threads that spin past it would all be throttled."""
    return max(1, math.floor(min([len(allowed()), *_quotas()])))


def _quotas() -> Iterator[float]:
    """In cores, for each of this process's cgroups and their parents that has one."""
    for folder in _cgroups():
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # Version 2, then version 1.
        if found := re.match(r"\s*(\d+)\s+([1-9]\d*)", " ".join(_text(folder / x) for x in files)):
            yield int(found[1]) / int(found[2])


def _cgroups() -> Iterator[Path]:
    rows = [line.split(":", 2) for line in _text(PROCESS / "cgroup").splitlines()]
    paths = {name: Path(path) for _, names, path in rows for name in names.split(",")}
    for root, mounted, kind, options in _CGROUP_MOUNT.findall(_text(PROCESS / "mountinfo")):
        if kind == "cgroup2" or "cpu" in options.split(","):
            path = paths.get("" if kind == "cgroup2" else "cpu", Path(root))
            inside = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (Path(mounted, x) for x in (inside, *inside.parents))


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
