"""The CPU as a target."""

import functools
import math

from opwright.compiler.graph import narrow_rows
from opwright.compiler.loops import vector_math
from opwright.compiler.loops.ir import Function
from opwright.compiler.traits import Core, Costs, Traits
from opwright.ir.rewrite import Rules
from opwright.targets.llvm import machine
from opwright.targets.llvm.arithmetic import half_cast_rules
from opwright.targets.llvm.machine import Machine
from opwright.targets.llvm.printer import print_function
from opwright.targets.target import Target

_CACHE_SHARE = 1 / 2
"""Of the last level, which other cores and programs use too."""


class Llvm(Target):
    name, library = "cpu", ""

    def __init__(self, cpu: Machine | None = None) -> None:
        self.machine = cpu = cpu or machine.host()
        streams_from = _CACHE_SHARE * machine.caches().shared if cpu.is_x86 else math.inf
        self.core = Core(cpu.vector_bytes, streams_from)
        self.traits = Traits(
            self.core,
            Costs(halves=("bfloat16",) * cpu.multiplies_pairs),
            first_rules=narrow_rows.RULES,
            kernel_rules=_expansions(cpu),
            uses_winograd=True,
        )

    def render(self, function: Function) -> str:
        return print_function(function)


@functools.cache
def _expansions(cpu: Machine) -> Rules:
    """One object for each CPU, since plans are kept by their traits."""
    exponentials = vector_math.WITH_LDEXP if cpu.vector_bytes == 64 else Rules()
    return Rules(exponentials, vector_math.RULES, half_cast_rules(cpu))


def on_host() -> Llvm:
    return _made(machine.host(), machine.caches())


@functools.cache
def _made(cpu: Machine, caches: machine.Caches) -> Llvm:
    return Llvm(cpu)
