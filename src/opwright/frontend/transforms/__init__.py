"""Functions of functions: derivatives, loop bodies and lazy evaluation."""
