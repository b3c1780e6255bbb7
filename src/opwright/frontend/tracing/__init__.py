"""From Python to a graph: `primitive`, `jit`, and when their traces hold."""
