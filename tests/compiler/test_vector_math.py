"""Accuracy of the vector functions, in units in the last place."""

from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest

import opwright as ow
from opwright.compiler.loops import vector_math
from opwright.ir.rewrite import Rules
from opwright.targets.llvm import cache, machine
from opwright.targets.llvm import target as llvm
from tools.measure_ulps import FUNCTIONS, worst_error


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_within_four_ulps_over_the_whole_range(name, dtype):
    assert worst_error(name, dtype, samples={"float32": 300_000, "float64": 3_000}[dtype]) <= 4


def test_exp_is_the_same_with_and_without_ldexp(monkeypatch):
    x = np.concatenate([np.linspace(-105, 90, 400_001), [np.nan, np.inf, -np.inf]], dtype="f")
    target, results, texts, assemble = llvm.on_host(), [], [], machine.object_code
    monkeypatch.setattr(machine, "object_code", lambda *x: texts.append(x[0]) or assemble(*x))
    monkeypatch.setattr(
        cache, "disk_cache", SimpleNamespace(read=lambda _: None, write=lambda *_: None)
    )
    for rules in (vector_math.RULES, Rules(vector_math.WITH_LDEXP, vector_math.RULES)):
        with monkeypatch.context() as patch:
            patch.setattr(cache, "_in_use", {})
            patch.setattr(cache, "_recent", OrderedDict())
            patch.setattr(target, "traits", target.traits._replace(kernel_rules=rules))
            y = ow.primitive(lambda x: ow.exp(x))(x)
            results.append((y, any("ldexp" in text for text in texts)))
    assert [uses_ldexp for _, uses_ldexp in results] == [False, True]
    np.testing.assert_array_equal(results[0][0], results[1][0])
