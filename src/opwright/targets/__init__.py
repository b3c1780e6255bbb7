"""Ways to run a graph: compiled for the CPU, or op by op in NumPy."""
