"""An equivariant layer."""

import itertools
import math
from typing import Any

import opwright as ow
from opwright import nn
from opwright.clifford.algebra import Algebra


class Layer(nn.Module):
    """A linear map within each grade gives `y` from `x`, and the fused product combines the two.

    `dims` is a number of Euclidean dimensions, or an `Algebra`. Input and output are
    (blades, batch, n_features).
    """

    def __init__(
        self,
        n_features: int,
        dims: int | Algebra,
        normalize: bool | str = True,
        use_fc: bool = False,
    ) -> None:
        self.algebra = algebra = dims if isinstance(dims, Algebra) else Algebra(dims)
        self.normalize, self.use_fc = normalize, use_fc
        grades, paths = algebra.dim.bit_length(), algebra.num_paths
        shape, fan_in = (
            ((paths, n_features, n_features), n_features) if use_fc else ((n_features, paths), 1)
        )
        shapes = ((grades, n_features, n_features), (n_features,), shape)
        self.initial_scales = (
            max(n_features, 1) ** -0.5,
            0.0,
            max(fan_in * algebra.dim, 1) ** -0.5,
        )
        self.linear_weight, self.linear_bias, self.product_weight = (
            nn.Parameter(ow.randn(shape) * scale)
            for shape, scale in zip(shapes, self.initial_scales, strict=True)
        )

    def forward(self, x: Any) -> Any:
        y = _linear_by_grade(x, self.linear_weight, self.linear_bias)
        product = self.algebra.gelu_fcgp_norm if self.use_fc else self.algebra.gelu_sgp_norm
        return product(x, y, self.product_weight, self.normalize)


@ow.primitive(
    shapes="blades batch features, grades features features, features -> blades batch features"
)
def _linear_by_grade(x: Any, weight: Any, bias: Any) -> Any:
    """Only the scalar part has a bias. Any other would single out a direction."""
    vectors = len(weight) - 1
    if len(x) != 2**vectors:
        raise ow.ShapeError(
            f"This layer needs {2**vectors} components on axis 0, not shape {x.shape}."
        )
    ends = list(itertools.accumulate(math.comb(vectors, grade) for grade in range(vectors)))
    scalar, *others = (
        part @ matrix for part, matrix in zip(ow.split(x, ends), weight, strict=True)
    )
    return ow.concat([scalar + bias, *others])
