"""Reading the `state_dict` of flash-clifford's layer, and ours of the first format."""

import math
from typing import Any

import numpy as np

from opwright.clifford.algebra import Algebra
from opwright.errors import ArgumentError


def translate(state: dict[str, Any], prefix: str, algebra: Algebra) -> None:
    """Gives a layer's entries in `state`, whose names start with `prefix`, our names and shapes."""
    bias, product, reach = (
        prefix + name for name in ("linear_bias", "product_weight", "bias_on_all_blades")
    )
    their_product, expansion = prefix + "gp_weight", prefix + "weight_expansion"
    has_their_bias = bias in state and np.shape(state[bias])[:-1] == (1, 1)
    is_theirs = has_their_bias or their_product in state or expansion in state
    if is_theirs:
        _check_algebra(algebra, state.pop(expansion, None), prefix)
    if their_product in state and product not in state:
        state[product] = state.pop(their_product)
    if has_their_bias:
        state[bias] = state[bias][0][0]
    # A part of one of our own states does not tell which blades its bias was trained for.
    is_whole = product in state and prefix + "linear_weight" in state
    if bias in state and (is_theirs or is_whole):
        state.setdefault(reach, _boolean_beside(state[bias], is_theirs))


def _check_algebra(algebra: Algebra, expansion: Any, prefix: str) -> None:
    """The weights' shapes alone would let a state into an algebra with another product."""
    layer = f"The layer '{prefix[:-1]}'" if prefix else "The layer"
    if algebra.q or algebra.r:
        raise ArgumentError(
            f"{layer} is in {algebra}, but a state from flash-clifford is for a Euclidean algebra."
        )
    grades = [k for k in range(algebra.p + 1) for _ in range(math.comb(algebra.p, k))]
    if expansion is not None and (found := _listed(expansion)) != grades:
        raise ArgumentError(
            f"{layer} has dims={algebra.p}, whose blades have the grades {grades}, but the state's "
            f"weight_expansion is {found}."
        )


def _listed(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _boolean_beside(array: Any, value: bool) -> Any:
    """PyTorch loads only its own tensors, and with `assign=True` leaves each on its device."""
    return array.new_tensor(value, dtype=bool) if hasattr(array, "new_tensor") else np.array(value)
