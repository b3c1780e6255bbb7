"""Fused layers for Clifford networks. Multivectors have shape (2**n, batch, features)."""

from opwright.clifford.products import fused_gelu_sgp_norm_2d, fused_gelu_sgp_norm_3d

__all__ = ["fused_gelu_sgp_norm_2d", "fused_gelu_sgp_norm_3d"]
