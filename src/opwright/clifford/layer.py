"""An equivariant layer."""

import itertools
import math
from typing import Any

import opwright as ow
from opwright import nn
from opwright.clifford import states
from opwright.clifford.algebra import Algebra
from opwright.errors import ArgumentError


class Layer(nn.Module):
    """A linear map within each grade gives `y` from `x`, and the fused product combines the two.

    `dims` is a number of Euclidean dimensions, or an `Algebra`. Input and output are
    (blades, batch, n_features). It also loads the `state_dict` of flash-clifford's layer.
    """

    def __init__(
        self,
        n_features: int,
        dims: int | Algebra,
        normalize: bool | str = True,
        use_fc: bool = False,
    ) -> None:
        self.algebra = dims if isinstance(dims, Algebra) else Algebra(dims)
        self.normalize, self.use_fc = normalize, use_fc
        for name, (shape, scale) in layout(n_features, self.algebra, use_fc).items():
            setattr(self, name, nn.Parameter(ow.randn(shape) * scale))
        self._start_equivariant()

    def _start_equivariant(self) -> None:
        # As a buffer, the choice is saved with the weights and reaches compiled steps.
        self.register_buffer("bias_on_all_blades", ow.tensor(False))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "bias_on_all_blades" not in self._members:  # A pickle of the first format.
            self._start_equivariant()

    def _translate_state(self, state: dict[str, Any], prefix: str) -> None:
        states.translate(state, prefix, self.algebra)

    def forward(self, x: Any) -> Any:
        tensors = self.linear_weight, self.linear_bias, self.product_weight, self.bias_on_all_blades
        return clifford_layer(x, *tensors, self.algebra, self.normalize, self.use_fc)


def layout(
    n_features: int, algebra: Algebra, use_fc: bool
) -> dict[str, tuple[tuple[int, ...], float]]:
    """Each parameter's shape, and the standard deviation of its first values."""
    if n_features < 0:
        raise ArgumentError(f"Layer needs n_features to be 0 or more, not {n_features}.")
    grades, paths = algebra.dim.bit_length(), algebra.num_paths
    shape, fan_in = (
        ((paths, n_features, n_features), n_features) if use_fc else ((n_features, paths), 1)
    )
    return {
        "linear_weight": ((grades, n_features, n_features), max(n_features, 1) ** -0.5),
        "linear_bias": ((n_features,), 0.0),
        "product_weight": (shape, max(fan_in * algebra.dim, 1) ** -0.5),
    }


@ow.primitive
def clifford_layer(
    x: Any,
    linear_weight: Any,
    linear_bias: Any,
    product_weight: Any,
    bias_on_all_blades: Any,
    algebra: Algebra,
    normalize: bool | str,
    use_fc: bool,
) -> Any:
    """The forward pass of our layer and of PyTorch's."""
    y = _linear_by_grade(x, linear_weight, linear_bias, bias_on_all_blades)
    product = algebra.gelu_fcgp_norm if use_fc else algebra.gelu_sgp_norm
    return product(x, y, product_weight, normalize)


@ow.primitive(
    shapes="blades batch features, grades features features, features, -> blades batch features"
)
def _linear_by_grade(x: Any, weight: Any, bias: Any, on_all_blades: Any) -> Any:
    """A bias on any blade but the scalar singles out a direction, and so ends equivariance."""
    vectors = len(weight) - 1
    if len(x) != 2**vectors:
        raise ow.ShapeError(
            f"This layer needs {2**vectors} components on axis 0, not shape {x.shape}."
        )
    ends = list(itertools.accumulate(math.comb(vectors, grade) for grade in range(vectors)))
    scalar, *others = (
        part @ matrix for part, matrix in zip(ow.split(x, ends), weight, strict=True)
    )
    shift = ow.where(on_all_blades, bias, 0)
    return ow.concat([scalar + bias, *(part + shift for part in others)])
