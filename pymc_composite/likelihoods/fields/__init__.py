"""Gaussian fields, by Vecchia's approximation."""
