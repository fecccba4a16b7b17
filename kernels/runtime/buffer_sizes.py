"""Kernel constants that set the size of a buffer. Planning reads them, so this imports neither torch nor Triton."""

import os

STREAM_SHARE = 4  # channels of the residual stream that one decode program writes on a GPU
GPU_SPLITS = 64  # parts into which decode attention cuts the cache on a GPU
CHUNKED_DELTA = os.environ.get("TAPGATE_CHUNKED_DELTA", "0") == "1"  # prefill's delta rule takes tiles, not tokens
DELTA_TILE = 32  # rows in such a tile: a power of two from 16
