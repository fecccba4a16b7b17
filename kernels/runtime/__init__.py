"""Launching kernels, on a GPU or in Triton's interpreter."""
