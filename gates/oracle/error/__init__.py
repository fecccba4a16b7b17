"""How far a right engine's rounding can move each op."""
