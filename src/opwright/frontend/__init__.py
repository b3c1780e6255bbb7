"""What users touch: tensors, tracing, `primitive`, `jit` and the derivative transforms."""
