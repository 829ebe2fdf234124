"""Point estimates, and what is asked of a fit: cross-validation, contributions and kriging."""
