"""`Tensor`, and running ops on it at once."""
