"""Comparisons between discrete hypotheses θ, with nuisance parameters ψ.

The user writes one function that declares ψ and returns the clues under a value of θ. The modules
here turn it into log densities:

- `problem` reads the hypotheses, the null and the weights.
- `submodels` runs the function once for each θ, and groups the models that it builds.
- `comparability` checks that the likelihoods of two such models can be divided by each other.
- `weighted` derives the log density of a model under a column of weights.

Three packages use these. `odds` integrates ψ out of each density separately. `joint` puts all the
densities into one PyMC model, with one θ for all the data. `replicates` does so with a θ for each
replicate. Equations and figures are numbered as in Roche, "Composite Bayesian inference"
(arXiv:1512.07678).
"""
