"""Speculative decoding and sampling."""
