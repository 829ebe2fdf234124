"""Helpers for PyTensor's graphs and for progress bars, and every private upstream name."""
