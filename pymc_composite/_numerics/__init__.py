"""Numerical routines on plain arrays, with no knowledge of models, and their compilation."""
