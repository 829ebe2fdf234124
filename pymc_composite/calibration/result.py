"""What `godambe` returns, and how such results are compared."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pymc_composite._support.labels import aligned, same_labels
from pymc_composite.errors import listing, warn


@dataclass(frozen=True, eq=False)
class Godambe:
    """The maximum composite likelihood estimate, with errors that allow for the dependence.

    Everything is on the parameters' natural scale, labelled as `az.summary` labels its rows.

    Attributes
    ----------
    estimate : Series
        The maximum of the likelihood, with no prior.
    se, naive_se : Series
        The sandwich errors, and those that would hold if the likelihood were a true one.
    se_mcse : Series
        The Monte Carlo error of `se`: 0 unless J was simulated.
    covariance : DataFrame
        The sandwich, H⁻¹JH⁻¹.
    H, J : DataFrame
        Minus the Hessian of the log-likelihood, and the variance of its gradient. For a simplex
        or another tied parameter, they are those within the constraint.
    log_likelihood : float
        At the estimate, under the model's own weights.
    penalty : float
        The trace of H⁻¹J, which is the number of parameters for a true likelihood.
    magnitude : float
        The number of parameters over `penalty`: the power that `calibrate` can apply.
    source : str
        What J was estimated from.
    reliable : bool
        False if there was a warning, which `doubts` then holds.

    Examples
    --------
    >>> z = np.random.default_rng(0).normal(size=(50, 1)).repeat(4, axis=1)  # four copies
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 1, observed=z)
    ...     pmc.godambe(progressbar=False)
        estimate        se  naive_se
    mu  0.128996  0.128853  0.070711
    log-likelihood -266.80, CLIC 540.25, magnitude 0.3011, J from 50 clusters
    """

    estimate: pd.Series
    se: pd.Series
    naive_se: pd.Series
    se_mcse: pd.Series
    covariance: pd.DataFrame
    H: pd.DataFrame
    J: pd.DataFrame
    log_likelihood: float
    penalty: float
    magnitude: float
    source: str
    doubts: tuple[str, ...]
    # For comparisons: the weights summed over all terms, and each cluster's log-likelihood.
    _total_weight: float = field(repr=False)
    _cluster_terms: np.ndarray | None = field(repr=False)
    _cluster_labels: pd.Index | None = field(repr=False)
    # A weighted checksum of the observations, where they can be seen, and each clue's weight.
    _checksum: float | None = field(default=None, repr=False)
    _weights: dict | None = field(default=None, repr=False)

    @property
    def clic(self) -> float:
        """The composite likelihood information criterion. Lower is better."""
        return 2 * (self.penalty - self.log_likelihood)

    @property
    def reliable(self) -> bool:
        """Whether nothing is in doubt."""
        return not self.doubts

    def summary(self) -> pd.DataFrame:
        """Tabulate the estimate and its errors."""
        columns = {"estimate": self.estimate, "se": self.se, "naive_se": self.naive_se}
        return pd.DataFrame(columns | ({"se_mcse": self.se_mcse} if self.se_mcse.any() else {}))

    def __repr__(self) -> str:
        line = (
            f"log-likelihood {self.log_likelihood:.2f}, CLIC {self.clic:.2f}, "
            f"magnitude {self.magnitude:.4g}, J from {self.source}"
        )
        return "\n".join([repr(self.summary()), line, *self.doubts])


def compare_clic(fits: Mapping[str, Godambe]) -> pd.DataFrame:
    """Rank models of the same clues, under the same weights, by CLIC.

    Parameters
    ----------
    fits : mapping
        Results of `godambe`, by the name of the model.

    Returns
    -------
    DataFrame
        Best first. ``difference`` is the CLIC above the best, and ``difference_se`` its standard
        error over the clusters, or NaN if the fits do not share clusters. Clusters are paired by
        label where both fits have the same labels, and otherwise by position.

    Warns
    -----
    CompositeWarning
        If the fits do not score the same observations under the same weights.

    References
    ----------
    Varin and Vidoni (2005). A note on composite likelihood inference and model selection.
    Biometrika 92, 519-528.

    Examples
    --------
    >>> z, fits = np.random.default_rng(0).normal(size=(200, 2)), {}
    >>> for family in pm.Cauchy, pm.Normal:
    ...     with pm.Model():
    ...         _ = family("z", pm.Flat("mu"), 1, observed=z)
    ...         fits[family.__name__] = pmc.godambe(progressbar=False)
    >>> list(pmc.compare_clic(fits).index)
    ['Normal', 'Cauchy']
    """
    if not (isinstance(fits, Mapping) and fits) or {type(f) for f in fits.values()} != {Godambe}:
        raise TypeError("Give a mapping from each model's name to its result from `pmc.godambe`.")
    totals = {name: float(fit._total_weight) for name, fit in fits.items()}
    first = next(iter(fits))
    if not np.allclose(list(totals.values()), max(totals.values())):
        warn(
            f"The fits' weights, summed over their terms, differ: {totals}. CLIC compares only "
            "likelihoods of the same clues, with the same gaps, under the same weights."
        )
    elif unlike := [name for name, fit in fits.items() if not _scores_alike(fit, fits[first])]:
        warn(
            f"The fits {listing([first, *unlike])} score different observations, or give them "
            "different weights. CLIC compares only likelihoods of the same clues, in the same "
            "units, under the same weights."
        )
    best, rows = min(fits.values(), key=lambda fit: fit.clic), {}
    for name, fit in fits.items():
        rows[name] = {
            "clic": fit.clic,
            "difference": fit.clic - best.clic,
            "difference_se": _difference_se(fit, best),
            "log_likelihood": fit.log_likelihood,
            "penalty": fit.penalty,
            "reliable": fit.reliable,
        }
    return pd.DataFrame(list(rows.values()), index=list(rows)).sort_values("clic", kind="stable")


def _scores_alike(one: Godambe, other: Godambe) -> bool:
    ours, theirs = one._weights or {}, other._weights or {}
    if ours.keys() == theirs.keys() and not np.allclose([ours[k] - theirs[k] for k in ours], 0):
        return False
    if one._checksum is None or other._checksum is None:
        return True
    return bool(abs(one._checksum - other._checksum) <= 1e-9 * one._total_weight)


def _difference_se(fit: Godambe, best: Godambe) -> float:
    ours, theirs = fit._cluster_terms, best._cluster_terms
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return np.nan
    own, wanted = fit._cluster_labels, best._cluster_labels
    if own is not None and own.is_unique and same_labels(own, wanted):
        ours = aligned(ours, own, wanted, "The clusters")
    return 2 * np.sqrt(len(ours) * np.var(ours - theirs, ddof=1))
