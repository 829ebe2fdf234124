"""Saving and loading results: `results` has the current format, and `older_files` the rest."""
