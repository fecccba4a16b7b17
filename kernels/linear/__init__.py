"""Matrix products with quantized weights, and the embedding."""
