"""Sharing GPUs: a lock for each, a time limit for each gate, and gates as pytest items."""
