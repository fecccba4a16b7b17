"""Speed of the engine, and of llama.cpp on the same file."""
