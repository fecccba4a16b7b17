"""Tests that pool a tap's rows. Rounding error averages out over many elements, and a fault does not."""
