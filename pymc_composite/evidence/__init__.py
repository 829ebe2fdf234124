"""Estimate a model's evidence, or marginal likelihood, with a Monte Carlo error.

`log_evidence` is the public function, and `methods` chooses among the estimators in `bridge`,
`laplace` and `smc`. Each takes a `Density` and `Settings`, and returns an `Estimate`.
"""
