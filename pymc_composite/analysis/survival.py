"""Survival curves from a fit of `cox_partial`, with the uncertainty of the baseline hazard.

A case with the log hazard η survives to time t with the probability exp(-Λ(t) exp η), where Λ is
the cumulative baseline hazard of its stratum. The partial likelihood leaves Λ out, so for each
posterior draw `baseline_hazard.py` draws its steps, given the log hazards of the fitted rows.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import Rows, group_codes, positions_by_label, row_labels
from pymc_composite._data.memory import require_memory
from pymc_composite._data.stored_labels import storable_labels
from pymc_composite._data.tables import as_floats, as_index, as_pandas
from pymc_composite._density import resolve_seed, with_chains
from pymc_composite._pymc.progress import interruptible, staged_progress
from pymc_composite._pymc.symbolic import as_tensor, current_value, random_ancestors
from pymc_composite._pymc.types import Seed, TensorLike
from pymc_composite.analysis.baseline_hazard import Baseline
from pymc_composite.analysis.fitted_values import FittedValues
from pymc_composite.calibration.own_record import OwnRecord
from pymc_composite.calibration.record import read_calibration
from pymc_composite.errors import listing
from pymc_composite.likelihoods.cox import read_times
from pymc_composite.likelihoods.cox_density import CoxLabels
from pymc_composite.likelihoods.risk_sets import (
    EVENT,
    HAS_ENTRY,
    HAS_STRATA,
    STOP,
    Spells,
    reach,
    risk_sets,
)
from pymc_composite.model.calibrated import CalibratedRV, calibration_of
from pymc_composite.model.interacting import interacting_part
from pymc_composite.model.record import CLUSTERS, OPEN_FACED, constants_of
from pymc_composite.model.weighted import unweighted


@with_chains
def survival_curves(
    idata: xr.DataTree,
    log_hazard: TensorLike | Mapping[Hashable, TensorLike],
    *,
    times: ArrayLike | None = None,
    strata: Hashable | Iterable[Hashable] | None = None,
    model: pm.Model | None = None,
    random_seed: Seed = None,
    name: str | None = None,
    progressbar: bool = True,
) -> xr.DataArray:
    """Draw survival curves of new cases from a fit of `cox_partial`, one for each posterior draw.

    The draws hold the uncertainty of both the parameters and the baseline hazard. Those of a
    calibrated fit allow for its clusters in both. Any others take the rows to be independent, given
    the log hazards.

    Parameters
    ----------
    idata : DataTree
        Posterior draws.
    log_hazard : tensor_like, mapping or DataArray
        That of each case, as an expression of the model's variables, with its covariates centred
        and scaled as in the fit. A mapping from labels to single values names the cases. A
        DataArray over chain, draw and the cases, made from the posterior, serves too.
    times : array_like, optional
        Of the kind that was fitted. By default they are the start of follow-up, each event time,
        and the end. With late entry, a curve is conditional on survival to the earliest entry.
    strata : label or sequence of labels, optional
        The stratum of each case, or one for all. It is needed if the clue has strata.
    model : Model, optional
        The one that was sampled. By default the enclosing one.
    random_seed : int or Generator, optional
        For the baseline hazard.
    name : str, optional
        The clue, if the model has several of this kind.
    progressbar : bool, default True
        Whether to show progress.

    Returns
    -------
    DataArray
        The probability of survival, over (chain, draw, case, time), for `plot_survival`. It is NaN
        after the last follow-up in the case's stratum, of which the data say nothing.

    Examples
    --------
    >>> rng, treated = np.random.default_rng(0), np.arange(2000) % 2
    >>> time = rng.exponential(1 + treated)
    >>> with pm.Model():
    ...     effect = pm.Normal("effect")
    ...     clue = pmc.cox_partial("death", time, event=True, log_hazard=effect * treated)
    ...     _ = pmc.CompositePotential("pool", clue)
    ...     idata = pm.sample(random_seed=0, quiet=True)
    ...     curves = pmc.survival_curves(
    ...         idata, {"control": 0, "treated": effect}, times=1, random_seed=0, progressbar=False
    ...     )
    >>> curves.mean(["chain", "draw", "time"]).round(1).values
    array([0.4, 0.6])
    """
    model = pm.modelcontext(model).root
    clue = FittedClue.of(model, name)
    OwnRecord.of(idata, model)  # refuses another model's draws
    fitted = FittedValues.of(idata, model, None)
    clusters = _calibrated_clusters(idata, model, clue)
    new, labels = _new_log_hazards(log_hazard, fitted, model)
    codes = clue.strata_of(strata, new.shape[1], labels)
    days, coordinate = clue.times(times, codes)
    shape = (*fitted.shape, len(codes), len(days))
    require_memory(shape, "The result", "Pass fewer `times` or cases, or thin the draws.")
    new = np.broadcast_to(new, (fitted.count, len(codes)))

    rng, evaluate = (
        np.random.default_rng(resolve_seed(random_seed)),
        fitted.function([], [clue.log_hazard]),
    )
    baseline = Baseline(
        lambda i: evaluate(i)[0], fitted.count, clue.weights, clue.sets, clue.options
    )
    draws = (
        baseline.independent_steps(rng)
        if clusters is None
        else baseline.clustered_steps(clusters, rng)
    )
    places = {code: clue.steps_until(days, code) for code in np.unique(codes)}
    curves = np.empty((fitted.count, *shape[2:]))
    with interruptible(), staged_progress(progressbar) as report, np.errstate(over="ignore"):
        for i, steps in enumerate(draws):
            report("Drawing baselines", i / fitted.count)
            for code, (own, passed) in places.items():
                sums = np.concatenate([[-np.inf], np.logaddexp.accumulate(steps[own]), [np.nan]])
                cases = codes == code
                curves[i, cases] = np.exp(-np.exp(new[i, cases, None] + sums[passed]))

    coords: dict[str, Any] = {"case": np.arange(len(codes)), "time": coordinate, **fitted.coords}
    if labels is not None and len(labels) == len(codes):
        coords["case"] = storable_labels(labels)
    if strata is not None:
        coords["stratum"] = "case", storable_labels(clue.stratum_labels(codes))
    dims = ("chain", "draw", "case", "time")
    return xr.DataArray(curves.reshape(shape), coords, dims, name="survival")


@dataclass(frozen=True)
class FittedClue:
    """The data of a `cox_partial` clue, as the model now has them."""

    name: str
    log_hazard: Variable
    observed: np.ndarray
    weights: np.ndarray
    options: np.ndarray
    labels: CoxLabels

    @classmethod
    def of(cls, model: pm.Model, name: str | None) -> Self:
        """Find the clue."""
        known = [rv.name for rv in model.observed_RVs if interacting_part(rv) is not None]
        if not known:
            raise ValueError(
                "The model has no `pmc.cox_partial` clue. Pass the one that was fitted."
            )
        if name not in known and (name is not None or len(known) > 1):
            raise ValueError(f"Say which clue to draw, with a `name` among {listing(known)}.")
        rv = model[name or known[0]]
        plain = rv.owner.inputs[0] if isinstance(rv.owner.op, CalibratedRV) else rv
        dist, (_, *by_row) = unweighted(plain)
        observed, (log_hazard, options, _) = (
            current_value(model.rvs_to_values[rv]),
            dist.owner.inputs[2:],
        )
        weights = (current_value(by_row[0]) if by_row else 1.0) * ~np.isnan(observed[:, 0])
        return cls(
            rv.name, log_hazard, observed, weights, current_value(options), dist.owner.op.labels
        )

    @cached_property
    def sets(self) -> np.ndarray:
        """The risk sets."""
        return risk_sets(self.observed, self.options)

    @cached_property
    def spells(self) -> Spells:
        """The rows that count."""
        return Spells.of(self.observed[self.weights > 0], self.options)

    def stratum_labels(self, codes: np.ndarray) -> pd.Index:
        """Look up the labels of some strata."""
        return (
            pd.Index(codes) if self.labels.strata is None else self.labels.strata[codes.astype(int)]
        )

    def strata_of(self, given: Any, count: int, labels: pd.Index | None) -> np.ndarray:
        """Find the code of each case's stratum. One log hazard may serve several strata."""
        if not self.options[HAS_STRATA]:
            if given is not None:
                raise ValueError(f"Clue {self.name!r} has no strata. Leave `strata` out.")
            return np.zeros(count)
        codes = np.unique(self.spells.stratum)
        known = self.stratum_labels(codes)
        if given is None:
            raise ValueError(
                f"Each stratum of {self.name!r} has its own baseline. Give that of each case as "
                f"`strata`, among {listing(known)}."
            )
        positions = positions_by_label(known)
        if np.ndim(as_pandas(given)) == 0 or (isinstance(given, tuple) and given in positions):
            given = [given] * count
        elif count > 1:
            given = Rows(count, "cases", labels, own_labels=True).take(given, "`strata`")
        found, wanted = group_codes([given], "`strata`", combine=True)
        if unknown := [label for label in wanted if label not in positions]:
            raise ValueError(
                f"The fit has no rows in stratum {listing(unknown)}, and so no baseline. Choose "
                f"among {listing(known)}."
            )
        return codes[[positions[label] for label in wanted]][found]

    def times(self, given: Any, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Read the times, or choose them for these strata: as numbers, and as a coordinate."""
        time, event, entry, _ = (x[np.isin(self.spells.stratum, codes)] for x in self.spells)
        if given is None:
            start = entry.min() if self.options[HAS_ENTRY] else min(0, time.min())
            days = np.unique([start, *time[event == 1], time.max()])
            return days, _as_kind(days, self.labels.kind)
        given = as_pandas(given)
        given = pd.Series([np.asarray(given)[()]]) if np.ndim(given) == 0 else given
        days, kind = read_times(
            np.asarray(given) if isinstance(given, xr.DataArray) else given, "`times`"
        )
        if kind != self.labels.kind:
            raise TypeError(
                f"`times` holds {kind}, but the fit had {self.labels.kind}. Give those."
            )
        if not len(days) or not np.isfinite(days).all():
            raise ValueError("`times` must hold one time or more, with none missing or infinite.")
        if days.min() > reach(time.max()):
            raise ValueError(
                f"All the `times` are after the last follow-up, at {_as_kind(time.max(), kind)}. "
                "Check their units: a Cox model says nothing of later times."
            )
        return days, _as_kind(days, kind)

    def steps_until(self, days: np.ndarray, code: float) -> tuple[np.ndarray, np.ndarray]:
        """Find a stratum's steps, and how many have passed at each time: -1 after its follow-up."""
        time, _, _, stratum = Spells.of(self.observed, self.options)
        rows = np.flatnonzero((self.sets[:, EVENT] == 1) & (stratum == code))
        own, first = np.unique(self.sets[rows, STOP], return_index=True)
        passed = np.searchsorted(time[rows[first]], reach(days), side="right")
        end = self.spells.time[self.spells.stratum == code].max()
        return own, np.where(days > reach(end), -1, passed)


def _as_kind(days: Any, kind: str) -> Any:
    """Convert days back to durations, or to dates in UTC, if the fit had those."""
    if kind == "numbers":
        return days
    return np.round(days * 864e8).astype(
        "timedelta64[us]" if kind == "durations" else "datetime64[us]"
    )


def _calibrated_clusters(
    idata: xr.DataTree, model: pm.Model, clue: FittedClue
) -> np.ndarray | None:
    """Find the cluster of each row under the fit's calibration, or None if it has none."""
    if not (calibration := calibration_of(idata)):
        return None
    if calibration == OPEN_FACED:
        raise ValueError(
            "These draws were corrected after sampling, and keep no record of their clusters, "
            "which the baseline hazard needs. Use the draws of `pmc.calibrate`."
        )
    record, constants = read_calibration(model), constants_of(idata)
    assert record is not None
    codes = constants.get(CLUSTERS + clue.name)
    source = record.godambe.source.partition(" ")[2]
    if not source.startswith("clusters") or (codes is not None and codes.ndim > 1):
        raise ValueError(
            f"The fit is calibrated from {record.godambe.source}, but the error of the baseline "
            "hazard can be drawn only for independent clusters. Calibrate with one grouping as "
            "`clusters`."
        )
    return np.arange(len(clue.weights)) if codes is None else codes.to_numpy()


def _new_log_hazards(
    given: Any, fitted: FittedValues, model: pm.Model
) -> tuple[np.ndarray, pd.Index | None]:
    """Evaluate the cases' log hazards over (draw, case), and find any labels of the cases."""
    if isinstance(given, xr.DataArray) and {"chain", "draw"} <= set(given.dims):
        values, labels = _from_draws(given, fitted)
    else:
        labels = as_index(list(given)) if isinstance(given, Mapping) else row_labels(given)
        given = list(given.values()) if isinstance(given, Mapping) else given
        if isinstance(given, list | tuple) and any(isinstance(x, Variable) for x in given):
            if any(as_tensor(x).ndim for x in given):
                raise ValueError(
                    "In a mapping or a list, `log_hazard` takes one value for each case."
                )
            given = pt.stack([as_tensor(x).astype("float64") for x in given])
        graph = as_tensor(
            given if isinstance(given, Variable) else as_floats(given, "`log_hazard`")
        )
        if (dims := model.named_vars_to_dims.get(graph.name)) and model.coords.get(dims[0]):
            labels = as_index(model.coords[dims[0]])
        own = [rv for rv in random_ancestors([graph]) if rv.name in fitted.values]
        if strays := random_ancestors([graph], blockers=own):
            names = listing(x.name or "an unnamed variable" for x in strays)
            raise ValueError(
                f"The fit has no values of {names}. Write `log_hazard` with the free variables of "
                "the model that was sampled."
            )
        evaluate = fitted.function([], [pt.atleast_1d(graph)])
        values = np.array([evaluate(i)[0] for i in range(fitted.count)], float)
    if values.ndim != 2 or not values.size:
        raise ValueError(
            f"`log_hazard` has shape {values.shape[1:]}. Give one value for each case."
        )
    if len(bad := np.flatnonzero(~np.isfinite(values).all(axis=0))):
        names = listing(bad if labels is None else labels[bad])
        raise ValueError(f"`log_hazard` is not finite for case {names}. Check its covariates.")
    return values, labels


def _from_draws(given: xr.DataArray, fitted: FittedValues) -> tuple[np.ndarray, pd.Index | None]:
    """Read log hazards that were computed from the posterior."""
    if any(not np.array_equal(given[dim], labels) for dim, labels in fitted.coords.items()):
        raise ValueError("`log_hazard` must have the chains and draws of the posterior, in order.")
    given = (given.expand_dims("case") if given.ndim == 2 else given).transpose(
        "chain", "draw", ...
    )
    return given.to_numpy().reshape(fitted.count, *given.shape[2:]), given.indexes.get(
        given.dims[2]
    )
