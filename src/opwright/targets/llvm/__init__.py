"""The CPU: the loop IR as explicitly vectorised LLVM IR, on a team of threads."""
