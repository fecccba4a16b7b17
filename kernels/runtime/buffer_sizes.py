"""Kernel constants that set the size of a buffer. Planning reads them, so this imports neither torch nor Triton."""

STREAM_SHARE = 4  # channels of the residual stream that one decode program writes on a GPU
GPU_SPLITS = 64  # parts into which decode attention cuts the cache on a GPU
DELTA_TILE = 32  # rows that prefill's delta rule solves at once: a power of two from 16
