"""The disk cache, threads and processes."""

import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from helpers import assert_close, assert_equal, normal, output_of, run_python, start_python

import opwright as ow
from opwright.targets.llvm import cores, disk_cache, team

PROGRAM = """
    import numpy as np, opwright as ow
    def helper(x):
        return x * {factor}
    @ow.primitive
    def op(x):
        return helper(x).sum() + (x @ x)
    print(op(np.arange(4.0)), ow.stats().compiles > 0)
"""


def test_a_new_process_compiles_nothing_and_sees_changed_code(tmp_path):
    def run(factor):
        return run_python(PROGRAM.format(factor=factor), OPWRIGHT_CACHE_DIR=tmp_path / "cache")

    assert [run(2), run(2)] == ["26.0 True", "26.0 False"]
    assert [run(3).split()[0], run("x").split()[0]] == ["32.0", "28.0"]
    assert (tmp_path / "cache" / "kernels").stat().st_mode & 0o777 == 0o700


def test_a_damaged_cache_is_rebuilt(tmp_path):
    def run():
        return run_python(PROGRAM.format(factor=2), OPWRIGHT_CACHE_DIR=tmp_path)

    run()
    for kept in (0.5, 0):
        for path in tmp_path.rglob("*.kernel"):
            os.truncate(path, int(path.stat().st_size * kept))
        assert run() == "26.0 True"
    assert run() == "26.0 False"


def test_a_cache_that_cannot_be_written_only_warns(tmp_path):
    (tmp_path / "file").touch()
    process = start_python(PROGRAM.format(factor=2), OPWRIGHT_CACHE_DIR=tmp_path / "file" / "cache")
    out, err = process.communicate(timeout=60)
    assert out.strip() == "26.0 True" and err.count("cannot write its cache") == 1


def test_a_cache_that_others_can_write_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path))
    disk_cache.write("recipe", b"code")
    assert disk_cache.read("recipe") == b"code"
    for mode, user in ((0o770, os.geteuid()), (0o702, os.geteuid()), (0o700, os.geteuid() + 1)):
        (tmp_path / "kernels").chmod(mode)
        monkeypatch.setattr(os, "geteuid", lambda user=user: user)
        assert disk_cache.read("recipe") is None
        with pytest.warns(UserWarning, match="another user could change it"):
            disk_cache.write("other", b"code")


def test_the_cache_keeps_to_its_limit_and_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OPWRIGHT_CACHE_MB", "2")
    disk_cache.write("favourite", b"code")
    (stranger := next(tmp_path.glob("kernels/*")) / "notes.txt").write_bytes(bytes(50_000))
    for n in range(1000):
        disk_cache.write(str(n), bytes(8000))
        assert disk_cache.read("favourite") and disk_cache.read(str(n))
    assert 1 << 20 < sum(x.stat().st_size for x in tmp_path.rglob("*.kernel")) <= 2 << 20
    assert stranger.exists()
    monkeypatch.setenv("OPWRIGHT_CACHE_MB", "2 GB")
    with pytest.raises(ValueError, match="OPWRIGHT_CACHE_MB must be a whole number"):
        disk_cache.write("other", b"code")


def test_code_is_loaded_beside_its_constants_whatever_else_is_mapped():
    """The kernel maps each page into the highest gap, and only one is left above the array."""
    code = """
        import ctypes, mmap, numpy as np
        from opwright.targets.llvm import machine
        text = "define double @f(double %x) {\\n %y = fmul double %x, 3.25\\n ret double %y }"
        code, pages = machine.object_code(text, machine.host()), []
        first, array = machine.load(code, ("f",)), np.empty(3 << 30, np.uint8)
        address = lambda page: ctypes.addressof(ctypes.c_char.from_buffer(page))
        while len(pages) < 2 or address(pages[-1]) > array.ctypes.data:
            pages.append(mmap.mmap(-1, mmap.PAGESIZE))
        pages[-2].close()
        second = machine.load(code, ("f",))
        print(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(second["f"])(2))
    """
    assert run_python(code) == "6.5"


def test_processes_share_an_empty_cache(tmp_path):
    started = [
        start_python(PROGRAM.format(factor=2), OPWRIGHT_CACHE_DIR=tmp_path) for _ in range(4)
    ]
    assert [output_of(process).split()[0] for process in started] == ["26.0"] * 4


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_fork(library):
    code = f"""
        import os, signal, {library} as xp, opwright as ow
        x = xp.ones((1000, 1000))
        ow.sum(x)
        child = os.fork()
        signal.alarm(60)
        right = float(ow.sum(x)) == 1e6 and float(ow.mean(x)) == 1
        if not child:
            os._exit(0 if right else 1)
        print(right, os.waitpid(child, 0)[1])
    """
    assert run_python(code, OPWRIGHT_THREADS=2) == "True 0"


def test_threads_make_their_first_call_together():
    op, barrier = ow.primitive(lambda x: ow.softmax(x * 1.25) @ x.T), Barrier(4)

    def work(seed):
        x = normal(200, 300, seed=seed)
        weights = np.exp(1.25 * x.astype(float))
        barrier.wait()
        for _ in range(20):
            assert_close(op(x), weights / weights.sum(1, keepdims=True) @ x.T, 1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_results_are_bit_identical_for_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(team, "_chosen_threads", None)

    @ow.primitive
    def loss(table, w, gain, ids):
        return (ow.layer_norm(ow.embedding(ids, table) @ w, gain) ** 3).mean()

    args = normal(50, 600), normal(600, 333), normal(333), np.arange(1500) % 47
    results = []
    for count in (1, 2, 3, 7):
        ow.set_num_threads(count)
        value, gradients = ow.value_and_grad(loss, (0, 1, 2))(*args)
        results.append([value, *gradients])
    for first, *others in zip(*results, strict=True):
        for other in others:
            assert_equal(other, first)


def test_workers_work_and_then_sleep():
    code = """
        import time, numpy as np, opwright as ow
        x = np.ones((1000, 1000), np.float32)
        ow.matmul(x, x)
        elsewhere = lambda: time.process_time() - time.thread_time()
        start = elsewhere()
        for _ in range(20):
            ow.matmul(x, x)
        time.sleep(0.5)
        busy = elsewhere()
        time.sleep(0.5)
        print(busy - start > 0.01, elsewhere() - busy < 0.01)
    """
    assert run_python(code, OPWRIGHT_THREADS=2, OPENBLAS_NUM_THREADS=1) == "True True"


def test_importing_loads_no_framework():
    code = "import sys, opwright; print({'torch', 'typer', 'rich', 'llvmlite'} & set(sys.modules))"
    assert run_python(code) == "set()"


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_every_thread_treats_subnormals_as_the_caller_does(library):
    """A thread starts with its parent's mode, and JAX calls us from threads that flush to zero."""
    code = f"""
        import numpy, torch, opwright as ow
        x = {library}.asarray(numpy.full(1 << 24, 1e-40, "f"))
        for flushes in (True, False, True):
            torch.set_flush_denormal(flushes)
            kept = [numpy.asarray(ow.multiply(x, 2.0)).view("i").astype(bool) for _ in range(5)]
            print(numpy.mean(kept), end=" ")
    """
    assert run_python(code, OPWRIGHT_THREADS=2) == "0.0 1.0 0.0"


def test_the_cache_folder_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OPWRIGHT_CACHE_DIR", "~/x")
    disk_cache.write("recipe", b"code")
    assert os.listdir() == ["home"] and os.listdir("home/x") == ["kernels"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", 8),
        ("OMP_NUM_THREADS=1", 1),
        ("OMP_NUM_THREADS=3,2", 3),
        ("OMP_NUM_THREADS=64", 8),
        ("OMP_NUM_THREADS=0 MKL_NUM_THREADS=many", 8),
        ("OMP_NUM_THREADS=3 MKL_NUM_THREADS=2", 2),
        ("OMP_NUM_THREADS=1 OPWRIGHT_THREADS=5", 5),
        ("OMP_NUM_THREADS=1 LOCAL_WORLD_SIZE=2", 4),
        ("OMP_NUM_THREADS=3 LOCAL_WORLD_SIZE=2", 3),
    ],
)
def test_the_environment_sets_the_number_of_threads(settings, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(x.split("=") for x in settings.split()))
    monkeypatch.setattr(team, "cores", lambda: 8)
    monkeypatch.setattr(team, "_chosen_threads", None)
    for name in ("_threads_from_environment", "_threads_asked_for"):
        monkeypatch.setattr(team, name, getattr(team, name).__wrapped__)
    assert team.size() == expected


def version_1(quota):
    return {"a/b/cpu.cfs_quota_us": quota, "a/b/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("kind", "root", "files", "expected"),
    [
        ("cgroup2", "/", {"a/b/cpu.max": "250000 100000"}, 2),
        ("cgroup2", "/", {"a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ("cgroup2", "/", {"a/b/cpu.max": "max 100000", "other/cpu.max": "1000 100000"}, 8),
        ("cgroup2", "/a/b", {"cpu.max": "50000 100000"}, 1),
        ("cgroup", "/", version_1("400000"), 4),
        ("cgroup", "/", version_1("-1"), 8),
        ("cgroup", "/", version_1("9900000"), 8),
    ],
)
def test_threads_stay_within_a_cgroups_quota(kind, root, files, expected, tmp_path, monkeypatch):
    mounts = f"37 36 0:33 {root} {tmp_path} rw shared:9 - {kind} cgroup rw,cpu,cpuacct"
    groups = "0::/a/b" if kind == "cgroup2" else "3:cpuset:/\n2:cpu,cpuacct:/a/b\n0::/"
    for name, text in (files | {"mountinfo": mounts, "cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert team.cores.__wrapped__() == expected


def test_workers_use_every_core_when_openmp_has_pinned_the_main_thread():
    code = """
        import os, threading, time
        before = os.sched_getaffinity(0)
        import torch, numpy as np, opwright as ow
        from opwright.targets.llvm import cores
        ow.sum(np.ones((1000, 1000)))
        time.sleep(0.2)
        (worker,) = (x for x in threading.enumerate() if x.name == "opwright-1")
        print(cores.allowed() == before == os.sched_getaffinity(worker.native_id))
    """
    assert run_python(code, OMP_PROC_BIND="true", OPWRIGHT_THREADS=2) == "True"
