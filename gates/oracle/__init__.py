"""The model in float64, as a graph of named taps, each with its rounding error."""
