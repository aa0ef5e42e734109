"""A model as a stored graph with its parameters and ranges, and the three ways to run it."""
