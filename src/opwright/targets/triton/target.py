"""Triton as a target. `explain` uses this too, with no GPU and no Triton."""

import numpy as np

from opwright.compiler.graph import atomics, simplify
from opwright.compiler.loops import vector_math
from opwright.compiler.loops.ir import Function
from opwright.compiler.schedule.kernel import Launch
from opwright.compiler.traits import GRID
from opwright.ir import dtypes, ops
from opwright.ir.node import Node, where
from opwright.ir.rewrite import Rules
from opwright.targets.target import Target
from opwright.targets.triton.printer import print_function

_KERNEL_RULES = Rules(vector_math.RULES)
_KERNEL_RULES.on(ops.MUL)(simplify.trivial_factor)


@_KERNEL_RULES.on(ops.ROUND)
def round_to_even(node: Node) -> Node:
    (x,) = node.inputs
    whole_from = 2.0 ** np.finfo(x.dtype).nmant
    size = where(abs(x) < whole_from, abs(x) + whole_from - whole_from, abs(x))
    return vector_math.with_sign_of(size, x)


class Triton(Target):
    name, library = "triton", "in PyTorch"
    traits = GRID._replace(
        last_rules=atomics.RULES,
        kernel_rules=_KERNEL_RULES,
        shares_launches=True,
        deepest_fused_product=256,
        costs=GRID.costs._replace(half_side=64, halves=("float16", "bfloat16")),
    )

    def render(self, function: Function) -> str:
        return print_function(function)

    def leaves_to_library(self, launch: Launch) -> bool:
        """PyTorch's result has its operands' dtype."""
        if not (product := launch.product) or not product.is_plain:
            return False
        is_half = product.left.buffer.dtype in dtypes.HALF_FLOATS
        return launch.stores_rounded_product if is_half else launch.stores_product_only
