"""The result of `godambe`, which is also what a calibrated model reports as its ``godambe``.

It holds the estimate and its sandwich covariance H⁻¹JH⁻¹ on the parameters' natural scale, and
makes intervals and tests from them. Models with and without random effects share this one type.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy import stats

from pymc_composite._data.intervals import interval_probability
from pymc_composite._data.labels import aligned, row_labels
from pymc_composite._data.tables import as_floats
from pymc_composite.calibration.inference import HypothesisTest, ProfileLikelihood
from pymc_composite.calibration.leverage import Leverage
from pymc_composite.calibration.sandwich import Analysis
from pymc_composite.errors import listing


@dataclass(frozen=True)
class DegreesOfFreedom:
    """The degrees of freedom of each parameter, and the leverage for those of joint tests."""

    each: np.ndarray
    leverage: Leverage | None
    contrasts: np.ndarray  # a row for each parameter, in the basis of the `leverage`
    # For σ and its like, whose intervals are taken on the log scale: the bias there. Else NaN.
    log_shifts: np.ndarray | None = None

    def joint(self, rows: np.ndarray) -> float:
        """Find those of a joint test: Tipton and Pustejovsky's, or else the fewest of any."""
        if self.leverage is None or len(rows) == 1 or not self.contrasts[rows].any(axis=1).all():
            return float(self.each[rows].min())
        return float(self.leverage.joint_df(self.contrasts[rows]))


@dataclass(frozen=True, eq=False)
class Godambe:
    """The maximum composite likelihood estimate, with errors that allow for the dependence.

    Everything is on the parameters' natural scale, labelled as `az.summary` labels its rows.

    For a model with effects, `calibrate` reports the parameters that are not effects. The prior is
    then part of `estimate`, which is the calibrated posterior's centre, and of the errors.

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
        At the maximum, under the model's own weights, with any nested effects integrated out. It
        is NaN if there are shared effects.
    penalty : float
        The trace of H⁻¹J, which is the number of parameters for a true likelihood.
    magnitude : float
        The number of parameters over `penalty`: the power that `calibrate` can apply.
    source : str
        What J was estimated from.
    small_sample : {"CR2", "CR3"} or None
        The correction for leverage that J has had.
    not_calibrated : tuple of str
        What keeps the model's own width, since one cluster alone informs it: nested effects by
        name, and any other parameter by its label. The latter is a doubt.
    reliable : bool
        False if there was a warning, which `doubts` then holds.

    Examples
    --------
    >>> z = np.random.default_rng(0).normal(size=(50, 1)).repeat(4, axis=1)  # four copies
    >>> with pm.Model():
    ...     _ = pm.Normal("z", pm.Flat("mu"), 1, observed=z)
    ...     pmc.godambe(progressbar=False)
        estimate        se  naive_se    df
    mu  0.128996  0.130162  0.070711  49.0
    log-likelihood -266.80, CLIC 540.38, magnitude 0.2951, J from 50 clusters, by CR2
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
    small_sample: str | None = None
    not_calibrated: tuple[str, ...] = ()
    # What the degrees of freedom and the profiles are computed from, when they are asked for.
    _analysis: Analysis | None = field(default=None, repr=False)
    _data: dict | None = field(default=None, repr=False)  # what the `pm.Data` held
    _degrees: DegreesOfFreedom | None = field(default=None, repr=False)  # None for the normal law
    _has_effects: bool = field(default=False, repr=False)

    @cached_property
    def df(self) -> pd.Series:
        """Each parameter's degrees of freedom: Satterthwaite's for clusters, else the design's."""
        return pd.Series(
            self._degrees.each if self._degrees else self._live.df, self.estimate.index
        )

    def interval(self, prob: float | None = None, method: str = "wald") -> pd.DataFrame:
        """Compute a confidence interval for each parameter.

        Parameters
        ----------
        prob : float, optional
            Its coverage. The default is ArviZ's.
        method : {"wald", "profile"}, default "wald"
            The estimate give or take a multiple of `se`, or the values that the adjusted
            likelihood ratio accepts, which follow any skew. Both take Student's t with `df`,
            wherever `summary` shows that. The first is then taken on the log scale for σ and its
            like, about a value that allows for the fitted means, as `calibrate` does. A model with
            effects has only the plain form of the first.

        Returns
        -------
        DataFrame
            With ``lower`` and ``upper``.

        Examples
        --------
        >>> with pm.Model():
        ...     _ = pm.Poisson("z", pm.HalfFlat("rate"), observed=np.tile([0, 0, 0, 4], 10))
        ...     pmc.godambe(progressbar=False).interval(0.95, method="profile").round(2)
              lower  upper
        rate   0.54   1.67
        """
        prob = interval_probability(prob, "prob")
        self._require_method(method, "profile")
        df = self._degrees.each if self._degrees else np.full(len(self.se), np.inf)
        quantiles = np.outer(stats.t.ppf((1 + prob) / 2, df), [-1, 1])
        errors = self.se.to_numpy()
        limits = self.estimate.to_numpy()[:, None] + errors[:, None] * quantiles
        if self._degrees and (shifts := self._degrees.log_shifts) is not None:
            logs, centres = ~np.isnan(shifts), self.estimate.to_numpy()[:, None]
            steps = shifts[logs, None] + errors[logs, None] / centres[logs] * quantiles[logs]
            limits[logs] = centres[logs] * np.exp(steps)
        for row in np.flatnonzero(errors) if method == "profile" else ():
            profile = ProfileLikelihood(self._live, np.array([row]))
            limits[row] = [profile.limit(errors[row], quantile) for quantile in quantiles[row]]
        return pd.DataFrame(limits, self.estimate.index, ["lower", "upper"])

    def test(self, values: Mapping[str, ArrayLike], method: str | None = None) -> HypothesisTest:
        """Test that some parameters have the given values, all at once.

        Parameters
        ----------
        values : mapping
            By the label of an element, such as ``"b[1]"``, or by the name of a whole variable.
        method : {"likelihood_ratio", "wald"}, optional
            The first maximises over the other parameters, and rescales the fall by the sandwich.
            It is the default, except for a model with effects, which has only Wald's.

        Returns
        -------
        HypothesisTest
            With ``statistic``, ``df`` and ``p_value``.

        References
        ----------
        Chandler and Bate (2007). Inference for clustered data using the independence
        loglikelihood. Biometrika 94, 167-183.

        Examples
        --------
        >>> with pm.Model():
        ...     _ = pm.Poisson("z", pm.HalfFlat("rate"), observed=np.tile([0, 0, 0, 4], 10))
        ...     round(pmc.godambe(progressbar=False).test({"rate": 0.5}).p_value, 3)
        0.031
        """
        method = method or ("wald" if self._has_effects else "likelihood_ratio")
        self._require_method(method, "likelihood_ratio")
        wanted = self._by_element(values)
        if unchecked := [label for label in wanted.index if label in self.not_calibrated]:
            raise ValueError(
                f"{listing(unchecked)} could not be calibrated, and so has no test. Test others."
            )
        rows = self.estimate.index.get_indexer(wanted.index)
        errors, covariance = (
            self.se.to_numpy()[rows],
            self.covariance.to_numpy()[np.ix_(rows, rows)],
        )
        if not errors.all() or np.linalg.eigvalsh(covariance / np.outer(errors, errors))[0] < 1e-10:
            raise ValueError(
                f"The values of {listing(wanted.index)} are tied to each other, or fixed, as the "
                "shares of a simplex are. Leave one of them out."
            )
        offsets = wanted.to_numpy() - self.estimate.to_numpy()[rows]
        if method == "wald":
            statistic = offsets @ np.linalg.solve(covariance, offsets)
        elif np.isnan(
            statistic := ProfileLikelihood(self._live, rows).statistic(wanted.to_numpy())
        ):
            raise ValueError(
                f"The likelihood cannot be maximised with {listing(wanted.index)} at these values. "
                "Give values strictly inside the range of the parameters."
            )
        df = self._degrees.joint(rows) if self._degrees else np.inf
        test = HypothesisTest.of(float(statistic), len(rows), df, method)
        return replace(test, doubts=self.doubts)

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
        columns |= {"df": self.df} if self._degrees else {}
        return pd.DataFrame(columns | ({"se_mcse": self.se_mcse} if self.se_mcse.any() else {}))

    def __repr__(self) -> str:
        line = f"magnitude {self.magnitude:.4g}, J from {self.source}"
        if not self._has_effects:
            line = f"log-likelihood {self.log_likelihood:.2f}, CLIC {self.clic:.2f}, {line}"
        line += f", by {self.small_sample}" if self.small_sample else ""
        left = [f"not calibrated: {listing(self.not_calibrated)}"] if self.not_calibrated else []
        return "\n".join([repr(self.summary()), line, *left, *self.doubts])

    def __getstate__(self) -> dict[str, Any]:
        # The model and its compiled functions are not things to store.
        known: dict[str, Any] = {"df": self.df} if self._analysis else {}
        # Nor are thousands of Hessians, with which a joint test has ample degrees of freedom.
        if (
            self._degrees
            and (leverage := self._degrees.leverage)
            and leverage.corrections.size > 10**5
        ):
            known["_degrees"] = replace(self._degrees, leverage=None)
        return vars(self) | known | {"_analysis": None}

    @property
    def _live(self) -> Analysis:
        if self._analysis is None:
            raise ValueError(
                "This needs the model, which a pickled result leaves behind. Call `pmc.godambe` "
                "again."
            )
        return self._analysis

    def _require_method(self, method: str, other: str) -> None:
        if method not in ("wald", other):
            raise ValueError(f"`method` is {method!r}. Choose 'wald' or {other!r}.")
        if method == other and self._has_effects:
            raise ValueError(
                f"A model with effects has no {other!r} method. Use 'wald', or the quantiles of "
                "the calibrated draws, which follow any skew."
            )

    def _by_element(self, values: Any) -> pd.Series:
        """Expand the values to test, given by variable or by element, to one for each element."""
        labels = self.estimate.index
        found: dict[str, float] = {}
        for key, given in dict(values).items():
            name = getattr(key, "name", key)
            own = [k for k in labels if k == name or k.startswith(f"{name}[")]
            numbers = as_floats(given, f"The value of {name!r}")
            if isinstance(given, pd.Series | xr.DataArray) and numbers.ndim == 1:
                cells = [k[len(name) + 1 : -1] for k in own]
                numbers = aligned(numbers, row_labels(given), cells, f"The value of {name!r}")
            if not own or numbers.size not in (1, len(own)) or not np.isfinite(numbers).all():
                raise ValueError(
                    f"Give a finite value for each parameter to test, among {listing(labels)}."
                )
            found |= dict(zip(own, np.resize(numbers, len(own)), strict=True))
        if not found:
            raise ValueError(f"Name a parameter to test, among {listing(labels)}.")
        return pd.Series(found)
