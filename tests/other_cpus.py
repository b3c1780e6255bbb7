"""Has this process generate code for another x86 CPU, which this one can also run."""

import sys

from opwright.targets.llvm import machine

_AVX2 = "+avx,+avx2,+fma"
CPUS = {
    "sse2": ("x86-64", "+sse2", 16, 16),
    "avx2": ("haswell", f"{_AVX2},+f16c", 32, 16),
    "the shapes of NEON": ("haswell", _AVX2, 16, 32),
    "the shapes of AVX-512": ("haswell", _AVX2, 64, 32),
}
"""LLVM's name and features, then the bytes in a vector and the number of registers."""


def can_run(name):
    return set(CPUS[name][1].split(",")) <= set(machine.host().features.split(","))


def pretend(name):
    """Before anything is compiled. A CPU that cannot run such code stays itself."""
    cpu, features, width, registers = CPUS[name]

    class Other(machine.Machine):
        vector_bytes, vector_registers = width, registers

    if can_run(name):
        other = Other(machine.host().triple, cpu, features)
        for module in ("machine", "routines", "steps", "team"):
            sys.modules[f"opwright.targets.llvm.{module}"].host = lambda: other
