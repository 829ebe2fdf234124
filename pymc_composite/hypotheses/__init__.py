"""Discrete hypotheses: the problem, its odds, the joint model, and a class for each replicate."""
