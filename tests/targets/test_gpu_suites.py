"""The op table, the random graphs and the edge cases, with every program on the GPU target.

`OPWRIGHT_TEST_TARGET=triton pytest` does the same for any other tests, and for all of the graphs.
"""

import pytest
import torch
from fuzz import test_fuzzed_chains, test_random_graphs
from helpers import assert_close, derivatives
from on_device import DEVICE, redirect
from ops import test_edge_cases, test_edge_kinds, test_ops

import opwright as ow

ONLY_ON_A_GPU = {"test_long_sums_in_every_contraction"}
"""Its millions of terms would take the interpreter minutes."""

globals().update(
    (f"{name}_of_{module.__name__.removeprefix('test_')}", test)  # Some names are in both.
    for module in (test_edge_cases, test_edge_kinds)
    for name, test in vars(module).items()
    if name.startswith("test_") and (name not in ONLY_ON_A_GPU or DEVICE != "triton-cpu")
)
test_integer_arithmetic = test_ops.test_integer_arithmetic
test_promotion_and_casts_follow_pytorch = test_ops.test_promotion_and_casts_follow_pytorch


@pytest.fixture(autouse=True)
def on_the_gpu_target(monkeypatch):
    redirect(monkeypatch, "triton")


@test_ops.each_case
def test_values_and_gradients(case):
    # Each row takes one dtype, and the dtypes take turns.
    dtype, tolerance = (torch.float32, 1e-5) if len(case.name) % 4 else (torch.float64, 1e-12)
    expected = derivatives(case.theirs, test_ops.inputs_of(case), torch.float64, order=1)
    found = derivatives(ow.primitive(case.ours), test_ops.inputs_of(case), dtype, order=1)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize("case", test_ops.CASES[::15], ids=lambda case: case.name)
def test_sixteen_bit_floats_and_odd_strides(case):
    test_ops.test_sixteen_bit_floats_are_computed_in_float32(case)
    test_ops.test_numpy_arrays_of_any_strides_and_eager_tensors(case)


@pytest.mark.parametrize("seed", range(16))
def test_random_program(seed):
    test_random_graphs.test_random_program(seed)


@pytest.mark.parametrize("seed", [0, 1, 1054])
def test_random_chain(seed, small_tiles):
    """The last takes a second derivative through a maximum that is not detached."""
    test_fuzzed_chains.test_chains_match_pytorch(seed, small_tiles)
