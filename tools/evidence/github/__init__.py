"""What the GPU workflow does on GitHub: labels, the check, and the decision to run."""
