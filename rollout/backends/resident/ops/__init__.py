"""The resident decoder's operations, in plain PyTorch and as Triton kernels."""
