"""Point estimates, and what is asked of a fit: cross-validation, clue diagnostics and kriging."""
