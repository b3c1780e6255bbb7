"""Code for other CPUs than this one: compiled for them, and run here at their vector widths."""

from pathlib import Path

import numpy as np
import other_cpus
import pytest
from helpers import normal, run_python
from llvmlite import binding

import opwright as ow
from opwright.compiler.schedule.kernel import Launch
from opwright.targets.llvm import machine, steps, team
from opwright.targets.llvm.matmul_kernel import Variant
from opwright.targets.llvm.target import Llvm

AVX512 = "+avx,+avx2,+fma,+avx512f,+avx512vl,+avx512bw,+avx512dq"
MACHINES = {
    "zmm": machine.Machine("x86_64-unknown-linux-gnu", "skylake-avx512", AVX512),
    "ymm": machine.Machine("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma"),
    ".4s": machine.Machine("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
    "fmla.4s": machine.Machine("arm64-apple-darwin", "apple-m1", "+neon"),
}
"""By how their assembly spells a whole vector of float32."""


def launches():
    @ow.primitive
    def op(x, weight, table, index):
        scores = ow.softmax(ow.tanh(x @ weight) + table[index], -1)
        normed = ow.layer_norm(scores + table.T[:40]).astype(ow.bfloat16)
        return normed, ow.sin(x).sum(0), ow.exp(x.sum())

    arrays = normal(40, 33), normal(33, 70), normal(70, 70), np.arange(40)
    operation = op.traced(op.sorted(arrays, {})).operation
    plan = operation.program(((33, 1), (70, 1), (70, 1), (1,))).plan
    return [action for action in plan.actions if isinstance(action, Launch)]


@pytest.mark.parametrize("vector", MACHINES)
def test_kernels_compile_to_the_vectors_of_another_cpu(vector):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    other = MACHINES[vector]

    def assembly(text):
        return machine._target(other).emit_assembly(machine._prepare(text, other))

    kernels = [
        assembly(steps.source(launch, Llvm(other))) for launch in launches() if not launch.product
    ]
    assert sum(vector in kernel for kernel in kernels) >= 2
    assert not any("ldexp" in kernel for kernel in kernels)
    for is_indexed in (False, True):
        variant = Variant(np.dtype(np.float32), is_indexed)
        assert vector in assembly(steps._matmul_source(other, variant))
    assert "sched_yield" in assembly(team.runtime_source(other.is_x86))


@pytest.mark.parametrize("name", other_cpus.CPUS)
def test_other_vector_widths(name):
    if not other_cpus.can_run(name):
        pytest.skip(f"this CPU cannot run code for {name}")
    code = f"""
        import random, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        import other_cpus
        other_cpus.pretend({name!r})
        from fuzz import test_random_graphs
        for seed in range(1000, 1016):
            test_random_graphs.test_random_program(seed)
        import numpy as np, opwright as ow
        x = np.random.default_rng(0).standard_normal((21, 120), "f")
        np.testing.assert_allclose(ow.rfft(x), np.fft.rfft(x), atol=2e-5)

        every = np.arange(1 << 15, dtype=np.uint16).view(np.float16)[:0x7C01]
        with np.errstate(over="ignore"):
            assert (ow.multiply(every, 1.5) == every * 1.5).all()

        from fuzz.guard_pages import fenced_copy
        op = ow.primitive(lambda a, b: (a * b - (a + b).sum(-1, keepdims=True)) * a)
        for step, width in ((2, 9), (2, 65), (3, 12), (4, 10)):
            a = np.ones((5, 200 * step), "f")[:, : width * step : step]
            a = fenced_copy(a, random.Random(1))  # Its last element touches the fence.
            assert (op(a, a) == 1 - 2 * width).all()
        op = ow.primitive(lambda a, b: ow.softmax(ow.pad(a, [(0, 1), (0, 0)]) * b))
        for width in (12, 20):
            a = fenced_copy(np.ones((40, width)), random.Random(1))
            np.testing.assert_allclose(op(a, np.ones((41, width), "f")), 1 / width)

        from opwright.targets.llvm import cache
        print(max(x.note.lanes for x in cache._recent.values() if x.note))
    """
    assert run_python(code) == str(2 * other_cpus.CPUS[name][2] // 4)  # Two vectors side by side.
