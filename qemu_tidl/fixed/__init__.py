"""Rounding, saturation, exact accumulation, and their gradients."""
