"""PyTorch code as a graph of ours. It runs on fake tensors, and each ATen op is translated."""
