"""Accuracy of the vector functions, in units in the last place."""

import numpy as np
import pytest

import opwright as ow
from opwright.targets.llvm import cache
from opwright.targets.llvm import target as llvm
from tools.measure_ulps import FUNCTIONS, worst_error


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulps_over_the_whole_range(name, dtype):
    assert worst_error(name, dtype, samples={"float32": 300_000, "float64": 3_000}[dtype]) <= 4


def test_exp_is_the_same_with_and_without_ldexp(monkeypatch):
    x = np.concatenate([np.linspace(-105, 90, 400_001), [np.nan, np.inf, -np.inf]], dtype="f")
    results = []
    for rules in (llvm.EXPANSIONS, llvm.AVX512_EXPANSIONS):
        with monkeypatch.context() as patch:
            patch.setattr(cache, "_in_use", {})
            for name in ("EXPANSIONS", "AVX512_EXPANSIONS"):
                patch.setattr(llvm, name, rules)
            op = ow.primitive(lambda x: ow.exp(x))
            results.append((op(x), "ldexp" in ow.explain(op, x).kernels[0].source))
    assert [uses_ldexp for _, uses_ldexp in results] == [False, True]
    np.testing.assert_array_equal(results[0][0], results[1][0])
