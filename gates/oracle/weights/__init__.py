"""A model's weights, decoded for the oracle. `Weights` takes them from a `WeightSource`: GGUF, or a checkpoint."""

from tapgate.gates.oracle.weights.decoded import Matrix, Weights
from tapgate.gates.oracle.weights.source import upload

__all__ = ["Matrix", "Weights", "upload"]
