"""Many short Fourier transforms at once, one in each lane of a vector.

Rows are turned into scratch memory, so that a point is a vector of real parts and then one of
imaginary parts. Stockham's passes go back and forth between two such buffers, and need no
shuffles. A real transform is a complex one of half the length, with one more pass.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opwright.ir.build import Transform
from opwright.ir.dtypes import DType, complex_of
from opwright.targets.llvm import abi
from opwright.targets.llvm.assembler import (
    I64,
    PTR,
    Function,
    Module,
    Register,
    Type,
    Word,
    literal,
)
from opwright.targets.llvm.transposition import transpose_back, transpose_columns

_RADICES = (4, 2, 3, 5)
_MOST_POINTS = 8192
"""Beyond this the buffers outgrow a core's cache, which a single row still fits."""

_Complex = tuple[Register, Register]


class Arguments(NamedTuple):
    """The words that follow the slots of the operand and the result."""

    points: int
    is_real: int
    inverse: int
    source_width: int
    target_width: int
    spare_start: int
    """Where the second buffer starts in scratch memory, in bytes."""
    roots: int
    """The address of the first of `tables`, like the next of the second."""
    weights: int


def points_of(transform: Transform) -> int | None:
    """The length of the complex transform that it takes, if this kernel can do that."""
    points, odd = divmod(transform.length, 2 if transform.is_real else 1)
    is_smooth = points > 0 and math.prod(_RADICES) ** points.bit_length() % points == 0
    return points if is_smooth and not odd and points <= _MOST_POINTS else None


def tables(transform: Transform, points: int, dtype: DType) -> list[NDArray[Any]]:
    """The roots of unity, and each frequency's two weights in `_write_mix`."""
    turn = 1j if transform.inverse else -1j
    roots = np.exp(2 * np.pi * turn * np.arange(points) / points)
    odd_part = turn * np.exp(np.pi * turn * np.arange(points + 1) / points)
    weights = np.stack([1 + odd_part, 1 - odd_part], -1) / (2 if transform.inverse else 4)
    return [x.astype(complex_of(dtype)) for x in (roots, weights)]


def write_fourier_kernel(vector: Type) -> str:
    module = Module()
    _Writer(module.function(abi.ENTRY, *abi.PARAMETERS, exported=True), vector).write()
    return str(module)


class _Writer:
    def __init__(self, f: Function, vector: Type) -> None:
        self.f, self.vector = f, vector
        self.given = {
            name: abi.argument(f, 4 + n, PTR if name in ("roots", "weights") else I64)
            for n, name in enumerate(Arguments._fields)
        }
        self.points = self.given["points"]
        self.inverse = f.compare("ne", self.given["inverse"], 0)
        self.current = f.variable(abi.SCRATCH)
        self.spare = f.variable(f.at(abi.SCRATCH, "i8", self.given["spare_start"]))

    def write(self) -> None:
        f, given, (element, lanes) = self.f, self.given, self.vector
        widths = given["source_width"], given["target_width"]
        length = f.splat(f.convert("sitofp", self.points, element), lanes)
        scale = f.binary("fdiv", literal(1, self.vector), length)
        with f.loop(abi.FIRST_ROW, abi.END_ROW, lanes) as row:
            rows = f.sub(abi.END_ROW, row)
            source, target = (
                f.at(abi.slot_address(f, n), element, f.mul(row, widths[n])) for n in (0, 1)
            )
            transpose_columns(
                f, self.vector, source, widths[0], widths[0], rows, self.current.get()
            )
            with f.when(f.compare("ne", f.mul(given["is_real"], given["inverse"]), 0)):
                self._clear_real_frequencies()
                self._write_mix()
            done = f.variable(1)
            for radix in _RADICES:
                with f.loop(0, _MOST_POINTS.bit_length()):
                    left = f.binary("udiv", self.points, done.get())
                    with f.when(f.compare("eq", f.binary("urem", left, radix), 0)):
                        self._write_pass(radix, done.get(), f.binary("udiv", left, radix))
                        done.set(f.mul(done.get(), radix))
            with f.when(f.compare("sgt", given["is_real"], given["inverse"])):
                self._store(self.current.get(), self.points, self._load(0))
                self._write_mix()
                self._clear_real_frequencies()
            transpose_back(f, self.current.get(), scale, target, widths[1], rows)

    def _write_pass(self, radix: int, done: Register, groups: Register) -> None:
        """Splits each of the `done` interleaved transforms into `radix` shorter ones."""
        f = self.f
        # The inverse butterfly gives the same values in the opposite order.
        places = [f.select(self.inverse, -n % radix, n) for n in range(radix)]
        with f.loop(0, groups) as group:
            first = f.mul(group, done)
            roots = [self._entry("roots", f.mul(first, place)) for place in places[1:]]
            sources = [f.add(first, f.mul(f.mul(groups, done), n)) for n in range(radix)]
            targets = [f.add(f.mul(first, radix), f.mul(done, place)) for place in places]
            with f.loop(0, done) as offset:
                total, *others = self._butterfly([self._load(f.add(x, offset)) for x in sources])
                values = [total, *map(self._product, others, roots)]
                for target, value in zip(targets, values, strict=True):
                    self._store(self.spare.get(), f.add(target, offset), value)
        self._swap()

    def _butterfly(self, x: list[_Complex]) -> list[_Complex]:
        """Points n and -n meet the same cosines and opposite sines, and so do those results."""
        radix = len(x)
        pairs = range(1, (radix + 1) // 2)
        evens = {0: x[0]} | {n: self._sum([(1, x[n]), (1, x[-n])]) for n in pairs}
        evens |= {} if radix % 2 else {radix // 2: x[radix // 2]}
        odds = {n: self._sum([(1, x[n]), (-1, x[-n])]) for n in pairs}
        found = list(x)
        for k in evens:
            angle = 2 * math.pi * k / radix
            real, imag = found[k] = self._sum([(math.cos(angle * n), y) for n, y in evens.items()])
            if k in pairs:
                a, b = self._sum([(math.sin(angle * n), y) for n, y in odds.items()])
                found[k] = self.f.binary("fadd", real, b), self.f.binary("fsub", imag, a)
                found[-k] = self.f.binary("fsub", real, b), self.f.binary("fadd", imag, a)
        return found

    def _write_mix(self) -> None:
        """Between the spectrum of real values, and that of the same values in complex pairs."""
        f = self.f
        with f.loop(0, f.add(self.points, 1)) as k:
            real, imag = self._load(f.sub(self.points, k))
            mirrored = real, f.value(self.vector, f"fneg {imag}")
            weights = (self._entry("weights", f.add(f.mul(k, 2), n)) for n in (0, 1))
            terms = map(self._product, (self._load(k), mirrored), weights)
            self._store(self.spare.get(), k, self._sum([(1, term) for term in terms]))
        self._swap()

    def _clear_real_frequencies(self) -> None:
        """The first and the last have no imaginary part."""
        for k in (0, self.points):
            self.f.store(literal(0, self.vector), self._parts(self.current.get(), k)[1])

    def _sum(self, terms: list[tuple[float, _Complex]]) -> _Complex:
        rounded = np.float32 if self.vector.element == "float" else np.float64

        def part(side: int) -> Register:
            (weight, total), *rest = (
                (literal(float(rounded(w)), self.vector), x[side])
                for w, x in terms
                if abs(w) > 1e-9
            )
            total = self.f.binary("fmul", total, weight)
            for weight, x in rest:
                total = self.f.intrinsic("fma", x, weight, total)
            return total

        return part(0), part(1)

    def _product(self, x: _Complex, y: _Complex) -> _Complex:
        f, (a, b), (c, d) = self.f, x, y
        minus_bd = f.value(self.vector, f"fneg {f.binary('fmul', b, d)}")
        return f.intrinsic("fma", a, c, minus_bd), f.intrinsic("fma", a, d, f.binary("fmul", b, c))

    def _entry(self, table: str, index: Register) -> _Complex:
        f, (element, lanes) = self.f, self.vector
        places = (f.at(self.given[table], element, f.add(f.mul(index, 2), n)) for n in (0, 1))
        real, imag = (f.splat(f.load(Type(element), place), lanes) for place in places)
        return real, imag

    def _parts(self, buffer: Register, point: Word) -> _Complex:
        element, lanes = self.vector
        real = self.f.at(buffer, element, self.f.mul(point, 2 * lanes))
        return real, self.f.at(real, element, lanes)

    def _load(self, point: Word) -> _Complex:
        real, imag = self._parts(self.current.get(), point)
        return self.f.load(self.vector, real), self.f.load(self.vector, imag)

    def _store(self, buffer: Register, point: Word, value: _Complex) -> None:
        for part, address in zip(value, self._parts(buffer, point), strict=True):
            self.f.store(part, address)

    def _swap(self) -> None:
        current, spare = self.current.get(), self.spare.get()
        self.current.set(spare)
        self.spare.set(current)
