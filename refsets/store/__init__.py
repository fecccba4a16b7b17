"""Tap sets on disk."""
