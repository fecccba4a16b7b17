"""The released name of the pytest plugin."""
