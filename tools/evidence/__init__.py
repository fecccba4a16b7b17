"""Records of card runs, and the checks that CI makes with no card."""
