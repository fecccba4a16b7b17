"""The GGUF container: its header, its shards, and the model that they describe. Nothing here reads a weight."""
