"""Faults injected from outside the engine, and the gate that requires each to be caught."""
