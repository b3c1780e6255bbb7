"""The GPU target: plans as Triton kernels, on memory and streams from PyTorch."""
