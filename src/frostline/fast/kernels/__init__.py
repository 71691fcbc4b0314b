"""Kernels that are faster or more accurate than PyTorch's own for some shapes."""
