"""Compare two sets of layer dumps, and say where and why they differ."""
