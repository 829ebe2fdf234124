"""Learn the weights of a pool from labelled cases.

The pool is a logistic regression of the label on the clues' log-likelihoods, with no intercept and
the log prior as an offset. The weights maximise its penalised likelihood, and none is negative.
Two choices need no optimiser: the null, and each hypothesis's most informative clue (equation 10).
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from pymc_composite._data.tables import as_floats
from pymc_composite._pymc.progress import staged_progress
from pymc_composite.errors import listing, require_count
from pymc_composite.pooling.arrays import clue_and_hypothesis_last
from pymc_composite.pooling.learned_weights import (
    PRIOR_INCOMPLETE,
    PRIOR_VARIES,
    as_learned,
    with_prior,
)
from pymc_composite.pooling.learning.cases import Cases, read_cases
from pymc_composite.pooling.learning.cross_entropy import CrossEntropy
from pymc_composite.pooling.learning.minimise import (
    KindPenalty,
    PenalisedLoss,
    best_ridge,
    minimise,
)
from pymc_composite.pooling.learning.training_record import with_record
from pymc_composite.pooling.null import choose_null, locate_null
from pymc_composite.pooling.priors import Prior, match_cases, resolve_log_prior, table_prior

RIDGES = np.logspace(-2, 3, 11)
# Evidence against the labels counts from so many standard errors, and so many nats.
_CONTRARY_ERRORS, _CONTRARY_NATS = 4.0, 10.0
_LONG = 2 * 10**7  # log-likelihoods, times the fits, from which learning takes seconds


def learn_weights(
    log_likelihood: ArrayLike,
    labels: ArrayLike,
    *,
    per_hypothesis: bool = False,
    null: Hashable = None,
    unit_sum: bool = False,
    ridge: float | str | Sequence[float] = 1.0,
    lasso: float = 0.0,
    projection: bool = False,
    folds: int = 5,
    prior: Prior = None,
    sample_weight: ArrayLike | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    clues: Sequence[Hashable] | None = None,
    hypotheses: Sequence[Hashable] | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Find the weights, none negative, under which `pool` best predicts the labels.

    They minimise Σ -log p(label | case) + `ridge` · Σw² / 2 + `lasso` · Σw, which is convex.

    Parameters
    ----------
    log_likelihood : array_like or DataArray
        Shape (case, clue, hypothesis). A clue that is NaN under every hypothesis is missing from
        that case. Where a positive weight would make the loss undefined or infinite, it is 0.
    labels : array_like or Series
        The true hypothesis of each case. Hypotheses without labels are called 0, 1, 2, ...
        A case is left out if its label is None, NaN, NA or masked, or if a Series omits it.
    per_hypothesis : bool, default False
        Learn a column for each rival of the null (equation 7), not one vector (equation 1).
    null : hashable, optional
        For a matrix. By default, the hypothesis under which all the cases are likeliest.
    unit_sum : bool, default False
        Make each column sum to 1. Otherwise the scale is learned too, which calibrates the odds.
    ridge : float, "cv" or sequence of float, default 1.0
        The penalty on large weights. Cross-validation chooses from a sequence, and with ``"cv"``
        from 0.01 to 1,000.
    lasso : float, default 0.0
        The penalty that selects clues: the larger it is, the more weights are exactly 0.
    projection : bool, default False
        Give each rival of the null its single most informative clue, at weight 1 (equation 10).
        Nothing is minimised, so the penalties play no part.
    folds : int, default 5
        For cross-validation. Each label's cases are dealt to the folds in turn.
    prior : array_like, mapping, Series, DataFrame or DataArray, optional
        The probabilities with which these cases were gathered, for them all or with a row for each.
        By default, the prior of a table from `clue_log_likelihood` if it varies by case, and
        otherwise the labels' frequencies.
    sample_weight : array_like or Series, optional
        Whole numbers say how many times each case occurs. Any others are scaled to a mean of 1.
    class_weight : "balanced" or mapping, optional
        A further factor by label, read likewise. ``"balanced"`` makes every hypothesis count alike.
    clues, hypotheses : sequence, optional
        Labels for the axes of a plain array. Without any, the result is matched by position.
    progressbar : bool, default True
        Show the progress of a large problem.

    Returns
    -------
    DataArray
        Over ``clue``, and for a matrix ``hypothesis``. Its attributes hold the ``ridge``, the
        ``prior`` and a matrix's ``null``. Pass it as `weights` anywhere: it needs no `normalize`
        and no `null`. `pool`, `explain` and `predict` use its prior by default. If that varied by
        case, new cases need their own. If no clue helps, every weight is 0. The attribute
        ``training`` sums up how each class's cases were scored, for `estimate_prevalence`.

    Warns
    -----
    CompositeWarning
        If the optimiser did not converge.

    Examples
    --------
    Two copies of one clue share a weight of 1, and a clue that misleads gets none:

    >>> from scipy.stats import norm
    >>> rng = np.random.default_rng(0)
    >>> labels = rng.integers(2, size=20_000)
    >>> z = rng.normal(labels)
    >>> log_likelihood = norm.logpdf(np.c_[z, z, 1 - z][..., None], [0, 1])
    >>> weights = pmc.learn_weights(log_likelihood, labels)
    >>> weights.to_numpy().round(1)
    array([0.5, 0.5, 0. ])
    >>> pmc.pool(log_likelihood, weights).shape
    (20000, 2)
    """
    ridges = read_penalties(ridge, lasso, unit_sum, folds)
    cases = read_cases(log_likelihood, labels, sample_weight, class_weight, clues, hypotheses)
    _refuse_contrary_clues(cases)
    prior = _training_prior(prior, clue_and_hypothesis_last(log_likelihood), cases)
    weights = learn_from(
        cases, ridges, lasso, unit_sum, per_hypothesis, null, progressbar, projection, folds, prior
    )
    null_at = choose_null(None, cases.names, weights) if weights.ndim == 2 else None
    entropy = CrossEntropy(cases, null_at, _log_prior(prior, cases))
    weights = with_prior(weights, _prior_to_carry(prior, cases), cases.hypotheses)
    return with_record(weights, entropy, bool(unit_sum), projection)


def learn_from(
    cases: Cases,
    ridges: list[float],
    lasso: float,
    unit_sum: bool,
    per_hypothesis: bool,
    null: Hashable,
    progressbar: bool,
    projection: bool = False,
    folds: int = 5,
    prior: Prior = None,
    kinds: np.ndarray | None = None,
) -> xr.DataArray:
    """Do as `learn_weights`, but attach neither the prior nor the record of the training cases.

    Given their `kinds`, the ridge pulls the clues of each together.
    """
    null_at = None if null is None else locate_null(null, cases.names)
    if per_hypothesis or projection:
        _require_cases_of_each(cases)
        null_at = broadest_hypothesis(cases) if null_at is None else null_at
    else:
        null_at = None
    entropy = CrossEntropy(cases, null_at, _log_prior(prior, cases))
    entropy.require_usable_clues()

    attrs = {}
    if projection and null_at is not None:
        weights = most_informative_clues(cases, null_at, entropy.bounds[1] > 0)
    else:
        by_kind = None if kinds is None else KindPenalty(kinds, null_at)
        objective = PenalisedLoss(
            entropy, cases.counts, ridges[0], float(lasso), bool(unit_sum), by_kind
        )
        fits = 1 if len(ridges) == 1 else folds * len(ridges)
        with staged_progress(progressbar and cases.values.size * fits > _LONG) as report:
            if len(ridges) > 1:
                objective = replace(objective, ridge=best_ridge(objective, ridges, folds, report))
            weights = minimise(objective, report)
        _require_minimum(objective, weights)
        attrs["ridge"] = objective.ridge
    values = weights[:, 0] if null_at is None else np.delete(weights, null_at, axis=1)
    return as_learned(values, cases.clues, cases.hypotheses, null_at or 0, **attrs)


def read_penalties(ridge: Any, lasso: Any, unit_sum: bool, folds: Any = 5) -> list[float]:
    """Check the penalties, and give the ridges to choose from."""
    if isinstance(ridge, str):
        ridge = RIDGES if ridge == "cv" else []
    ridges, lassos = as_floats(ridge, "`ridge`").ravel(), as_floats(lasso, "`lasso`")
    if not (ridges.size and np.isfinite(ridges).all() and (ridges >= 0).all()):
        raise ValueError("`ridge` must be a number of 0 or more, a sequence of them, or 'cv'.")
    if lassos.ndim or not 0 <= lassos < np.inf:
        raise ValueError("`lasso` must be a number of 0 or more.")
    if lassos > 0 and unit_sum:
        raise ValueError("`lasso` penalises the weights' sum, which `unit_sum` fixes. Drop either.")
    require_count(folds, "folds", 2)
    return ridges.tolist()


def _require_cases_of_each(cases: Cases) -> None:
    if absent := [name for name, n in zip(cases.names, cases.totals, strict=True) if n == 0]:
        raise ValueError(
            f"No case has the label {listing(absent)}, so its weights cannot be learned. Add "
            "cases, drop that hypothesis, or learn one vector with `per_hypothesis=False`."
        )


def _training_prior(prior: Any, table: Any, cases: Cases) -> np.ndarray | None:
    """Resolve the prior to probabilities in order, or to None for the labels' frequencies."""
    given = table_prior(table) if prior is None else prior
    if given is None:
        return None
    dims = table.dims if isinstance(table, xr.DataArray) else ("case", "clue", "hypothesis")
    if isinstance(given, xr.DataArray) and given.ndim == 2 and not isinstance(table, xr.DataArray):
        given = given.transpose(..., "hypothesis", missing_dims="ignore")
        dims = given.dims[0], "clue", given.dims[1]
    layout = xr.DataArray(cases.values, {} if cases.index is None else {dims[0]: cases.index}, dims)
    found = np.exp(resolve_log_prior(match_cases(given, layout), cases.names))
    if found.shape[:-1] not in ((), cases.truth.shape):
        raise ValueError(
            f"The prior has shape {found.shape}. Give shape {found.shape[-1:]}, or "
            f"{cases.truth.shape + found.shape[-1:]} for a prior per case."
        )
    if found.ndim == 2 and not np.allclose(found, found[0], rtol=1e-9, atol=0):
        # Weighting a class multiplies its odds in every case, which the clues must not make up for.
        return found * cases.factors
    return None if prior is None else np.atleast_2d(found)[0]


def _prior_to_carry(prior: np.ndarray | None, cases: Cases) -> np.ndarray | str:
    """Choose the prior for new cases. The mean of priors that vary would ignore each one's risk."""
    if prior is None:
        return cases.totals / cases.totals.sum() if cases.totals.all() else PRIOR_INCOMPLETE
    return prior if prior.ndim == 1 else PRIOR_VARIES


def _log_prior(prior: Any, cases: Cases) -> np.ndarray:
    log_prior = resolve_log_prior(cases.totals if prior is None else prior, cases.names)
    by_case = np.broadcast_to(log_prior, (len(cases.truth), len(cases.names)))
    own = by_case[np.arange(len(cases.truth)), cases.truth]
    if len(ruled_out := np.flatnonzero(np.isneginf(own) & (cases.counts > 0))):
        named = listing(ruled_out if cases.index is None else cases.index[ruled_out])
        raise ValueError(
            f"The prior gives probability 0 to the label of case {named}. Make it positive for "
            "each label that occurs."
        )
    return np.ascontiguousarray(log_prior)


def _refuse_contrary_clues(cases: Cases) -> None:
    """Refuse clues that speak only against the labels, as when the hypotheses are out of order.

    A clue's evidence is its log-likelihood under each case's label, less its mean under labels
    dealt at random. Noise gives about 0, or a few nats below if the cases were held out.
    """
    shares = cases.totals / cases.totals.sum()
    evidence, squares = np.zeros((2, cases.values.shape[1]))
    for values, truth, counts in cases.chunks():
        with np.errstate(invalid="ignore"):
            gain = values[np.arange(len(truth)), :, truth] - values @ shares
        if np.isposinf(gain).any():  # a clue rules a wrong label out
            return
        gain = np.where(np.isfinite(gain), gain, 0.0)
        evidence, squares = evidence + counts @ gain, squares + counts @ gain**2
    bar = np.maximum(_CONTRARY_ERRORS * np.sqrt(squares), _CONTRARY_NATS)
    if (evidence < -bar).any() and not (evidence > 2 * np.sqrt(squares)).any():
        raise ValueError(
            "The clues favour the wrong hypotheses: none supports the labels, and some contradict "
            f"them far beyond chance. Check that the last axis is in the order "
            f"{listing(cases.names)}, and that it holds log-likelihoods, not their negatives."
        )


def _require_minimum(objective: PenalisedLoss, weights: np.ndarray) -> None:
    if weights.any() and not (objective.ridge or objective.lasso or objective.unit_sum):
        # At a true minimum, doubling any column costs something.
        best, columns = objective(weights)[0], np.eye(weights.shape[1])[weights.any(axis=0)]
        doubled = [2 * weights, *(weights * (1 + column) for column in columns)]
        if any(objective(trial)[0] <= best for trial in doubled):
            raise ValueError(
                "Without a penalty the weights have no best value: the clues separate the labels "
                "perfectly, or say nothing of them. Pass a positive `ridge`."
            )


def broadest_hypothesis(cases: Cases) -> int:
    """Find the hypothesis under which all the cases together are likeliest.

    Every ratio has the null below it, so the null should find no case surprising. Labels play no
    part, even in a tie, which goes to the hypothesis whose first case comes first.
    """
    gaps, total = np.zeros((2, len(cases.names)))
    for values, _, counts in cases.chunks():
        if np.isfinite(sums := np.einsum("ijk->ik", values, dtype=float)).all():
            total += counts @ sums
            continue
        finite = np.isfinite(values)
        gaps += (~finite).sum(axis=(0, 1))
        total += counts @ np.where(finite.all(axis=2, keepdims=True), values, 0.0).sum(1, float)
    eligible = (cases.totals > 0) & (gaps == gaps[cases.totals > 0].min())
    tied = eligible & np.isclose(total, total[eligible].max(), rtol=1e-10, atol=0)
    return int(cases.truth[np.argmax(tied[cases.truth] & (cases.counts > 0))])


def most_informative_clues(cases: Cases, null: int, usable: np.ndarray) -> np.ndarray:
    """Put weight 1 on the clue with the largest mean log ratio in a hypothesis's own cases.

    That mean estimates the clue's Kullback-Leibler divergence from the null. A missing clue adds 0.
    """
    divergence = np.zeros(usable.shape[::-1])
    for values, truth, counts in cases.chunks():
        with np.errstate(invalid="ignore"):
            ratio = values[np.arange(len(truth)), :, truth] - values[:, :, null]
        np.add.at(divergence, truth, counts[:, None] * np.where(np.isfinite(ratio), ratio, 0.0))
    best = np.where(usable, divergence.T, -np.inf).argmax(axis=0)
    return (np.arange(len(usable))[:, None] == best).astype(float)
