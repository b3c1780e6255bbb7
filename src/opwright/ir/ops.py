"""The core ops. Everything that Opwright computes is composed from these.

A comment gives the meaning of a node's `attr` where it has one. The operands of an elementwise op
have equal shapes and dtypes: broadcasts and casts are always nodes of their own.
"""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    name: str
    elementwise: bool = False
    commutative: bool = False
    cost: int = 1
    """Roughly how many vector instructions one element takes."""

    def __repr__(self) -> str:
        return self.name


def _elementwise(name: str, *, commutative: bool = False, cost: int = 1) -> Op:
    return Op(name, elementwise=True, commutative=commutative, cost=cost)


INPUT = Op("input", cost=0)
CONST = Op("const", cost=0)  # the value of every element
ARRAY = Op("array", cost=0)  # a `Frozen` array
LIVE = Op("live", cost=0)  # an object whose `.array` is read afresh by each run
IOTA = Op("iota")  # 0, 1, 2, ... along the only axis

ADD = _elementwise("add", commutative=True)
SUB = _elementwise("sub")
MUL = _elementwise("mul", commutative=True)
# Zero when either factor is zero, even against infinity or NaN. The chain rule multiplies so.
MUL0 = _elementwise("mul0", commutative=True)
ROUNDED = "rounded"
"""The attr of a product that must not become part of an FMA."""
# a * b + c, rounded once. The compiler places these itself, so that recomputing is exact.
FMA = _elementwise("fma")
FMA0 = _elementwise("fma0")
# On integers these two truncate as in C, and give 0 for a zero divisor.
DIV = _elementwise("div", cost=6)
REM = _elementwise("rem", cost=100)
NEG = _elementwise("neg")
ABS = _elementwise("abs")
MAX = _elementwise("max", commutative=True, cost=2)
MIN = _elementwise("min", commutative=True, cost=2)
FLOOR = _elementwise("floor")
ROUND = _elementwise("round")  # halves go to the even neighbour
SQRT = _elementwise("sqrt", cost=8)
POW = _elementwise("pow", cost=150)
EXP = _elementwise("exp", cost=18)
EXPM1 = _elementwise("expm1", cost=20)
LOG = _elementwise("log", cost=26)
LOG1P = _elementwise("log1p", cost=34)
SIN = _elementwise("sin", cost=16)
COS = _elementwise("cos", cost=16)
TANH = _elementwise("tanh", cost=28)
ERF = _elementwise("erf", cost=30)
# Composed from the others, these five or their derivatives would lose digits.
EXP2 = _elementwise("exp2", cost=18)
LOG2 = _elementwise("log2", cost=26)
SINH = _elementwise("sinh", cost=36)
COSH = _elementwise("cosh", cost=30)
ATAN2 = _elementwise("atan2", cost=40)

LT = _elementwise("lt")
LE = _elementwise("le")
EQ = _elementwise("eq", commutative=True)
NE = _elementwise("ne", commutative=True)
AND = _elementwise("and", commutative=True)
OR = _elementwise("or", commutative=True)
XOR = _elementwise("xor", commutative=True)
SHL = _elementwise("shl")
SHR = _elementwise("shr")
WHERE = _elementwise("where")
CAST = _elementwise("cast")  # True if it must round to a 16-bit float even inside a kernel
BITCAST = _elementwise("bitcast", cost=0)
# Complex values are only moved, added and negated. All other arithmetic is on their parts.
COMPLEX = _elementwise("complex", cost=0)
REAL = _elementwise("real", cost=0)
IMAG = _elementwise("imag", cost=0)
# `Bounds`. Reports an index outside them and gives one inside, counted from the start.
CHECK_INDEX = _elementwise("check_index", cost=4)
STOP_GRADIENT = _elementwise("stop_gradient", cost=0)
# The same value under a new identity, so that it can be differentiated against on its own.
ALIAS = _elementwise("alias", cost=0)
# (new, old): the value `new`, whose gradient goes to `old`. A write under `no_grad` acts so.
OVERWRITE = _elementwise("overwrite", cost=0)
# (new, old): the value `new`, with its own gradient. That of `old` is zero, and not missing.
REPLACE = _elementwise("replace", cost=0)

RESHAPE = Op("reshape", cost=0)
PERMUTE = Op("permute", cost=0)  # for each axis of the result, the axis of the input
BROADCAST = Op("broadcast", cost=0)  # stretches axes of length 1; the rank stays
SLICE = Op("slice", cost=0)  # (axis, start, step)
PAD = Op("pad")  # (axis, number of zeros in front)
CONCAT = Op("concat")  # axis
WINDOW = Op("window", cost=0)  # a `Window`: overlapping stretches of an axis, none of them copied

REDUCE = Op("reduce")  # (ADD, MAX or MIN, axes); reduced axes stay, with length 1
CUMSUM = Op("cumsum", cost=10)  # along the last axis, where a loop could not use vectors
MATMUL = Op("matmul")  # a `Precision` or None; both operands have the same batch axes
CONVOLVE = Op("convolve")  # a `Convolution`
# (a, b, bounds). Group n has the rows of `a` from `bounds[n]` to `bounds[n + 1]`, and they meet
# `b[n]`. With the attr True it has those of the inner axis, and gives the n-th matrix of a stack.
GROUPED_MATMUL = Op("grouped_matmul")
GATHER = Op("gather")  # axis; as numpy.take_along_axis
SCATTER_ADD = Op("scatter_add")  # axis; the transpose of GATHER, added to a base
SCATTER_MAX = Op("scatter_max")  # axis; likewise, but the greatest stays. Of int32 or int64 alone

# The target's library does these two.
ARGSORT = Op("argsort")  # axis; stable and ascending, with NaN last
FFT = Op("fft")  # a `Transform`

# These two are `Bundle`s, and RESULT picks one of their values.
LOOP = Op("loop")  # a `Loop`
# (*values, *arguments): the values, whose gradients go to the arguments by the function `attr`.
CUSTOM = Op("custom", cost=0)
RESULT = Op("result", cost=0)  # which one

# (x, *values): `x`. After the run, the function `attr` is called with the arrays of `values`.
RECORD = Op("record", cost=0)

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Op))
PAIRED_MATMUL = Op("paired_matmul")
"""Its operands' float32 words each hold two bfloat16 terms. Only the compiler makes it."""
REARRANGEMENTS = frozenset({RESHAPE, PERMUTE})
COMPARISONS = frozenset({LT, LE, EQ, NE})
ON_GRID = "on a grid"
"""The attr of an alias of False, which counts as true in a plan for a GPU."""
GRADIENT_MARKERS = frozenset({STOP_GRADIENT, ALIAS, OVERWRITE, REPLACE})
SCATTERS = {SCATTER_ADD: ADD, SCATTER_MAX: MAX}
"""How each combines the values that meet."""
PRODUCTS = frozenset({MATMUL, CONVOLVE, GROUPED_MATMUL, PAIRED_MATMUL})
GIVEN = frozenset({INPUT, ARRAY, LIVE})
"""Values that are in memory before a program starts."""
VIEWS = frozenset({RESHAPE, PERMUTE, BROADCAST, SLICE})
STRIDED_VIEWS = VIEWS | {WINDOW}
"""A window is read like a view. Unlike one, it is never written through, or moved past an op."""
