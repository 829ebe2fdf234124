"""Cox's partial likelihood, for times to an event under proportional hazards (Cox 1972).

Row i has the hazard h₀(t) exp η_i. Given that one of the rows at risk had an event at time t, the
chance that it was row i is exp η_i / Σ_j exp η_j, in which the baseline h₀ cancels. The product of
those conditionals (equation 11) is the partial likelihood. This module reads and checks the input.
`risk_sets.py` finds who is at risk when, and `cox_density.py` holds the terms.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import Rows, group_codes, reordering, row_labels
from pymc_composite._data.places import in_days, time_kind
from pymc_composite._data.tables import as_floats, as_index, as_pandas, unmasked
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    fixed_value,
    random_ancestors,
    substitute,
    values_near_start,
)
from pymc_composite._pymc.types import TensorLike
from pymc_composite.errors import listing, warn
from pymc_composite.likelihoods.cox_density import CoxLabels, CoxRV
from pymc_composite.likelihoods.risk_sets import Spells
from pymc_composite.model.binding import filled_constants
from pymc_composite.model.clue import Clue

_TIES = ("efron", "breslow")


def cox_partial(
    name: str,
    time: TensorLike,
    *,
    event: TensorLike,
    log_hazard: TensorLike,
    entry: TensorLike | None = None,
    strata: Iterable[Hashable] | Variable | None = None,
    ties: Literal["efron", "breslow"] = "efron",
) -> Clue:
    """Make one clue of Cox's partial likelihood, which needs no model of the baseline hazard.

    The rows are its replicates. If several belong to one subject or centre, pass that as `clusters`
    to `godambe`, `calibrate` and `loo`. Sample weights go to `CompositePotential`. Forward draws
    are NaN, and `survival_curves` predicts.

    Parameters
    ----------
    name : str
        The clue's name.
    time : array_like, Series or pm.Data
        When each row's follow-up ended, as numbers, durations or, with `entry`, dates. Only their
        order matters. One value serves all rows, as in a matched case-control study. A row whose
        time or event is missing drops out.
    event : array_like, Series or pm.Data
        True or 1 if the row ended in the event, and False or 0 if it was censored.
    log_hazard : tensor_like
        Each row's log hazard ratio, in the order of `time`: any expression, with frailties or
        splines. It needs no intercept, which would cancel.
    entry : array_like, Series or pm.Data, optional
        When each row's follow-up began. It is at risk for entry < t ≤ time. A subject whose
        covariates change has one row for each stretch of time.
    strata : sequence, Series, DataFrame or pm.Data, optional
        A label for each row. Each stratum has a baseline hazard of its own. In a table, each
        combination of the columns is one.
    ties : {"efron", "breslow"}, default "efron"
        The approximation for events at one time. Breslow's draws coefficients toward 0.

    Returns
    -------
    Clue

    References
    ----------
    Lin and Wei (1989). The robust inference for the Cox proportional hazards model. Journal of the
    American Statistical Association 84, 1074-1078.

    Examples
    --------
    >>> rng, treated = np.random.default_rng(0), np.arange(2000) % 2
    >>> death, censoring = rng.exponential(1 + treated), rng.exponential(3, 2000)
    >>> time, died = np.minimum(death, censoring), death < censoring
    >>> with pm.Model():
    ...     effect = pm.Normal("effect")
    ...     clue = pmc.cox_partial("death", time, event=died, log_hazard=effect * treated)
    ...     _ = pmc.CompositePotential("pool", clue)
    ...     print(np.exp(pmc.maximum_likelihood().estimate["effect"]).round(1))
    0.5
    """
    if not isinstance(ties, str) or ties not in _TIES:
        raise ValueError(f"`ties` is {ties!r}. Choose one of {listing(_TIES)}.")
    table = FollowUp.of(name, time, event)
    times, kind = table.times(time, "time")
    columns, labels = [times, table.numbers(event, "event")], None
    if entry is not None:
        entries, entry_kind = table.times(entry, "entry")
        columns.append(entries)
        if entry_kind != kind:
            raise TypeError(
                f"{table.what('entry')} holds {entry_kind}, and `time` holds {kind}. Give one kind."
            )
    elif kind.startswith("dates"):
        raise ValueError(
            f"{table.what('time')} holds dates, and no start. Give durations, as `end - start`. "
            "To compare subjects at one calendar date, give the starts as `entry`."
        )
    if strata is not None:
        codes, labels = table.strata(strata)
        columns.append(codes)
    options = np.array([ties == "efron", 0, entry is not None, strata is not None], np.int32)

    now = np.column_stack([current_value(x) if isinstance(x, Variable) else x for x in columns])
    now, is_fixed = now.astype(float), not any(isinstance(x, Variable) for x in columns)
    now[np.isnan(now[:, :2]).any(axis=1)] = np.nan
    log_hazard, is_lost = table.log_hazard(log_hazard, ~np.isnan(now[:, 0]))
    now[is_lost] = np.nan
    Spells.of(now, options).require_valid(f"clue {name!r}", table.rows.labels)
    if not is_fixed and np.isnan(now).any():
        raise ValueError(
            f"Clue {name!r} has rows with a missing value, and data that can change through "
            "`pm.Data`. Pass `time`, `event`, `entry` and `strata` as arrays, or drop those rows."
        )
    if is_lost.any():
        warn(
            f"{is_lost.sum()} observations of clue {name!r} drop out, because a value in their "
            "`log_hazard` is missing. Set their times to NaN if that is what you intend, or else "
            "fill the gaps before they enter the model."
        )
    if entry is not None and is_fixed:  # a clue's data are finite, and any earlier entry will do
        now[np.isneginf(now[:, 2]), 2] = -2 * np.nanmax(abs(now[:, 0])) - 1

    observed = now if is_fixed else _stacked(columns)
    if not log_hazard.ndim:
        log_hazard = pt.full((observed.shape[0],), log_hazard)
    dist = CoxRV.rv_op(
        1, log_hazard, options, np.zeros(len(columns)), labels=CoxLabels(kind, labels)
    )
    clue = Clue(name, dist, observed, dims=table.dim and (table.dim, f"{name}_column"))
    keys = {"time": time, "event": event, "entry": entry, "stratum": strata}
    clue.labels = [table.rows.labels, pd.Index([k for k, x in keys.items() if x is not None])]
    return clue


@dataclass(frozen=True)
class FollowUp:
    """The rows of one clue, and readers of the columns that go with them."""

    name: str
    rows: Rows
    dim: str | None

    @classmethod
    def of(cls, name: str, time: Any, event: Any) -> "FollowUp":
        """Take the rows, with any labels, from `time` or, if that is one value, from `event`."""
        shapes = [
            current_shape(as_tensor(x)) if isinstance(x, Variable) else np.shape(as_pandas(x))
            for x in (time, event)
        ]
        first, shape = (time, shapes[0]) if shapes[0] else (event, shapes[1])
        if len(shape) != 1 or not shape[0]:
            raise ValueError(
                f"In clue {name!r}, `time` has shape {shapes[0]} and `event` {shapes[1]}. Give "
                "each as one column, with a row for each subject or stretch of follow-up."
            )
        labels = row_labels(first)
        labels = row_labels(event) if labels is None and shapes[1] == shape else labels
        return cls(name, Rows(shape[0], "rows", labels, own_labels=True), _dim_of(first))

    def what(self, key: str) -> str:
        """Name an argument, for a message."""
        return f"`{key}` of clue {self.name!r}"

    def column(self, given: Any, key: str) -> Any:
        """Check one value for each row, or repeat a single one. `pm.Data` stay a tensor."""
        what = self.what(key)
        if isinstance(given, Variable):
            if random_ancestors([given]):
                raise ValueError(f"{what} is random. Pass data or `pm.Data`.")
            if (fixed := fixed_value(tensor := as_tensor(given))) is None:
                if current_shape(tensor) != (self.rows.count,):
                    raise ValueError(
                        f"{what} must have a value for each of {self.rows.count} rows."
                    )
                return tensor
            given = fixed
        if np.ndim(as_pandas(given)) == 0 and key != "strata":
            return np.repeat(pd.Series([np.asarray(given)[()]]), self.rows.count)
        if reordering(row_labels(given), self.rows.labels, what) is not None:
            raise ValueError(
                f"{what} is not in the order of `time`, and the log hazards could follow either. "
                "Put all the columns and covariates in one order, with `.loc`."
            )
        return self.rows.take(given, what, "a value")

    def numbers(self, given: Any, key: str) -> Any:
        """Read a column of numbers."""
        column = self.column(given, key)
        return column if isinstance(column, Variable) else read_numbers(column, self.what(key))

    def times(self, given: Any, key: str) -> tuple[Any, str]:
        """Read a column of times, and say of which kind they are."""
        column = self.column(given, key)
        if isinstance(column, Variable):
            return column, "numbers"
        return read_times(column, self.what(key))

    def strata(self, given: Any) -> tuple[Any, pd.Index | None]:
        """Code the strata in the order of their labels, so that the rows' order plays no part."""
        column = self.column(given, "strata")
        if isinstance(column, Variable):
            return column, None
        column = unmasked(column)
        is_present = ~pd.DataFrame(column).isna().any(axis=1).to_numpy()
        column = as_index(column) if isinstance(column, list | tuple) else column
        found, labels = group_codes([column[is_present]], self.what("strata"), combine=True)
        order, codes = np.argsort(list(map(str, labels))), np.full(self.rows.count, np.nan)
        codes[is_present] = np.argsort(order)[found]
        return codes, labels[order]

    def log_hazard(self, given: Any, has_data: np.ndarray) -> tuple[pt.TensorVariable, np.ndarray]:
        """Read the log hazards, with any gaps in their covariates filled, and flag those rows."""
        what = self.what("log_hazard")
        tensor = as_tensor(
            given if isinstance(given, Variable) else self.numbers(given, "log_hazard")
        )
        if (shape := current_shape(tensor)) not in ((), has_data.shape):
            raise ValueError(
                f"{what} has shape {shape}. Give one for each of {len(has_data)} rows."
            )
        model = pm.Model.get_context(error_if_none=False)
        fills = filled_constants([tensor], blockers=model.root.basic_RVs if model else ())
        (filled,) = substitute([tensor], fills)
        after = values_near_start(filled).reshape(-1, shape[0] if shape else 1)
        before = values_near_start(tensor) if fills else after
        # A gap need not give NaN, for a switch may test it.
        is_lost = (before.reshape(after.shape) != after).any(axis=0) & ~np.isnan(after).any(axis=0)
        if len(after) and (is_bad := ~np.isfinite(after).any(axis=0) & ~is_lost).any():
            labels, rows = self.rows.labels, np.flatnonzero(is_bad)
            raise ValueError(
                f"{what} is not finite in row {listing(rows if labels is None else labels[rows])}. "
                "Check the covariates there, as for a log of 0, or drop those rows."
            )
        return filled.astype("float64"), is_lost & has_data


def read_numbers(column: Any, what: str) -> np.ndarray:
    """Convert one column to floats."""
    values = as_floats(column, what)
    if values.ndim != 1:
        raise ValueError(f"{what} has shape {values.shape}. Give one column.")
    return values


def read_times(column: Any, what: str) -> tuple[np.ndarray, str]:
    """Convert one column of times to floats, with dates and durations in days. Name their kind."""
    if np.ndim(column) == 1 and (kind := time_kind(series := pd.Series(unmasked(column)))):
        return in_days(series), kind
    return read_numbers(column, what), "numbers"


def _stacked(columns: list[Any]) -> pt.TensorVariable:
    """Join columns, of which some are `pm.Data`. One that is all one value follows their length."""
    length = next(x for x in columns if isinstance(x, Variable)).shape
    tensors = [
        x if isinstance(x, Variable) or np.ptp(x) else pt.full(length, x[0]) for x in columns
    ]
    return pt.stack([pt.as_tensor(x).astype("float64") for x in tensors], axis=1)


def _dim_of(column: Any) -> str | None:
    """Find the name that a DataArray or a `pm.Data` gives to its rows."""
    if isinstance(column, xr.DataArray):
        return None if column.dims[0] == "dim_0" else str(column.dims[0])
    model = pm.Model.get_context(error_if_none=False)
    if not isinstance(column, Variable) or model is None:
        return None
    return model.named_vars_to_dims.get(column.name, [None])[0]
