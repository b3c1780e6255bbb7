"""NVIDIA and AMD GPUs: the loop IR as Triton, on memory and streams from PyTorch."""
