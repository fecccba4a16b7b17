"""The server gate's clauses, a file for each subject."""
