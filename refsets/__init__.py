"""The tap-set format, and the embedded model and set."""
