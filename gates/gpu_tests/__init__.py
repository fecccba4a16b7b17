"""The gpu-tests gate."""
