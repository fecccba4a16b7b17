"""Naming the cause of a failure."""
