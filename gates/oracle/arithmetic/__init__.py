"""Three ways to evaluate the oracle's ops: exactly, with an estimate of a right engine's error, or really rounded."""
