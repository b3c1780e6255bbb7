"""Cortex's scalar code beside CPython's, and a matrix product as loops and as tensors.

Run `python -m bench.cortex [SIZE]`, where SIZE is the side of the matrices.
"""

import math
import statistics
import sys
import time
from typing import Any

import numpy as np

from bench.cortex_programs import PROGRAMS, Program
from opwright.cortex import Interpreter

PROGRAM = """
func with_loops[a, b] |
  let n := len[a]
  let c := []
  for i in n |
    let row := []
    for j in n |
      let total := 0
      for k in n | total := total + a[i][k] * b[k][j] ^
      row := push[row, total]
    ^
    c := push[c, row]
  ^
  return c
^
let ta := tensor[a]
let tb := tensor[b]
"""
WAYS = {
    "loops": ("with_loops[a, b]", 1),
    "tensors": ("ta @ tb", 21),
    "tensors, from and to arrays": ("(tensor[a] @ tensor[b]).tolist[]", 5),
}


def measure(size: int) -> dict[str, float]:
    """The median seconds of each way, after checking its result against NumPy's."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size))
    cortex = Interpreter({"a": a.tolist(), "b": b.tolist()})
    cortex.run(PROGRAM)
    seconds = {"tensors, first call": _timed(cortex, "ta @ tb")}
    for way, (expression, runs) in WAYS.items():
        seconds[way] = statistics.median(_timed(cortex, expression) for _ in range(runs))
        result: Any = cortex["result"]
        np.testing.assert_allclose(np.array(result), a @ b, rtol=0, atol=1e-10)
    return seconds


def _timed(cortex: Interpreter, expression: str) -> float:
    start = time.perf_counter()
    cortex.run(f"let result := {expression}")
    return time.perf_counter() - start


def beside_python(program: Program, size: int, runs: int = 7) -> tuple[float, float]:
    """The least CPU seconds of Cortex and of CPython, after checking that they agree."""
    cortex = Interpreter()
    cortex.run(program.cortex)
    ways = (lambda: cortex.run(f"main[{size}]")), (lambda: program.python(size))
    found, expected = (way() for way in ways)
    assert found == expected or math.isclose(found, expected, rel_tol=1e-12)
    least = [math.inf, math.inf]
    for _ in range(runs):
        for n, way in enumerate(ways):
            start = time.process_time()
            way()
            least[n] = min(least[n], time.process_time() - start)
    return least[0], least[1]


if __name__ == "__main__":
    print(f"{'':30}{'Cortex':>15}{'CPython':>15}")
    for name, program in PROGRAMS.items():
        ours, theirs = beside_python(program, program.size)
        print(f"{name:30}{1000 * ours:12.1f} ms{1000 * theirs:12.1f} ms{ours / theirs:8.2f}x")
    print()
    times = measure(int(sys.argv[1]) if sys.argv[1:] else 200)
    for name, time_taken in times.items():
        print(f"{name:30}{1000 * time_taken:12.2f} ms{times['loops'] / time_taken:10.0f}x")
