import gc
import os
import tempfile
from pathlib import Path

import pytest

# Set before Opwright is imported. Workers and subprocesses inherit it, and so share the kernels.
if "OPWRIGHT_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="opwright-tests-")
    os.environ["OPWRIGHT_TEST_CACHE"] = _cache.name
os.environ["OPWRIGHT_CACHE_DIR"] = os.environ["OPWRIGHT_TEST_CACHE"]
# Idle threads of one worker would spin on the core that the other needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure():
    if name := os.environ.get("OPWRIGHT_TEST_CPU"):
        import other_cpus

        other_cpus.pretend(name)


def pytest_collection_finish():
    """With four frameworks loaded, the collector would spend its time walking their objects."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def shared(name):
    if not (SHARED_DATA / name).exists():
        pytest.skip(f"../shared/data/{name} is absent")
    return SHARED_DATA / name


@pytest.fixture
def shakespeare():
    return shared("tinyshakespeare.txt")


@pytest.fixture
def mnist():
    return shared("mnist")


@pytest.fixture(autouse=True)
def target(request, monkeypatch):
    """With OPWRIGHT_TEST_TARGET=triton, any test at all runs on the GPU target."""
    if os.environ.get("OPWRIGHT_TEST_TARGET") == "triton":
        from on_device import redirect

        redirect(monkeypatch)


def pytest_terminal_summary(terminalreporter):
    """The registers, spills and shared memory of the compiled GPU kernels."""
    reports = (x for kind in ("passed", "failed") for x in terminalreporter.getreports(kind))
    for line in sorted(
        x for report in reports for name, x in report.user_properties if name == "resources"
    ):
        terminalreporter.write_line(line)
