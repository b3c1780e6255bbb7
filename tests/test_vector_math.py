"""Accuracy of the vector functions, in units in the last place."""

import pytest

from tools.measure_ulps import FUNCTIONS, worst_error


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulps_over_the_whole_range(name, dtype):
    assert worst_error(name, dtype, samples={"float32": 300_000, "float64": 3_000}[dtype]) <= 4
