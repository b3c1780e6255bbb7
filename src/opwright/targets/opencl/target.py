"""OpenCL as a target. `explain` uses this too, with no driver and no pyopencl."""

from opwright.compiler.graph import atomics, simplify
from opwright.compiler.loops import half_casts, vector_math
from opwright.compiler.loops.ir import Function
from opwright.compiler.traits import GRID, ThreadGroup
from opwright.ir import ops
from opwright.ir.rewrite import Rules
from opwright.targets.opencl.printer import print_function
from opwright.targets.target import Target

_KERNEL_RULES = Rules(vector_math.RULES, half_casts.RULES)
_KERNEL_RULES.on(ops.MUL)(simplify.trivial_factor)
_LARGEST_GROUP = 256
"""What nearly every GPU allows."""
_MOST_BUFFERS = 120
"""A driver need take only 1,024 bytes of arguments."""


class OpenCl(Target):
    name, library = "opencl", "on the host"

    def __init__(self, largest_group: int = _LARGEST_GROUP) -> None:
        most = 1 << min(largest_group, _LARGEST_GROUP).bit_length() - 1
        # Each of a thread's elements is another copy of the text, so it takes few.
        group = ThreadGroup(
            max(most // 2, 1), most, elements=1, most_elements=4, multiplies_half_floats=False
        )
        self.traits = GRID._replace(
            processor=group,
            last_rules=atomics.RULES,
            kernel_rules=_KERNEL_RULES,
            most_buffers=_MOST_BUFFERS,
        )

    def render(self, function: Function) -> str:
        return print_function(function)
