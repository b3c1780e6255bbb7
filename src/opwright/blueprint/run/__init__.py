"""Computing a solved graph, as a module or on a backend."""
