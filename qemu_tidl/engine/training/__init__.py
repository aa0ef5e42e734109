"""A training step: a plan that is held, the parameters encoded all at once, and a fixed sequence of operations."""
