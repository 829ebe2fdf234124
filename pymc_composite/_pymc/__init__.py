"""Helpers for PyTensor's graphs, and every use of another library's private names."""
