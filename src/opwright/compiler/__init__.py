"""From a graph to loops, for no target in particular: `graph`, then `schedule`, then `loops`."""
