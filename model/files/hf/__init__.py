"""Hugging Face and MLX checkpoints: folders of safetensors files. Only data is read, and no code is run."""
