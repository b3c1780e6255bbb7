"""Runs plans on the CPU, as explicitly vectorised LLVM IR on a team of threads."""
