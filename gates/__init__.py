"""The float64 oracle, bands, clauses, mutants and reports."""
