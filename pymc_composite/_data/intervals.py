"""Validate the probability of a credible or confidence interval, with ArviZ's default."""

import numpy as np
from arviz_base import rcParams


def interval_probability(given: float | None, name: str = "ci_prob") -> float:
    """Validate the argument `name`. None stands for ArviZ's ``stats.ci_prob``."""
    prob = rcParams["stats.ci_prob"] if given is None else given
    if not (isinstance(prob, float | np.floating) and 0 < prob < 1):
        raise ValueError(f"`{name}` is {prob!r}. Give a probability, such as 0.95.")
    return float(prob)
