"""Compare models by the composite likelihood information criterion.

CLIC is -2 l + 2 tr(H⁻¹J): AIC, with the number of parameters replaced by their effective number
(Varin and Vidoni 2005). It compares only likelihoods of the same observations under the same
weights, so each fit keeps a checksum of those.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from pymc.backends.arviz import find_observations

from pymc_composite._data.labels import aligned, same_labels
from pymc_composite._data.tables import as_floats
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.result import Godambe
from pymc_composite.calibration.units import Units
from pymc_composite.errors import listing
from pymc_composite.model.clue import along_clue_axis
from pymc_composite.model.distributions import is_given_logp
from pymc_composite.model.potential import groups_of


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

    Raises
    ------
    ValueError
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
    if mixed := [name for name, fit in fits.items() if fit._has_effects]:
        raise ValueError(
            f"{listing(mixed)} has random effects or needs its prior, and so has no CLIC. Compare "
            "the fits with `pmc.loo`."
        )
    if len({fit.not_calibrated for fit in fits.values()}) > 1:
        raise ValueError(
            "The fits differ in their fixed effects, or other parameters that one cluster alone "
            "informs. CLIC has no penalty for those, so give every model the same ones."
        )
    first = next(iter(fits))
    if unlike := [name for name, fit in fits.items() if not _scores_alike(fit, fits[first])]:
        totals = {name: round(float(fits[name]._total_weight), 6) for name in (first, *unlike)}
        raise ValueError(
            f"The fits {listing(totals)} score different observations, or give them different "
            f"weights. Their terms weigh {totals} in all. CLIC compares only likelihoods of the "
            "same clues, in the same units, under the same weights. If a covariate has gaps, leave "
            "those rows out of every model."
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
    """Tell whether two fits score the same observations under the same weights."""
    ours, theirs = one._weights or {}, other._weights or {}
    if ours.keys() == theirs.keys() and not np.allclose([ours[k] - theirs[k] for k in ours], 0):
        return False
    if one._checksum is None or other._checksum is None:
        return bool(np.isclose(one._total_weight, other._total_weight))
    return bool(abs(one._checksum - other._checksum) <= 1e-9 * one._total_weight)


def _difference_se(fit: Godambe, best: Godambe) -> float:
    """Estimate the standard error of a difference in CLIC from the clusters' own differences."""
    ours, theirs = fit._cluster_terms, best._cluster_terms
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return np.nan
    own, wanted = fit._cluster_labels, best._cluster_labels
    if own is not None and own.is_unique and same_labels(own, wanted):
        ours = aligned(ours, own, wanted, "The clusters")
    return 2 * np.sqrt(len(ours) * np.var(ours - theirs, ddof=1))


def total_weight(likelihood: Likelihood, position: np.ndarray) -> float:
    """Count the terms that are not missing, each at its variable's mean positive weight."""
    weights = {name: pool.weights_of(name) for pool in likelihood.pools for name in pool.clue_axes}
    means = {name: w.sum() / max(np.count_nonzero(w), 1) for name, w in weights.items()}
    terms = likelihood.terms_at(position)
    return sum(means.get(name, 1.0) * np.count_nonzero(terms[name]) for name in terms)


def checksum(units: Units) -> float | None:
    """Sum a hash of each observation times its weights, so that order and layout do not matter."""
    model, total = units.likelihood.model, 0.0
    pools = {name: pool for pool in units.likelihood.pools for name in pool.clue_axes}
    observations, by_unit = find_observations(model), units.split(units.weights.by_row)
    for name, axis in units.likelihood.clue_axes.items():
        if name not in observations or is_given_logp(model[name]):
            return None
        values = as_floats(observations[name], name) + 0.0
        hashes = pd.util.hash_array(values.ravel()).reshape(values.shape) / 2**64
        weights = pools[name].weights_of(name).to_numpy() if name in pools else np.ones(1)
        hashes *= along_clue_axis(weights, values.ndim, axis)
        if groups := groups_of(model, name):
            by_unit[name] = by_unit[name][groups.codes]
        hashes *= along_clue_axis(by_unit[name], values.ndim, units.axes[name])
        total += hashes[~np.isnan(values)].sum()
    return total
