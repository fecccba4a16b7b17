"""The sizes of the tiles and splits that rows and positions are cut into. The gates pick lengths that cross them."""

from tapgate.kernels.runtime.buffer_sizes import DELTA_TILE, GPU_SPLITS
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, pow2

DECODE_ROWS = 4  # rows that share one read of the weights; a wider pass takes several tiles
MATMUL_ROWS = 32 if INTERPRETED else 256  # prefill rows in a matmul tile, which for routed experts are one expert's
ROWWISE_ROWS = 32 if INTERPRETED else 1  # rows in a program of the norms and activations
DELTA_ROWS = DELTA_TILE  # rows that the chunked delta rule solves at once
QUERY_ROWS = 32 if INTERPRETED else 128  # prefill attention
KEY_ROWS = 32 if INTERPRETED else 64  # cache rows read at once, in prefill and in decode
SPLITS = 2 if INTERPRETED else GPU_SPLITS  # in decode, past SPLITS * KEY_ROWS positions a split takes several reads
GROUP_PAIRS = 64 if INTERPRETED else 4096  # (row, expert) pairs scanned at once when rows are grouped by expert


def group_rows(experts_used: int) -> int:
    """The rows that make up GROUP_PAIRS, each padded to a power of two."""
    return cdiv(GROUP_PAIRS, pow2(experts_used))
