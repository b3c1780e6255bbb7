"""Prints the worst error of each vector function, in units in the last place.

    python tools/measure_ulps.py

Half the arguments are random bit patterns, which cover every exponent, and half lie where the
functions do most of their work. float32 is held against float64, and float64 against mpmath.
"""

import mpmath
import numpy as np
from scipy import special

import opwright as ow

FUNCTIONS = [
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "power", "rsqrt", "erf"),
    *("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh"),
]
WIDE = {"erf": special.erf, "rsqrt": lambda x: 1 / np.sqrt(x)}
EXACT = {
    "exp2": lambda x: mpmath.power(2, x),
    "log2": lambda x: mpmath.log(x, 2),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
}


def arguments(dtype, samples, seed):
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    patterns = np.frombuffer(random.bytes(samples // 2 * info.bits // 8), dtype)
    ordinary = random.standard_normal(samples // 2) * 10 ** random.uniform(-2, 3, samples // 2)
    edges = [0, 1, 2, 3, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal]
    edges += [np.log(info.max), np.log(info.smallest_subnormal), np.pi, np.pi / 2, 22765 * np.pi]
    edges += [np.log(info.max) + 0.69, info.maxexp - 0.001, 1 - info.epsneg, 1 + info.eps]
    edges = random.permutation(np.tile([*edges, *(-edge for edge in edges)], 40))
    return np.concatenate(
        [patterns[~np.isnan(patterns)][: samples // 3], ordinary, edges], dtype=dtype
    )


def worst_error(name, dtype, samples):
    inputs = [arguments(dtype, samples, seed) for seed in range(1 + (name in ("power", "arctan2")))]
    found = getattr(ow, name)(*inputs)
    with np.errstate(all="ignore"):
        wide = (WIDE.get(name) or getattr(np, name))(*(x.astype(float) for x in inputs))
        rounded = wide.astype(dtype)
        spacing = np.spacing(np.minimum(np.abs(rounded), np.finfo(dtype).max / 2)).astype(float)
    ordinary = np.isfinite(rounded) & np.isfinite(inputs).all(0) & (wide != 0)
    if not np.array_equal(found[~ordinary], rounded[~ordinary], equal_nan=True):
        return np.inf
    if dtype == "float32":
        return np.max(np.abs(found[ordinary] - wide[ordinary]) / spacing[ordinary])
    columns = (array[ordinary].tolist() for array in (found, spacing, *inputs))
    with mpmath.workprec(120):
        exact = EXACT.get(name) or getattr(mpmath, name.replace("arc", "a"))
        rows = zip(*columns, strict=True)
        return np.max([float(abs(y - exact(*xs)) / unit) for y, unit, *xs in rows])


if __name__ == "__main__":
    print("| | float32 | float64 |\n| --- | --: | --: |")
    for name in FUNCTIONS:
        errors = (worst_error(name, *run) for run in (("float32", 20_000_000), ("float64", 60_000)))
        print(f"| `{name}` |", " | ".join(f"{error:.1f}" for error in errors), "|")
