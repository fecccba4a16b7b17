"""A model's weights, decoded for the oracle."""

from tapgate.gates.oracle.weights.gguf import Matrix, Weights, upload

__all__ = ["Matrix", "Weights", "upload"]
