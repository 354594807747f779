"""The analysis of each pipeline's simulation table, and their comparison."""
