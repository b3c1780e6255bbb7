"""One table for each family of ops. `test_ops.py` runs every row through the same checks."""

from cases import (
    activate,
    contract,
    convolve,
    create,
    elementwise,
    fourier,
    loops,
    loss,
    matrices,
    normalise,
    reduce,
    shape,
    special,
)

FAMILIES = (
    activate,
    contract,
    convolve,
    create,
    elementwise,
    fourier,
    loops,
    loss,
    matrices,
    normalise,
    reduce,
    shape,
    special,
)
CASES = [case for family in FAMILIES for case in family.CASES]
