"""The weights gate: a model's own values, and a GGUF file against the checkpoint that it was converted from."""
