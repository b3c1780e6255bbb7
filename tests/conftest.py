import os
import tempfile
from pathlib import Path

import pytest

# Set before Opwright is imported. Workers and subprocesses inherit it, and so share the kernels.
if "OPWRIGHT_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="opwright-tests-")
    os.environ["OPWRIGHT_TEST_CACHE"] = _cache.name
os.environ["OPWRIGHT_CACHE_DIR"] = os.environ["OPWRIGHT_TEST_CACHE"]

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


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
