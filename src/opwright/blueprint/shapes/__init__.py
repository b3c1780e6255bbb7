"""Solving a graph's shapes and dtypes."""
