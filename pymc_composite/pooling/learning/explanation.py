"""Why a pool prefers one hypothesis to another, clue by clue."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_composite._data.tables import as_index, as_list
from pymc_composite.errors import listing
from pymc_composite.pooling.arrays import (
    clue_and_hypothesis_last,
    log_posterior,
    pooled_log_likelihood,
    read_clues,
)
from pymc_composite.pooling.null import DEFAULT_NULL
from pymc_composite.pooling.priors import Prior, choose_log_prior
from pymc_composite.pooling.weights import Weights


@dataclass(frozen=True, eq=False)
class Explanation:
    """The log odds between two hypotheses for one case, taken apart.

    Attributes
    ----------
    between : tuple
        The two hypotheses. Positive numbers favour the first.
    contributions : Series
        Each clue's part of the log odds. It is 0 for a clue that is missing or has no weight.
    prior_log_odds : float
        The prior's part.
    probability : Series
        The posterior of every hypothesis.
    typicality : Series or None
        For each clue, the probability under the most probable hypothesis of a value at least as
        extreme. Log-likelihoods alone cannot tell that, so only `CompositeClassifier` gives it.
    fits_none : bool or None
        Whether the case is unusual under every hypothesis. None where `typicality` is.

    Examples
    --------
    >>> explanation = pmc.explain([[0.0, 3.0], [1.0, 0.0]])
    >>> explanation.between, explanation.contributions.tolist(), explanation.log_odds
    ((1, 0), [1.5, -0.5], 1.0)
    """

    between: tuple[Hashable, Hashable]
    contributions: pd.Series
    prior_log_odds: float
    probability: pd.Series
    typicality: pd.Series | None = None
    fits_none: bool | None = None

    @property
    def log_odds(self) -> float:
        """The prior's part plus the clues'."""
        return self.prior_log_odds + float(self.contributions.sum(skipna=False))

    @property
    def doubts(self) -> tuple[str, ...]:
        """Each reason not to trust the odds."""
        unusual = "This case is unusual under every hypothesis. Do not trust the odds."
        return (unusual,) if self.fits_none else ()

    @property
    def reliable(self) -> bool:
        """Whether nothing is in doubt."""
        return not self.doubts

    def summary(self) -> pd.DataFrame:
        """Tabulate the clues, from the most in favour to the most against."""
        table = self.contributions.to_frame()
        if self.typicality is not None:
            table["typicality"] = self.typicality
        return table.sort_values("contribution", ascending=False, kind="stable")

    def __repr__(self) -> str:
        first, second = (listing([label]) for label in self.between)
        lines = [
            f"Log odds of {first} against {second}: {self.log_odds:.3g}, of which the prior "
            f"gives {self.prior_log_odds:.3g}",
            self.summary().to_string(float_format="{:.3g}".format, max_rows=40),
        ]
        return "\n".join([*lines, *self.doubts])


def explain(
    log_likelihood: ArrayLike,
    weights: Weights = None,
    *,
    between: Sequence[Hashable] | None = None,
    prior: Prior = None,
    null: Hashable = DEFAULT_NULL,
    normalize: bool | None = None,
    allow_negative: bool = False,
) -> Explanation:
    """Split the log odds that `pool` gives to one case into a part for each clue.

    Parameters
    ----------
    log_likelihood : array_like, DataFrame or DataArray
        Shape (clue, hypothesis).
    weights, prior, null, normalize, allow_negative : optional
        As for `pool`, so by default the prior is the one that the table or the weights carry.
    between : pair of hashables, optional
        The labels of two hypotheses. By default, the most probable and the runner-up.

    Returns
    -------
    Explanation

    Examples
    --------
    >>> pmc.explain(np.log([[0.1, 0.4], [0.3, 0.2]]), prior=[0.4, 0.6])
    Log odds of 1 against 0: 0.896, of which the prior gives 0.405
          contribution
    clue
    0            0.693
    1           -0.203
    """
    log_likelihood = clue_and_hypothesis_last(log_likelihood)
    read = read_clues(log_likelihood, weights, null, normalize, allow_negative)
    log_prior = choose_log_prior(prior, log_likelihood, weights, read.hypotheses)
    if read.values.ndim > 2 or log_prior.ndim > 1 or len(read.hypotheses) < 2:
        raise ValueError(
            "Give one case: a log-likelihood of shape (clue, hypothesis), with at least two "
            "hypotheses, and one prior."
        )
    posterior = log_posterior(read.pooled(), log_prior)
    a, b = _pair(between, read.hypotheses, posterior)
    alone = np.array(
        [
            pooled_log_likelihood(
                read.values[[i]], read.weights[[i]], read.null, [clue], read.hypotheses
            )
            for i, clue in enumerate(read.clues)
        ]
    )
    return Explanation(
        (read.hypotheses[a], read.hypotheses[b]),
        pd.Series(
            alone[:, a] - alone[:, b], as_index(read.clues).rename("clue"), name="contribution"
        ),
        float(log_prior[a] - log_prior[b]),
        pd.Series(
            np.exp(posterior), as_index(read.hypotheses).rename("hypothesis"), name="probability"
        ),
    )


def _pair(between: Any, hypotheses: list[Hashable], posterior: np.ndarray) -> list[int]:
    if between is None:
        return np.argsort(-posterior, kind="stable")[:2].tolist()
    labels = as_list(between) if np.iterable(between) and not isinstance(between, str) else []
    if len(labels) != 2 or labels[0] == labels[1] or any(x not in hypotheses for x in labels):
        raise ValueError(f"`between` must be two of {listing(hypotheses)}, not {between!r}.")
    pair = [hypotheses.index(label) for label in labels]
    if np.isneginf(posterior[pair]).all():
        raise ValueError(f"{listing(labels)} are both ruled out. Compare with one that is not.")
    return pair
