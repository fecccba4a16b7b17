"""Measuring which faults `compare` catches."""
