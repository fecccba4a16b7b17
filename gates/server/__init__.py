"""`tapgate gate server`: holds a running server to the oracle, and to itself, through its HTTP API."""
