"""Recording our engine's buffers as taps."""
