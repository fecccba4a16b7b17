"""The schedule gate: speculation and batching change nothing but speed."""
