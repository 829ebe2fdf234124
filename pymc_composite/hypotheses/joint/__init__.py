"""Hypotheses inside a PyMC model, with θ summed out."""
