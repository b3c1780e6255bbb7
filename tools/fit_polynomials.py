"""Fits the polynomials of the vector maths, and prints `compiler/polynomials.py`.

    python tools/fit_polynomials.py > src/opwright/compiler/polynomials.py

Each is a weighted least-squares fit on Chebyshev nodes, which comes close to the minimax one.
Coefficients are rounded lowest first, and the rest are fitted again to make up for the rounding.
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 80
ERF_SPLIT = 0.875
NODES = 120


def fit(function, weight, low, high, count, dtype):
    angles = (mp.pi * (n + 0.5) / NODES for n in range(NODES))
    points = [(low + high) / 2 + (high - low) / 2 * mp.cos(angle) for angle in angles]
    weights, residuals = [weight(x) for x in points], [function(x) for x in points]
    coefficients = []
    for first in range(count):
        rows = [
            [w * x**n for n in range(first, count)] for x, w in zip(points, weights, strict=True)
        ]
        design = mp.matrix(rows)
        wanted = mp.matrix([w * y for y, w in zip(residuals, weights, strict=True)])
        solved = mp.lu_solve(design.T * design, design.T * wanted)
        coefficients.append(float(np.dtype(dtype).type(float(solved[0]))))
        residuals = [
            y - coefficients[-1] * x**first for x, y in zip(points, residuals, strict=True)
        ]
    return coefficients


def polynomials(dtype):
    single = dtype == "float32"
    root, split = mp.sqrt, mp.mpf(ERF_SPLIT)
    # name: (function, weight, low, high, coefficients)
    table = {
        "exp": (lambda r: (mp.expm1(r) - r) / r**2, abs, -0.3467, 0.3467, 5 if single else 11),
        "log": (
            lambda z: (2 * mp.atanh(root(z)) / root(z) - 2) / z,
            abs,
            0,
            0.0295,
            3 if single else 7,
        ),
        "sin": (lambda z: (mp.sin(root(z)) / root(z) - 1) / z, abs, 0, 2.55, 4 if single else 8),
        "atan": (lambda z: (mp.atan(root(z)) / root(z) - 1) / z, abs, 0, 1, 9 if single else 21),
        "erf": (
            lambda z: mp.erf(root(z)) / root(z) - 1,
            lambda z: 1,
            0,
            split**2,
            6 if single else 12,
        ),
        "log_erfc": (
            lambda t: mp.log(mp.erfc(t + split)),
            lambda t: mp.erfc(t + split) + (1e-5 if single else 1e-13),
            0,
            (4 if single else 6) - split,
            7 if single else 18,
        ),
    }
    return {name: fit(*row, dtype) for name, row in table.items()}


def in_parts(constant, count, dtype):
    parts = []
    for _ in range(count):
        parts.append(float(np.dtype(dtype).type(float(constant - mp.fsum(parts)))))
    return parts


def main():
    dtypes = ("float32", "float64")
    print('"""Written by tools/fit_polynomials.py. Coefficients start with the constant term."""\n')
    print(f"ERF_SPLIT = {ERF_SPLIT}")
    for name, constant, count in (("LN2", mp.ln2, 2), ("PI", mp.pi, 3)):
        print(f"{name} = {{")
        for dtype in dtypes:
            print(f'    "{dtype}": {in_parts(constant, count, dtype)},')
        print("}")
    print("POLYNOMIALS = {")
    for dtype in dtypes:
        print(f'    "{dtype}": {{')
        for name, coefficients in polynomials(dtype).items():
            print(f'        "{name}": [')
            print("".join(f"            {c!r},\n" for c in coefficients), end="")
            print("        ],")
        print("    },")
    print("}")


if __name__ == "__main__":
    main()
