"""The library of primitives, one file for each family."""
