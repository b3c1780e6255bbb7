"""What a target is: traits for the compiler, and a printer of the loop IR.

Its devices, in `device.py`, allocate, compile and launch.
"""

import hashlib
from abc import ABC, abstractmethod
from typing import NamedTuple

from opwright.compiler.dump import dumped
from opwright.compiler.loops.ir import Argument, Function, Memory
from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.traits import Traits


class Source(NamedTuple):
    """Everything that a kernel's machine code depends on."""

    name: str
    text: str
    memories: tuple[Memory, ...]
    arguments: tuple[Argument, ...]
    threads: tuple[int, int]


class Target(ABC):
    name: str
    traits: Traits
    library: str
    """Where sorts and Fourier transforms run, as `explain` puts it."""

    @abstractmethod
    def render(self, function: Function) -> str:
        """As the text of a kernel that is named `KERNEL`."""

    def leaves_to_library(self, launch: Launch) -> bool:
        return False

    def source(self, function: Function) -> Source:
        """The kernel is named after its text, so that profilers tell kernels apart."""
        text = self.render(function)
        name = f"opwright_{function.name}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        text = dumped(self.name, text.replace(KERNEL, name))
        return Source(name, text, function.memories, function.arguments, function.threads)


KERNEL = "opwright_kernel"
