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
os.environ["POCL_CACHE_DIR"] = os.path.join(os.environ["OPWRIGHT_TEST_CACHE"], "pocl")
os.environ["PYOPENCL_NO_CACHE"] = "1"
# Its optimiser would take four fifths of the time of these tests. `make fuzz` turns it on.
os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
# Idle threads of one worker would spin on the core that the other needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure():
    if os.environ.get("OPWRIGHT_TEST_TARGET") == "opencl":
        import triton  # noqa: F401  Its LLVM crashes if it is loaded after that of a later PoCL.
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
    """With OPWRIGHT_TEST_TARGET as triton, opencl or interpreter, any test at all runs there."""
    if name := os.environ.get("OPWRIGHT_TEST_TARGET"):
        from on_device import redirect

        redirect(monkeypatch, name)


@pytest.fixture(autouse=bool(os.environ.get("OPWRIGHT_TEST_TILES")))
def small_tiles(request, monkeypatch):
    """Makes tiles of a few elements worth it, so that small arrays take the paths of large ones.

    With OPWRIGHT_TEST_TILES set, every test has this.
    """
    from opwright.compiler.graph.convolutions import pixels
    from opwright.compiler.graph.convolutions.winograd import lowering as winograd
    from opwright.compiler.graph.recurrences import chunks
    from opwright.compiler.traits import Costs
    from opwright.ir import exponentials, formulas, groups
    from opwright.runtime import operation
    from opwright.targets.triton.target import Triton

    small = Costs(
        move=1000, pack=0.1, step=0, tile=64, cache=256, budget=256, lanes=16, fewest_chunks=2
    )
    monkeypatch.setattr(Costs.__new__, "__defaults__", tuple(small))
    monkeypatch.setattr(
        Triton, "traits", Triton.traits._replace(costs=small._replace(kernel_side=16, half_side=16))
    )
    if os.environ.get("OPWRIGHT_TEST_TARGET") == "opencl" or request.path.name == "test_opencl.py":
        from on_device import device_of

        opencl = device_of("opencl").target
        monkeypatch.setattr(
            opencl, "traits", opencl.traits._replace(costs=small._replace(kernel_side=16))
        )
    monkeypatch.setattr(exponentials, "SMALLEST_HOISTED", 0)
    monkeypatch.setattr(chunks, "_SHORTEST_CHUNK", 4)
    for name, least in (("_FEWEST_CHANNELS", 1), ("_FEWEST_TILES", 4)):
        monkeypatch.setattr(winograd, name, least)
    monkeypatch.setattr(winograd._Winograd, "pays", lambda _: True)
    for name, limit in (("_SHORTEST_ROW", 2), ("_SHORTEST_LINE", 2), ("_MOST_IN_VAIN", 1)):
        monkeypatch.setattr(pixels, name, limit)
    monkeypatch.setattr(groups, "_SMALLEST_MATRIX", 2)
    monkeypatch.setattr(formulas, "SHORTEST_SIDE", 2)
    operation._made.cache_clear()
    yield
    operation._made.cache_clear()


@pytest.fixture(autouse=bool(os.environ.get("OPWRIGHT_TEST_SYMBOLS")))
def symbolic_sizes(monkeypatch):
    """Makes each length a symbol in the very first trace. OPWRIGHT_TEST_SYMBOLS does so for all."""
    from opwright.frontend.tracing import compiled, families
    from opwright.runtime import versions

    monkeypatch.setattr(versions, "_UNPROVED", ())
    monkeypatch.setattr(compiled.Compiled, "declared_lengths", (-1,))
    monkeypatch.setattr(compiled, "Family", lambda lengths: families.Family([-1] * len(lengths)))
