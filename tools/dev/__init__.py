"""Tools for working on tapgate itself."""
