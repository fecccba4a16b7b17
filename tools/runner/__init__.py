"""Running gates: GPU locks, time limits, parallel processes and the pytest plugin."""
