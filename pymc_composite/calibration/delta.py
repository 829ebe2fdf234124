"""Errors and degrees of freedom for any function of the parameters, by the delta method.

A fit has *axes* in unconstrained space, along which its estimate has the covariance V. A quantity
whose slopes along them are c then has the variance cVcᵀ. Parameters, Deterministics and linear
contrasts differ only in how c is found, so each is held as `Quantities`, and one `SamplingLaw`
gives errors for them all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from pytensor.graph.traversal import ancestors

from pymc_composite._density import Kernel, element_labels, slopes_along
from pymc_composite.calibration.leverage import Leverage
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.matrices import matrix_power, quadratic_forms
from pymc_composite.errors import listing

_CHECKED_CELLS = 4 * 10**6  # a long Deterministic is checked for turns in so many values in all
# A quantity with no slope is a constant only if it also stays put at so many errors away.
_FAR_PROBES = (-20, -2, 2, 20)
_STEP, _ROUNDING = 1e-4, 1e-15  # in errors, and as a share of a value

# Maps rows of positions to rows of values.
type Evaluate = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Quantities:
    """Functions of the parameters, with an entry or a row for each in every array."""

    labels: pd.Index
    estimate: np.ndarray
    slopes: np.ndarray
    df: np.ndarray  # of Student's t; inf for the normal law
    # For σ and its like, whose intervals are taken on the log scale: the bias there. Else NaN.
    log_shifts: np.ndarray
    turns: np.ndarray  # flags for those that are not monotone within two errors of the estimate
    evaluate: Evaluate | None  # None once pickled

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Put several sets end to end."""
        functions = [part.evaluate for part in parts if part.evaluate]
        fields = "estimate", "slopes", "df", "log_shifts", "turns"
        return cls(
            parts[0].labels.append([part.labels for part in parts[1:]]),
            **{k: np.concatenate([getattr(part, k) for part in parts]) for k in fields},
            evaluate=(lambda x: np.hstack([f(x) for f in functions])) if functions else None,
        )

    def select(self, rows: np.ndarray) -> Self:
        """Keep those at the given positions."""
        every, fields = self.evaluate, ("labels", "estimate", "slopes", "df", "log_shifts", "turns")
        kept = {k: getattr(self, k)[rows] for k in fields}
        return replace(self, **kept, evaluate=every and (lambda x: every(x)[:, rows]))

    def combined(self, weights: pd.DataFrame, law: "SamplingLaw") -> Self:
        """Form linear contrasts. `weights` has a row for each, and a column for each of these."""
        matrix, every = weights.to_numpy(), self.evaluate
        slopes = matrix @ self.slopes
        return type(self)(
            weights.index,
            matrix @ self.estimate,
            slopes,
            law.df(slopes),
            np.full(len(matrix), np.nan),
            (matrix != 0) @ self.turns,
            every and (lambda x: every(x) @ matrix.T),
        )


@dataclass(frozen=True)
class SamplingLaw:
    """The law of the estimate along a fit's axes. Methods take `slopes`, with a row for each."""

    covariance: np.ndarray
    naive: np.ndarray  # if the likelihood were a true one
    # The clusters cannot check a quantity if one of these quadratic forms of its slopes is above 0.
    unchecked: tuple[np.ndarray, ...]
    aliased: np.ndarray | None = None  # likewise, for a quantity that the data do not determine
    design_df: float = np.inf  # the most that a quantity has; all it has if there is no `leverage`
    leverage: Leverage | None = None
    to_leverage: np.ndarray | None = None  # maps slopes into its basis
    scales: np.ndarray | None = None  # the projection on σ and its like

    def errors(self, slopes: np.ndarray) -> np.ndarray:
        """Compute standard errors, with NaN for what the clusters cannot check."""
        variances = np.maximum(quadratic_forms(slopes, self.covariance), 0)
        return np.where(self.is_unchecked(slopes), np.nan, np.sqrt(variances))

    def is_unchecked(self, slopes: np.ndarray) -> np.ndarray:
        """Flag the quantities that the clusters cannot check."""
        flags = [quadratic_forms(slopes, form) > 0 for form in self.unchecked]
        return np.any([np.zeros(len(slopes), bool), *flags], axis=0)

    def reported(self, quantities: Quantities) -> np.ndarray:
        """Return the estimates, with NaN for any that fixed effects can undo."""
        if self.aliased is None:
            return quantities.estimate
        is_aliased = quadratic_forms(quantities.slopes, self.aliased) > 0
        return np.where(is_aliased, np.nan, quantities.estimate)

    def df(self, slopes: np.ndarray) -> np.ndarray:
        """Find each one's degrees of freedom. A function of scales alone keeps a third of them."""
        found = np.full(len(slopes), self.design_df)
        if self.leverage is not None:
            is_checked = ~self.is_unchecked(slopes)[:, None]
            found = np.minimum(found, self.leverage.df(is_checked * slopes @ self.to_leverage))
        if self.scales is not None:
            whole = np.maximum(quadratic_forms(slopes, self.naive), 1e-300)
            found = found / (1 + 2 * quadratic_forms(slopes, self.scales) / whole)
        return np.maximum(found, 1)

    def joint_df(self, quantities: Quantities) -> float:
        """Find those of a joint test: Tipton and Pustejovsky's, or else the fewest of any."""
        if self.leverage is None or len(quantities.df) == 1:
            return float(quantities.df.min())
        contrasts = quantities.slopes @ self.to_leverage
        if not contrasts.any(axis=1).all():
            return float(quantities.df.min())
        return float(self.leverage.joint_df(contrasts))


@dataclass(frozen=True)
class Deterministics:
    """Evaluates a model's Deterministics around a fit.

    The fit's positions hold the `columns` of the model's own. It has estimates of the variables in
    `estimated`, and lies at `position`, from which it is measured along `axes`.
    """

    likelihood: Likelihood
    estimated: Sequence[str]
    columns: np.ndarray
    position: np.ndarray
    axes: np.ndarray

    @property
    def names(self) -> list[str]:
        """The model's Deterministics."""
        return list(self.likelihood.flat.parts.deterministics)

    def quantities(self, name: str, law: SamplingLaw) -> Quantities:
        """Differentiate every element of one Deterministic."""
        value_at = self._function(name)
        shape = value_at(self.position).shape

        def evaluate(positions: np.ndarray) -> np.ndarray:
            return np.array([value_at(x).ravel() for x in positions], dtype=float)

        def along(moves: np.ndarray) -> np.ndarray:
            return evaluate(self.position + moves @ self.axes.T)

        size, root = len(law.naive), matrix_power(law.covariance, 0.5)
        steps = np.sqrt(np.diag(law.covariance) + np.diag(law.naive) * ~root.any(axis=1))
        estimate = along(np.zeros((1, size)))[0]
        slopes = slopes_along(lambda x: along(x[None])[0], np.zeros(size), np.diag(steps), _STEP)
        # Rounding alone can move a constant, such as the diagonal of a correlation matrix.
        slopes[abs(slopes).max(axis=1) * _STEP < _ROUNDING * abs(estimate)] = 0
        slopes = slopes / steps
        labels = element_labels(self.likelihood.model, {name: shape})
        is_flat = ~slopes.any(axis=1)
        if is_flat.any():
            far = along(np.vstack([k * root for k in _FAR_PROBES]))
            is_flat &= ~np.isclose(far, estimate, _ROUNDING, 0).all(axis=0)
        is_step = is_flat | ~np.isfinite(np.c_[estimate, slopes]).all(axis=1)
        if is_step.any():
            raise ValueError(
                f"{listing(labels[is_step])} has no slope at the estimate, as with a step or a "
                "comparison, so the delta method gives it no error. Read it from the draws of "
                "`pmc.calibrate`."
            )
        turns = _turns(along, estimate, slopes, law)
        no_shifts = np.full(len(labels), np.nan)
        return Quantities(labels, estimate, slopes, law.df(slopes), no_shifts, turns, evaluate)

    def _function(self, name: str) -> Callable[[np.ndarray], np.ndarray]:
        """Make the function from a position to the Deterministic, if the fit has all it reads."""
        flat, likelihood = self.likelihood.flat, self.likelihood
        free = flat.parts.free
        above = set(ancestors([flat.parts.deterministics[name]], blockers=free.values()))
        absent = [k for k, rv in free.items() if rv in above and k not in self.estimated]
        if absent or name not in flat.natural:
            raise ValueError(
                f"{name!r} depends on {listing(absent) or 'a random draw'}, for which this fit has "
                "no errors: an effect, or a variable that the data do not read. Read it from the "
                "draws of `pmc.calibrate`."
            )
        function = Kernel([flat.position, *flat.data_inputs], [flat.natural[name]]).function()

        def value_at(position: np.ndarray) -> np.ndarray:
            whole = likelihood.whole_start.copy()
            whole[self.columns] = position
            return np.asarray(function(whole, *likelihood.data.current)[0])

        return value_at


def _turns(
    along: Evaluate, estimate: np.ndarray, slopes: np.ndarray, law: SamplingLaw
) -> np.ndarray:
    """Flag the elements that turn back within two errors, as a ratio does across its pole."""
    errors, turns = law.errors(slopes), np.zeros(len(estimate), bool)
    rows = np.flatnonzero(errors > 0)
    for row in rows[:: 1 + len(rows) // max(_CHECKED_CELLS // len(estimate), 20)]:
        direction = law.covariance @ slopes[row] / errors[row]
        values = along(np.outer([-2, -1, 1, 2], direction))[:, row]
        turns[row] = not (np.diff(np.insert(values, 2, estimate[row])) >= 0).all()
    return turns
