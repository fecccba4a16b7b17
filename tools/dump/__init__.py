"""Recording another engine's taps: the steps that it takes, the taps that are kept, and the driver for llama.cpp."""
