"""A matrix product in Cortex, as loops and as tensors. Run `python -m bench.cortex [SIZE]`."""

import statistics
import sys
import time
from typing import Any

import numpy as np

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


if __name__ == "__main__":
    times = measure(int(sys.argv[1]) if sys.argv[1:] else 200)
    for name, time_taken in times.items():
        print(f"{name:30}{1000 * time_taken:12.2f} ms{times['loops'] / time_taken:10.0f}x")
