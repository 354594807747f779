"""Map types and numerical operators."""
