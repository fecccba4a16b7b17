"""The weights gate: a GGUF file against the Hugging Face checkpoint that it was converted from."""
