"""Choose hyperparameters by maximising the evidence."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from scipy.special import logsumexp, softmax

from pymc_composite._density import Sampling, element_labels, name_set, read_initvals, resolve_seed
from pymc_composite._pymc.progress import Report, interruptible, relabelled, staged_progress
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite._pymc.types import Initvals, Seed
from pymc_composite.analysis.peak import highest_point, peak_errors
from pymc_composite.analysis.profile import ImportanceSample, Profile
from pymc_composite.errors import listing, warn
from pymc_composite.model.calibrated import refuse_calibrated

_ROUNDS = 25
# Shares of the draws that stay effective: as far as one round may move, and when to stop.
_TRUSTED, _SETTLED = 0.3, 0.8
_PULL = 0.2


@dataclass(frozen=True, eq=False)
class EmpiricalBayes:
    """The values at which the evidence is highest.

    Attributes
    ----------
    estimate, mcse : Series
        On the natural scale, with Monte Carlo errors, labelled as `az.summary` labels its rows.
    values : dict
        The estimate as arrays by name. ``pm.do(model, values)`` fixes the variables there.
    reliable : bool
        False if there was a warning, which `doubts` then holds.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     effect = pm.Normal("effect", pm.Flat("centre"), 1, shape=3)
    ...     _ = pm.Normal("z", effect, 1, observed=[1.0, 2.0, 6.0])
    ...     fit = pmc.empirical_bayes("centre", random_seed=0, progressbar=False)
    >>> pm.do(model, fit.values).free_RVs
    [effect]
    """

    estimate: pd.Series
    mcse: pd.Series
    values: dict[str, np.ndarray]
    reliable: bool
    doubts: tuple[str, ...]

    def summary(self) -> pd.DataFrame:
        """Tabulate the estimate and its Monte Carlo error."""
        return pd.DataFrame({"estimate": self.estimate, "mcse": self.mcse})

    def __repr__(self) -> str:
        return "\n".join([repr(self.summary()), *self.doubts])


def empirical_bayes(
    var_names: str | Iterable[str],
    model: pm.Model | None = None,
    *,
    draws: int = 1000,
    tune: int = 300,
    chains: int = 4,
    initvals: Initvals = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> EmpiricalBayes:
    """Maximise the evidence over some variables, with all the others integrated out.

    Laplace's approximation gives the start. Then NUTS samples the other variables, and those draws
    are reweighted to find the maximum, in rounds until it stays put. No approximation is left.

    Parameters
    ----------
    var_names : str or sequence of str
        Continuous free variables. Their priors give only the range and the starting point.
    model : Model, optional
        By default the enclosing one. It is not changed. A `pm.Potential` counts as likelihood.
    draws, tune, chains : int
        The effort of each round.
    initvals : mapping, optional
        Where the search starts: values by variable name, as for `pm.sample`.
    random_seed : int or Generator, optional
        Fixes the result.
    progressbar : bool, default True
        Show progress.

    Returns
    -------
    EmpiricalBayes

    Warns
    -----
    CompositeWarning
        If the maximum is on a boundary or was not reached, or the chains are in doubt.

    Examples
    --------
    Each z has variance τ² + 1, and their mean square is 5:

    >>> with pm.Model():
    ...     effect = pm.Normal("effect", 0, pm.HalfFlat("tau"), shape=4)
    ...     _ = pm.Normal("z", effect, 1, observed=[-3.0, -1.0, 1.0, 3.0])
    ...     fit = pmc.empirical_bayes("tau", random_seed=0, progressbar=False)
    >>> print(fit.estimate["tau"].round(2))
    2.0
    """
    model = pm.modelcontext(model).root
    refuse_calibrated(model, "It has no evidence to maximise. Use the model that it was made from.")
    known = [rv.name for rv in model.free_RVs if not is_discrete(rv)]
    chosen = name_set(var_names)
    if not chosen or not chosen <= set(known):
        raise ValueError(
            f"`var_names` is {var_names!r}. Choose among the continuous free variables "
            f"{listing(known)}."
        )
    sampling = Sampling(draws=draws, tune=tune, chains=chains, seed=resolve_seed(random_seed))
    with interruptible(), staged_progress(progressbar) as report, np.errstate(all="ignore"):
        profile = Profile(
            model, [name for name in known if name in chosen], read_initvals(initvals, model)
        )
        position, found, doubts = _search(profile, sampling, report)
        errors = peak_errors(profile, found, position)

    if np.isnan(errors).any():
        doubts.append(
            "The evidence has no peak there: its maximum lies on a boundary, such as a scale of 0, "
            "or the data do not identify the variables. Sample them under a prior instead."
        )
    if doubts:
        warn("The empirical Bayes estimate is in doubt. " + " ".join(doubts))
    values = profile.values(position)
    labels = element_labels(model, {name: value.shape for name, value in values.items()})
    estimate, mcse = pd.Series(profile.row(position), labels), pd.Series(errors, labels)
    return EmpiricalBayes(estimate, mcse, values, not doubts, tuple(doubts))


def _search(
    profile: Profile, sampling: Sampling, report: Report
) -> tuple[np.ndarray, ImportanceSample, list]:
    report("Laplace's approximation", 0.0)
    position = profile.start
    if np.isfinite(profile.laplace(position)):
        # The approximation may run off to a limit, where the evidence is too flat to lead back.
        pull = profile.bounded * (0 if profile.is_exact else _PULL)
        position = highest_point(
            lambda at: profile.laplace(at) - pull @ np.hypot(1, at - profile.start), position
        )
    if profile.is_exact:
        return position, ImportanceSample(lambda at: np.full((1, 1), profile.laplace(at)), []), []
    for i in range(_ROUNDS):
        round_report = relabelled(report, f"Round {i + 1}")
        found = profile.importance_sample(position, replace(sampling, round=i, report=round_report))
        position = highest_point(partial(_trusted_height, found), position)
        if _effective_share(found.log_ratios(position)) > _SETTLED:
            return position, found, found.doubts
    moving = f"It was still moving after {_ROUNDS} rounds. Raise `draws`, or give `initvals`."
    return position, found, [moving]


def _effective_share(log_ratios: np.ndarray) -> float:
    return float(1 / (softmax(log_ratios) ** 2).sum() / log_ratios.size)


def _trusted_height(found: ImportanceSample, position: np.ndarray) -> float:
    """Give the log evidence, lowered where too few draws speak for it."""
    log_ratios = np.nan_to_num(found.log_ratios(position), nan=-np.inf, neginf=-np.inf)
    shortfall = min(0.0, np.log(_effective_share(log_ratios) / _TRUSTED))
    return logsumexp(log_ratios) - 10 * shortfall**2
