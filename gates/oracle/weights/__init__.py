"""The oracle's float64 view of a model's weights."""
