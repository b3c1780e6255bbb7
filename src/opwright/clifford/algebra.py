"""Clifford algebras of any signature, as ordinary primitive code over lists of components."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import opwright as ow
from opwright.clifford.table import Table, Term, cayley_table, product_table
from opwright.errors import ArgumentError

EPSILON = 1e-6
MOST_DIMENSIONS = 6
_CHUNK_ROWS = 128

Array = Any
Components = list[Any]


@dataclass(frozen=True)
class Algebra:
    """Its first `r` basis vectors square to 0, the next `p` to 1, and the last `q` to -1.

    Blades are ordered by grade, then lexicographically. `axis` is the one that holds them.
    """

    p: int
    q: int = 0
    r: int = 0

    def __post_init__(self) -> None:
        counts = (self.p, self.q, self.r)
        if (
            not all(isinstance(n, int) and n >= 0 for n in counts)
            or not 0 < sum(counts) <= MOST_DIMENSIONS
        ):
            raise ArgumentError(
                f"An algebra needs 1 to {MOST_DIMENSIONS} basis vectors, not p, q, r = {counts}. "
                "The terms of a product grow fourfold with each."
            )

    @property
    def _metric(self) -> tuple[int, ...]:
        return (0,) * self.r + (1,) * self.p + (-1,) * self.q

    @property
    def _table(self) -> Table:
        return product_table(self._metric)

    @property
    def dim(self) -> int:
        """The number of blades."""
        return 1 << len(self._metric)

    @property
    def num_paths(self) -> int:
        """How many triples (grade of x, of the output, of y) have a product, and so a weight."""
        return len(self._table.paths)

    @property
    def cayley(self) -> NDArray[np.float32]:
        """Blade i times blade j is the sum over k of `cayley[i, j, k]` times blade k."""
        return cayley_table(self._metric)

    @ow.primitive
    def geometric_product(self, x: Array, y: Array, axis: int = 0) -> Array:
        """The algebra's own product. The axes other than `axis` broadcast."""
        return ow.stack(_product(self._table, self._parts(x, axis), self._parts(y, axis)), axis)

    @ow.primitive
    def wedge(self, x: Array, y: Array, axis: int = 0) -> Array:
        """The outer product."""
        return self._exterior.geometric_product(x, y, axis)

    @ow.primitive
    def join(self, x: Array, y: Array, axis: int = 0) -> Array:
        """The regressive product, whose dual is the outer product of the duals."""
        met = self.wedge(self.dual(x, axis), self.dual(y, axis), axis)
        return ow.stack(_signed(self._dual_signs, self._parts(met, axis)[::-1]), axis)

    @ow.primitive
    def dual(self, x: Array, axis: int = 0) -> Array:
        """The right complement: a blade wedged with its dual is the pseudoscalar, in any metric."""
        return ow.stack(_signed(self._dual_signs, self._parts(x, axis))[::-1], axis)

    @ow.primitive
    def grade(self, x: Array, k: int, axis: int = 0) -> Array:
        """`x` with all its other grades set to zero."""
        if k not in self._table.grades:
            raise ArgumentError(f"{self} has no grade {k!r}.")
        pairs = zip(self._parts(x, axis), self._table.grades, strict=True)
        return ow.stack([part if own == k else ow.zeros_like(part) for part, own in pairs], axis)

    @ow.primitive
    def reverse(self, x: Array, axis: int = 0) -> Array:
        """Each blade with its vectors in the opposite order, which negates grades 2, 3 and 6."""
        return ow.stack(_signed(self._reverse_signs, self._parts(x, axis)), axis)

    @ow.primitive
    def sandwich(self, versor: Array, x: Array, axis: int = 0) -> Array:
        """`versor * x * reverse(versor)`."""
        product = functools.partial(self.geometric_product, axis=axis)
        return product(product(versor, x), self.reverse(versor, axis))

    @ow.primitive
    def gelu(self, x: Array, axis: int = 0) -> Array:
        """Every component, times the normal distribution function of the scalar part."""
        return ow.stack(_gelu(self._parts(x, axis)), axis)

    @ow.primitive
    def rms_norm(self, x: Array, form: bool = False) -> Array:
        """Divides each grade by the root of its summed squares' mean over the last axis.

        With `form`, the size of the algebra's own quadratic form takes the place of those squares.
        Unlike them, it is unchanged by boosts and translations.
        """
        return self._normalised(self._parts(x, 0), "form" if form else True)

    @ow.primitive
    def gelu_sgp_norm(
        self, x: Array, y: Array, weight: Array, normalize: bool | str = True
    ) -> Array:
        """GELU of both, their product with a `weight` (features, paths) by path, and a norm."""
        fits = weight.shape == (*x.shape[2:], self.num_paths)
        self._check(x, y, weight, fits, f"(features, {self.num_paths})")
        left, right = _gelu(self._parts(x, 0)), _gelu(self._parts(y, 0))
        weights = ow.unstack(weight, 1)
        out = [
            sum(weights[path] * _total(terms, left, right) for path, terms in by_path.items())
            for by_path in self._table.terms
        ]
        return self._normalised(out, normalize)

    @ow.primitive
    def gelu_fcgp_norm(
        self, x: Array, y: Array, weight: Array, normalize: bool | str = True
    ) -> Array:
        """The same, but each path has a matrix: `weight` is (paths, features_in, features_out)."""
        fits = weight.shape[:-1] == (self.num_paths, *x.shape[2:])
        self._check(x, y, weight, fits, f"({self.num_paths}, features, outputs)")
        # The products of one chunk of rows stay in cache between their kernel and the matmuls.
        in_chunks = ow.chunked(
            self._connected, axis=(-2, -2, None), size=_CHUNK_ROWS, cpu_only=True
        )
        found: dict[int, Array] = {}
        for batch, results in zip(self._batches, in_chunks(x, y, weight), strict=True):
            found |= dict(zip(batch, ow.unstack(results), strict=True))
        parts = [part for grade in sorted(found) for part in ow.unstack(found[grade])]
        return self._normalised(parts, normalize)

    @property
    def _batches(self) -> list[list[int]]:
        """The grades with as many blades and paths as one another."""
        grades, paths, _ = self._table
        found: dict[tuple[int, int], list[int]] = {}
        for grade in range(grades[-1] + 1):
            sizes = grades.count(grade), sum(path[1] == grade for path in paths)
            found.setdefault(sizes, []).append(grade)
        return list(found.values())

    def _connected(self, x: Array, y: Array, weight: Array) -> list[Array]:
        """A matmul for each batch of grades, whose depth runs over the paths and the features."""
        grades, paths, terms = self._table
        left, right = _gelu(self._parts(x, 0)), _gelu(self._parts(y, 0))

        def operands(grade: int) -> tuple[Array, Array]:
            used = [n for n, path in enumerate(paths) if path[1] == grade]
            blades = [by_path for by_path, own in zip(terms, grades, strict=True) if own == grade]
            products = [
                ow.concat([_total(by_path.get(n, []), left, right) for n in used], -1)
                for by_path in blades
            ]
            return ow.concat(products), ow.concat([weight[n] for n in used])

        results = []
        for batch in self._batches:
            found = ow.matmul(*map(_stacked, zip(*map(operands, batch), strict=True)))
            shape = len(batch), grades.count(batch[0]), x.shape[1], weight.shape[-1]
            results.append(found.reshape(shape))
        return results

    def _normalised(self, parts: Components, how: bool | str) -> Array:
        if how not in (True, False, "form"):
            raise ArgumentError(f"normalize must be True, False or 'form', not {how!r}.")
        signs = (
            self._reverse_signs * self.cayley[:, :, 0].diagonal()
            if how == "form"
            else np.ones(self.dim)
        )
        grades, parts = self._table.grades, list(parts)
        for grade in range(grades[-1] + 1) if how else ():
            blades = [n for n, own in enumerate(grades) if own == grade]
            size = _total([Term(int(signs[n]), n, n) for n in blades if signs[n]], parts, parts)
            scale = ow.rsqrt(
                ow.mean(abs(size) if how == "form" else size, -1, keepdims=True) + EPSILON
            )
            for n in blades:
                parts[n] = parts[n] * scale
        return ow.stack(parts)

    @property
    def _exterior(self) -> "Algebra":
        return Algebra(0, 0, len(self._metric))

    @property
    def _dual_signs(self) -> NDArray[Any]:
        """In this order of blades, each one's complement stands as far from the other end."""
        return self._exterior.cayley[:, ::-1, -1].diagonal()

    @property
    def _reverse_signs(self) -> NDArray[Any]:
        return np.array([(-1) ** (grade // 2) for grade in self._table.grades])

    def _parts(self, x: Array, axis: int) -> Components:
        if len(parts := ow.unstack(x, axis)) != self.dim:
            raise ow.ShapeError(
                f"{self} needs {self.dim} components on axis {axis}, not shape {x.shape}."
            )
        return list(parts)

    def _check(self, x: Array, y: Array, weight: Array, weight_fits: bool, needed: str) -> None:
        if x.ndim != 3 or len(x) != self.dim or y.shape != x.shape or not weight_fits:
            raise ow.ShapeError(
                f"The product in {self} needs x and y of shape ({self.dim}, batch, features) and "
                f"weight {needed}, but got {x.shape}, {y.shape} and {weight.shape}."
            )


def _stacked(matrices: Sequence[Array]) -> Array:
    """Unlike those of `stack`, the pieces of a nested `concat` are written where they belong."""
    return ow.concat(matrices).reshape(len(matrices), *matrices[0].shape)


def _total(terms: list[Term], left: Components, right: Components) -> Array:
    return (
        sum(sign * left[i] * right[j] for sign, i, j in terms) if terms else ow.zeros_like(left[0])
    )


def _product(table: Table, left: Components, right: Components) -> Components:
    return [
        _total([term for terms in by_path.values() for term in terms], left, right)
        for by_path in table.terms
    ]


def _signed(signs: NDArray[Any], parts: Components) -> Components:
    return [part if sign > 0 else -part for sign, part in zip(signs, parts, strict=True)]


def _gelu(parts: Components) -> Components:
    gate = 0.5 + 0.5 * ow.erf(parts[0] * math.sqrt(0.5))
    return [part * gate for part in parts]
