"""Draws of a few shares that sum to 1, from a density with one mode that is cheap to evaluate.

The shares are written as logs of ratios to the last one. A multivariate t is fitted to the density
there by rounds of importance sampling, and then proposes for an independence Metropolis sampler.
So all proposals are scored in one call, and there is no model to compile.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special, stats

from pymc_composite.errors import warn

DEGREES_OF_FREEDOM = 5
ROUNDS, POINTS_PER_SHARE = 60, 500
# Importance weights are flattened until this share of the points is effective.
EFFECTIVE_SHARE = 0.1
WARM_UP, MOST_STEPS_PER_DRAW = 200, 50


def sample_shares(
    log_likelihood: Callable[[np.ndarray], np.ndarray],
    concentration: np.ndarray,
    chains: int,
    draws: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw by (chain, draw, share) under a Dirichlet prior. The likelihood takes rows of shares."""

    def propose(proposal: Any, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        points = proposal.rvs(size, random_state=rng).reshape(size, -1)
        logs = special.log_softmax(np.c_[points, np.zeros(size)], axis=1)
        # The Jacobian of the log ratios is the product of the shares, so α - 1 becomes α.
        target = log_likelihood(np.exp(logs)) + logs @ concentration
        return points, np.exp(logs), target - proposal.logpdf(points)

    # Start from the prior's own moments.
    centre = special.digamma(concentration[:-1]) - special.digamma(concentration[-1])
    spread = special.polygamma(1, concentration)
    shape, settled = np.diag(spread[:-1]) + spread[-1], 0
    for _ in range(ROUNDS):
        proposal = stats.multivariate_t(centre, shape, DEGREES_OF_FREEDOM)
        points, _, log_weights = propose(proposal, POINTS_PER_SHARE * len(concentration))
        power = 1.0
        while _efficiency(power * log_weights) < EFFECTIVE_SHARE:
            power *= 0.7
        if (settled := settled + (power == 1)) == 3:
            break
        weights = special.softmax(power * log_weights)
        centre, shape = weights @ points, np.atleast_2d(np.cov(points.T, aweights=weights))

    steps = min(int(np.ceil(2 / _efficiency(log_weights))), MOST_STEPS_PER_DRAW)
    result, repeats = np.empty((chains, draws, len(concentration))), 0
    for chain in range(chains):
        _, shares, log_weights = propose(proposal, WARM_UP + steps * draws)
        kept = _metropolis(log_weights, rng)[WARM_UP::steps]
        result[chain], repeats = shares[kept], repeats + (np.diff(kept) == 0).sum()
    if repeats > max(chains * draws / 2, 10):
        warn(
            f"The chains mix poorly: {repeats / (chains * draws):.0%} of the draws repeat the one "
            "before, which is over 50%. Raise `draws` or `concentration`, or merge hypotheses."
        )
    return result


def _efficiency(log_weights: np.ndarray) -> float:
    """Kish's effective sample size, as a share of the points."""
    return 1 / (len(log_weights) * (special.softmax(log_weights) ** 2).sum())


def _metropolis(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Accept or reject each proposal in turn, and list the one that is held after each."""
    logs, slack = log_weights.tolist(), rng.exponential(size=len(log_weights)).tolist()
    held = [0]
    for i in range(1, len(logs)):
        held.append(i if logs[i] + slack[i] > logs[held[-1]] else held[-1])
    return np.array(held)
