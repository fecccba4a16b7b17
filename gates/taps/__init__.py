"""The taps gate: our engine against the oracle, against a reference set, and against itself bit for bit."""
