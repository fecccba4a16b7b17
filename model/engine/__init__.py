"""The Triton engine. `forward.py` is the whole forward pass."""
