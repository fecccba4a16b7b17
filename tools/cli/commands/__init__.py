"""One module for each `tapgate` command; each exposes a click command named `command`."""
