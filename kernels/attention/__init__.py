"""Gated attention."""
