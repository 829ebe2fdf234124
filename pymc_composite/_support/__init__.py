"""Plumbing that every layer shares. Import from its modules: some of them need no PyMC."""
