"""The oracle's ops as a graph, and the history that they read."""
