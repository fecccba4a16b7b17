"""Sampling, and accepting drafts."""
