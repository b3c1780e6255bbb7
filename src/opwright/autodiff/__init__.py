"""Reverse-mode differentiation. Its result is an ordinary graph, so it applies to any order."""
