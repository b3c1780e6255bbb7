"""From a graph to a plan: what is stored, what fuses into one kernel, and where it lies."""
