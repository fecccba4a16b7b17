"""From a GGUF header to a running trunk and draft."""
