"""Fused layers for Clifford networks. Multivectors have shape (2**n, batch, features)."""

from typing import Any

from opwright.clifford.algebra import Algebra
from opwright.clifford.layer import Layer

__all__ = [
    "Algebra",
    "Layer",
    "fused_gelu_fcgp_norm_2d",
    "fused_gelu_fcgp_norm_3d",
    "fused_gelu_sgp_norm_2d",
    "fused_gelu_sgp_norm_3d",
]

_PLANE, _SPACE = Algebra(2), Algebra(3)


def fused_gelu_sgp_norm_2d(x: Any, y: Any, weight: Any, normalize: bool = True) -> Any:
    """In Cl(2,0): `x` and `y` are (4, batch, features), and `weight` is (features, 10)."""
    return _PLANE.gelu_sgp_norm(x, y, weight, normalize)


def fused_gelu_sgp_norm_3d(x: Any, y: Any, weight: Any, normalize: bool = True) -> Any:
    """In Cl(3,0): `x` and `y` are (8, batch, features), and `weight` is (features, 20)."""
    return _SPACE.gelu_sgp_norm(x, y, weight, normalize)


def fused_gelu_fcgp_norm_2d(x: Any, y: Any, weight: Any, normalize: bool = True) -> Any:
    """In Cl(2,0): `x` and `y` are (4, batch, features), and `weight` is (10, features, outputs)."""
    return _PLANE.gelu_fcgp_norm(x, y, weight, normalize)


def fused_gelu_fcgp_norm_3d(x: Any, y: Any, weight: Any, normalize: bool = True) -> Any:
    """In Cl(3,0): `x` and `y` are (8, batch, features), and `weight` is (20, features, outputs)."""
    return _SPACE.gelu_fcgp_norm(x, y, weight, normalize)
