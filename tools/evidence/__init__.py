"""Records of GPU runs, and the checks that CI makes with no GPU."""
