"""Counting false alarms: seeded runs of right engines, each of which must pass."""
