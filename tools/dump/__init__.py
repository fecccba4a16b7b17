"""Dumping llama.cpp's taps through llama-cpp-python."""
