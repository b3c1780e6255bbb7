"""Code for other CPUs than this one: compiled for them, and run here at their vector widths."""

import platform
from pathlib import Path

import numpy as np
import pytest
from helpers import normal, run_python
from llvmlite import binding

import opwright as ow
from opwright.compiler.kernel import Launch
from opwright.targets.cpu import machine, steps, team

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

    kernels = [assembly(steps.source(launch, other)) for launch in launches() if not launch.product]
    assert sum(vector in kernel for kernel in kernels) >= 2
    assert not any("ldexp" in kernel for kernel in kernels)
    assert vector in assembly(steps._matmul_source(other, np.dtype(np.float32)))
    assert "sched_yield" in assembly(team.runtime_source(other.is_x86))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs code for older x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "features", "width", "registers"),
    [
        pytest.param("x86-64", "+sse2", 16, 16, id="SSE2"),
        pytest.param("haswell", "+avx,+avx2,+fma", 32, 16, id="AVX2"),
        pytest.param("haswell", "+avx,+avx2,+fma", 16, 32, id="the shapes of NEON"),
        pytest.param("haswell", "+avx,+avx2,+fma", 64, 32, id="the shapes of AVX-512"),
    ],
)
def test_other_vector_widths(cpu, features, width, registers):
    if not set(features.split(",")) <= set(machine.host().features.split(",")):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    code = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from opwright.targets.cpu import cache, machine, steps
        class Other(machine.Machine):
            vector_bytes, vector_registers = {width}, {registers}
        other = Other(machine.host().triple, {cpu!r}, {features!r})
        for name in ("machine", "routines", "steps", "team"):
            sys.modules["opwright.targets.cpu." + name].host = lambda: other
        import test_random_graphs
        for seed in range(1000, 1016):
            test_random_graphs.test_random_program(seed)
        import numpy as np, opwright as ow
        x = np.random.default_rng(0).standard_normal((21, 120), "f")
        np.testing.assert_allclose(ow.rfft(x), np.fft.rfft(x), atol=2e-5)
        print(max(x.note.lanes for x in cache._recent.values() if x.note))
    """
    assert run_python(code) == str(width // 4)
