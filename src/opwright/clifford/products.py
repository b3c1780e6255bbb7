"""GELU, a weighted geometric product and a norm by grade, as ordinary primitive code."""

import math
from typing import Any

import opwright as ow
from opwright.clifford.table import product_table

EPSILON = 1e-6


def _gelu(multivector: ow.Tensor) -> list[ow.Tensor]:
    """Every component, gated by the normal distribution function of the scalar part."""
    components = ow.unstack(multivector)
    gate = 0.5 + 0.5 * ow.erf(components[0] * math.sqrt(0.5))
    return [component * gate for component in components]


def _norm_by_grade(components: list[Any], grades: list[int]) -> list[ow.Tensor]:
    scales = {}
    for grade in set(grades):
        squares = sum(c * c for c, own in zip(components, grades, strict=True) if own == grade)
        scales[grade] = ow.rsqrt(ow.mean(squares, axis=-1, keepdims=True) + EPSILON)
    return [component * scales[grade] for component, grade in zip(components, grades, strict=True)]


@ow.primitive
def _gelu_sgp_norm(
    x: ow.Tensor, y: ow.Tensor, weight: ow.Tensor, *, metric: tuple[int, ...], normalize: bool
) -> Any:
    grades, paths, terms = product_table(metric)
    if (
        x.ndim != 3
        or len(x) != len(grades)
        or y.shape != x.shape
        or weight.shape != (x.shape[2], len(paths))
    ):
        raise ow.ShapeError(
            f"The {len(metric)}D product needs x and y of shape ({len(grades)}, batch, features) "
            f"and weight (features, {len(paths)}), but got {x.shape}, {y.shape} and {weight.shape}."
        )
    left, right, weights = _gelu(x), _gelu(y), ow.unstack(weight, axis=1)
    out = [
        sum(
            weights[path] * sum(sign * left[i] * right[j] for sign, i, j in path_terms)
            for path, path_terms in by_path.items()
        )
        for by_path in terms
    ]
    return ow.stack(_norm_by_grade(out, grades) if normalize else out)


def fused_gelu_sgp_norm_2d(x: Any, y: Any, weight: Any, normalize: bool = True) -> Any:
    """In Cl(2,0): `x` and `y` are (4, batch, features), and `weight` is (features, 10)."""
    return _gelu_sgp_norm(x, y, weight, metric=(1, 1), normalize=normalize)


def fused_gelu_sgp_norm_3d(x: Any, y: Any, weight: Any, normalize: bool = True) -> Any:
    """In Cl(3,0): `x` and `y` are (8, batch, features), and `weight` is (features, 20)."""
    return _gelu_sgp_norm(x, y, weight, metric=(1, 1, 1), normalize=normalize)
