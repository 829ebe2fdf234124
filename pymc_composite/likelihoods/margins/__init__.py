"""The margins of a copula: any PyMC distribution's tails, normal scores and quantiles.

A distribution function F is always held as its log odds, log F - log(1 - F). That one number keeps
all its digits in both tails, where F would round to 0 or to 1.

- `scores` turns log odds into normal scores, Φ⁻¹(F).
- `incomplete` has the log odds of the beta and gamma families, and the quantiles of counts.
- `formulas` has those of each of PyMC's plain distributions.
- `families` reads a margin, and builds mixed, censored and truncated ones from their parts.
"""
