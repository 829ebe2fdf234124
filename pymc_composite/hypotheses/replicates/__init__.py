"""A θ for each replicate: learning ψ from labels, and scoring new cases."""
