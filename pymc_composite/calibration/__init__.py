"""Sandwich errors, and posteriors whose intervals cover."""
