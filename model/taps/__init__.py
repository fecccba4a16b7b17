"""CopyingProbe our engine's buffers as taps."""
