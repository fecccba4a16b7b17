"""The sampling gate: the sampler is right, and the draft leaves its output unchanged."""
