"""Taps in other engines' files, names and orders."""
