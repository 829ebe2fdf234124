"""Maximise a likelihood and estimate J there, or say why it has no sandwich of its own.

`analyse` absorbs any fixed effects, finds the maximum and H, sets aside the directions that one
cluster alone informs, and applies the estimator of J that `dependence` chose to the scores. Its
result is a `sandwich.Analysis`.
"""

import itertools
from dataclasses import replace

import numpy as np

from pymc_composite._density import MAX_PARAMETERS, Maximum, conditional_scales
from pymc_composite._pymc.progress import Report, silent
from pymc_composite._pymc.types import Seed
from pymc_composite.calibration.curvature import (
    maximum_of,
    naive_spread,
    span_for,
)
from pymc_composite.calibration.dependence import Dependence, SmallSample, by_simulation
from pymc_composite.calibration.fixed.absorb import Absorbed, absorb
from pymc_composite.calibration.fixed.lone import set_lone_aside
from pymc_composite.calibration.leverage import (
    NO_VARIANCE,
)
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.sandwich import Analysis, unit_scores
from pymc_composite.calibration.units import Units, Variability

_NOTHING_CHECKED = (
    "No parameter is informed by several clusters: there is one cluster, or each has parameters of "
    "its own. Use smaller ones if they are still independent, or else `godambe(simulate=...)`."
)


@np.errstate(all="ignore")
def analyse(
    units: Units,
    dependence: Dependence,
    small_sample: SmallSample | None,
    *,
    searches: float = 1,
    random_seed: Seed = None,
    report: Report = silent,
) -> Analysis | str:
    """Maximise and estimate J, or say why the likelihood has no sandwich of its own.

    `searches` is about how many data sets will come this way.
    """
    report("Maximising", 0.2)
    absorbed, is_kinked = absorb(units, dependence, report), False
    if isinstance(absorbed, Absorbed):
        units, best = absorbed.units, absorbed.best
    elif absorbed is not None:
        return absorbed
    else:
        _require_few(units.likelihood)
        best, is_kinked = _dense_maximum(units, dependence, searches)
    likelihood, estimator = units.likelihood, dependence.estimator
    if fault := best.fault(likelihood.names_of):
        return (units.arguments is None and likelihood.fault_of(best)) or fault
    report("Differentiating", 0.6)
    # Without their priors, random effects would be fitted as fixed ones, which is another model.
    may_be_singular = not (is_kinked or likelihood.is_hierarchical)
    if estimator is not None:
        size = len(best.position) - (absorbed.aliased_count if absorbed else 0)
        if may_be_singular and size:
            best, size = set_lone_aside(units, dependence, best, size)
        if not size:
            return _NOTHING_CHECKED
        scores = unit_scores(units, dependence, best, small_sample, absorbed)
        variability = estimator(scores.first(size))
    else:
        rng, simulate = np.random.default_rng(random_seed), dependence.simulate
        estimate = {k: v[0] for k, v in likelihood.constrain(best.position[None]).items()}
        first = simulate(estimate, rng)
        data_sets = itertools.chain([first], (simulate(estimate, rng) for _ in itertools.count()))
        at = replace(best, step=span_for(1)) if is_kinked else best
        count = dependence.simulations
        variability = by_simulation(likelihood.changing(first), at, data_sets, count, report)
    if fault := _fault_of(variability, best, likelihood, may_be_singular and dependence.has_groups):
        return fault
    found = Analysis(units, dependence, best, is_kinked, variability, small_sample, absorbed)
    return found if found.is_full_rank or found.checked_contrasts.any() else _NOTHING_CHECKED


def _dense_maximum(units: Units, dependence: Dependence, searches: float) -> tuple[Maximum, bool]:
    """Maximise a likelihood of few parameters, and tell whether it has kinks."""

    def spread(best: Maximum) -> np.ndarray:
        """Estimate the sampling spread across which a kinked likelihood is differentiated."""
        if dependence.estimator is None:
            return naive_spread(best)
        found = dependence.estimator(units.scores(best))
        values, axes = np.linalg.eigh(found.matrix)
        return (
            span_for(found.count) * (axes * np.sqrt(np.maximum(values, 1e-4 * values[-1]))) @ axes.T
        )

    return maximum_of(units.likelihood, units.arguments, searches, spread)


def _require_few(likelihood: Likelihood) -> None:
    if (size := len(likelihood.active)) > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {size} continuous parameters, and the limit is {MAX_PARAMETERS}. Fixed "
            "effects do not count if each row reads one of them, as in `a[firm]`, and their prior "
            "neither ties them together nor is learned. For random effects, use `pmc.calibrate`."
        )


def _fault_of(
    variability: Variability, best: Maximum, likelihood: Likelihood, may_be_singular: bool
) -> str | None:
    """Say why J will not do, if so."""
    source, count, size = variability.source, variability.count, len(variability.matrix)
    if count <= (1 if may_be_singular or source == "crossed clusters" else size):
        found = "is one cluster" if (source, count) == ("clusters", 1) else "are too few"
        wanted = "one" if may_be_singular else f"parameters ({size})"
        return (
            f"There {found}: J needs more independent {source} ({count:.0f}) than {wanted}. Use "
            "smaller ones if they are still independent, or else `godambe(simulate=...)`."
        )
    variances, axes = np.linalg.eigh(variability.matrix)
    if not may_be_singular and (lost := variances < NO_VARIANCE * variances.max()).any():
        moves = best.basis[:, :size] @ axes[:, lost]
        culprits = (abs(moves) / conditional_scales(best.basis)[:, None] > 0.05).any(axis=1)
        negative = " Sums over neighbours can go negative: use `window` or `simulate`."
        return (
            f"J is not positive definite in {likelihood.names_of(culprits)}. Each parameter must "
            f"be informed by several {source}." + (negative if source == "neighbourhoods" else "")
        )
    return None
