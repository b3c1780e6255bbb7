"""Ways to look at an op: `explain`, `profile`, `compare` and `gradcheck`."""
