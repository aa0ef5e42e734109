"""Calibration, and the methods that recover accuracy without training."""
