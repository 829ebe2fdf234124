"""Normal clues with known means θ and one unknown variance, whose evidence has a closed form."""

import numpy as np
import pymc as pm
from scipy.special import gammaln

import pymc_composite as pmc

Z = np.random.default_rng(0).normal([0.4, 0.3], 1, (12, 2))
HYPOTHESES = {"none": [0.0, 0.0], "first": [0.5, 0.1], "both": [0.7, 0.6]}
W = np.array([[0.9, 0.4], [0.1, 0.6]])


def clues(theta, z=Z):
    sd = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
    return pmc.Clue("z", pm.Normal.dist(np.asarray(theta), sd), z, clue_axis=1)


def log_evidence(theta, w, z=Z, shape=3, scale=2):
    count, squares = len(z) * w.sum(), ((z - theta) ** 2 @ w).sum()
    prior = shape * np.log(scale) - gammaln(shape) - count / 2 * np.log(2 * np.pi)
    return prior + gammaln(shape + count / 2) - (shape + count / 2) * np.log(scale + squares / 2)


def log_bayes_factors(hypotheses, weights, z=Z):
    null, *rivals = hypotheses.values()
    pairs = zip(rivals, weights.T, strict=True)
    return np.array([0, *(log_evidence(t, w, z) - log_evidence(null, w, z) for t, w in pairs)])
