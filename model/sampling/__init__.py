"""Sampling settings, and the sampler that runs them on the device."""
