"""Ordinary scalar programs, each in Cortex and in plain Python. Both define `main` of a size."""

from collections.abc import Callable
from math import cos, exp, floor, log, sin, sqrt, tanh
from typing import Any, NamedTuple


class Program(NamedTuple):
    size: int
    python: Callable[[int], Any]
    cortex: str


PROGRAMS: dict[str, Program] = {}


def beside(size: int, cortex: str) -> Callable[[Any], Any]:
    def register(python: Any) -> Any:
        PROGRAMS[python.__name__.replace("_", " ")] = Program(size, python, cortex)
        return python

    return register


@beside(27, "func main[n] | if [n < 2] | return n ^ return main[n - 1] + main[n - 2] ^")
def fibonacci(n):
    if n < 2:
        return n
    return fibonacci(n - 1) + fibonacci(n - 2)


@beside(
    100,
    """
    func main[n] |
      let a := []
      for i in n |
        let row := []
        for j in n | row := push[row, (i * j) % 7 / 4] ^
        a := push[a, row]
      ^
      let c := a
      for i in n |
        for j in n |
          let total := 0
          for k in n | total += a[i][k] * a[k][j] ^
          c[i][j] := total
        ^
      ^
      return c
    ^
    """,
)
def matrix_product(n):
    a = []
    for i in range(n):
        row = []
        for j in range(n):
            row.append((i * j) % 7 / 4)
        a.append(row)
    c = [row.copy() for row in a]
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(n):
                total += a[i][k] * a[k][j]
            c[i][j] = total
    return c


@beside(
    300_000,
    """
    func main[n] |
      let is_prime := []
      for i in n | is_prime := push[is_prime, true] ^
      let count := 0
      for i in 2..n |
        if [is_prime[i]] |
          count += 1
          let j := i * i
          while [j < n] | is_prime[j] := false; j += i ^
        ^
      ^
      return count
    ^
    """,
)
def sieve(n):
    is_prime = []
    for _ in range(n):
        is_prime.append(True)
    count = 0
    for i in range(2, n):
        if is_prime[i]:
            count += 1
            j = i * i
            while j < n:
                is_prime[j] = False
                j += i
    return count


@beside(
    1200,
    """
    func main[n] |
      let xs := []
      for i in n | xs := push[xs, (i * 7919) % 1009] ^
      for i in 1..n |
        let x := xs[i]
        let j := i
        while [j > 0 && xs[j - 1] > x] | xs[j] := xs[j - 1]; j -= 1 ^
        xs[j] := x
      ^
      return xs
    ^
    """,
)
def insertion_sort(n):
    xs = []
    for i in range(n):
        xs.append((i * 7919) % 1009)
    for i in range(1, n):
        x = xs[i]
        j = i
        while j > 0 and xs[j - 1] > x:
            xs[j] = xs[j - 1]
            j -= 1
        xs[j] = x
    return xs


@beside(
    5000,
    """
    func main[n] |
      let longest := 0
      for start in 1..n |
        let x := start
        let steps := 0
        while [x != 1] |
          if [x % 2 == 0] | x := x / 2 ^ else | x := 3 * x + 1 ^
          steps += 1
        ^
        longest := max[longest, steps]
      ^
      return longest
    ^
    """,
)
def collatz(n):
    longest = 0
    for start in range(1, n):
        x = start
        steps = 0
        while x != 1:
            x = x // 2 if x % 2 == 0 else 3 * x + 1
            steps += 1
        longest = max(longest, steps)
    return longest


@beside(
    5000,
    """
    func main[n] |
      let words := split["One op gives one kernel and one gradient and no more"]
      let counts := {}
      for word in words | counts[lower[word]] := 0 ^
      let text := ""
      for i in n |
        for word in words |
          counts[lower[word]] += 1
          let kept := ""
          for c in word | if [c != "e"] | kept += c ^ ^
          if [len[kept] > 4] | text += upper[substring[kept, 0, 2]] ^
        ^
      ^
      return [counts, text]
    ^
    """,
)
def strings_and_dictionaries(n):
    words = "One op gives one kernel and one gradient and no more".split()  # noqa: SIM905
    counts = {}
    for word in words:
        counts[word.lower()] = 0
    text = ""
    for _ in range(n):
        for word in words:
            counts[word.lower()] += 1
            kept = ""
            for c in word:
                if c != "e":
                    kept += c
            if len(kept) > 4:
                text += kept[0:2].upper()
    return [counts, text]


@beside(
    50_000,
    """
    func main[n] |
      let total := 0
      for i in n |
        let x := (i + 1) / n
        total += exp[-x] * sin[x] + log[x] * cos[x] + sqrt[x] * tanh[x]
        total += abs[x - 0.5] + floor[x * 10] % 3 + min[x, 0.3] * max[x, 0.6] + x ** 1.5
      ^
      return total
    ^
    """,
)
def scalar_maths(n):
    total = 0.0
    for i in range(n):
        x = (i + 1) / n
        total += exp(-x) * sin(x) + log(x) * cos(x) + sqrt(x) * tanh(x)
        total += abs(x - 0.5) + floor(x * 10) % 3 + min(x, 0.3) * max(x, 0.6) + x**1.5
    return total


@beside(
    5000,
    """
    func solve[f, slope, goal] |
      let x := goal
      while [abs[f[x] - goal] > 1e-9] | x -= (f[x] - goal) / slope[x] ^
      return x
    ^
    func cube[x] | return x * x * x ^
    func cube_slope[x] | return 3 * x * x ^
    func main[n] |
      let total := 0
      for i in 1..n | total += solve[cube, cube_slope, i] ^
      return total
    ^
    """,
)
def newton(n):
    total = 0.0
    for i in range(1, n):
        total += solve(cube, cube_slope, float(i))
    return total


def solve(f, slope, goal):
    x = goal
    while abs(f(x) - goal) > 1e-9:
        x -= (f(x) - goal) / slope(x)
    return x


def cube(x):
    return x * x * x


def cube_slope(x):
    return 3.0 * x * x


@beside(
    3000,
    """
    let STEP :: 0.001
    func main[n] |
      let p := []
      let v := []
      for i in 5 | p := push[p, [i, i * i / 4]]; v := push[v, [0, i / 10]] ^
      for t in n |
        for i in 5 |
          for j in i + 1..5 |
            let dx := p[i][0] - p[j][0]
            let dy := p[i][1] - p[j][1]
            let squared := dx * dx + dy * dy + 0.1
            let pull := STEP / (squared * sqrt[squared])
            v[i][0] -= dx * pull; v[i][1] -= dy * pull
            v[j][0] += dx * pull; v[j][1] += dy * pull
          ^
        ^
        for i in 5 | p[i][0] += STEP * v[i][0]; p[i][1] += STEP * v[i][1] ^
      ^
      return p
    ^
    """,
)
def five_bodies(n):
    p, v = [], []
    for i in range(5):
        p.append([float(i), i * i / 4])
        v.append([0.0, i / 10])
    for _ in range(n):
        for i in range(5):
            for j in range(i + 1, 5):
                dx = p[i][0] - p[j][0]
                dy = p[i][1] - p[j][1]
                squared = dx * dx + dy * dy + 0.1
                pull = STEP / (squared * sqrt(squared))
                v[i][0] -= dx * pull
                v[i][1] -= dy * pull
                v[j][0] += dx * pull
                v[j][1] += dy * pull
        for i in range(5):
            p[i][0] += STEP * v[i][0]
            p[i][1] += STEP * v[i][1]
    return p


STEP = 0.001
