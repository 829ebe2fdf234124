"""The result of `godambe`, which is also what a calibrated model reports as its ``godambe``.

It holds the estimate and its sandwich covariance H⁻¹JH⁻¹ on the parameters' natural scale, and
makes intervals and tests from them. Models with and without random effects share this one type.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats

from pymc_composite._data.intervals import interval_probability
from pymc_composite.calibration.catalogue import Catalogue
from pymc_composite.calibration.delta import Quantities
from pymc_composite.calibration.inference import HypothesisTest, ProfileLikelihood
from pymc_composite.calibration.sandwich import Analysis
from pymc_composite.errors import listing

type Contrasts = ArrayLike | Mapping[str, float] | None


@dataclass(frozen=True, eq=False)
class Godambe:
    """The maximum composite likelihood estimate, with errors that allow for the dependence.

    Everything is on the parameters' natural scale, labelled as `az.summary` labels its rows.

    For a model with effects, `calibrate` reports the parameters that are not effects. The prior is
    then part of `estimate`, which is the calibrated posterior's centre, and of the errors.

    Attributes
    ----------
    estimate : Series
        The maximum of the likelihood, with no prior. Beside fixed effects, σ and its like are by
        default corrected for the residuals that those use up, and a parameter that they can undo,
        such as an intercept, is NaN.
    se, naive_se : Series
        The sandwich errors, and those that would hold if the likelihood were a true one. Both are
        NaN for a parameter that is `not_calibrated`.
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
        What has no sandwich error, as when one cluster alone informs it: nested or absorbed effects
        by name, and any other parameter by its label. A posterior leaves its width as it was.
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
    _catalogue: Catalogue = field(repr=False)  # what intervals and tests are computed from
    # A weighted checksum of the observations, where they can be seen, and each clue's weight.
    _checksum: float | None = field(default=None, repr=False)
    _weights: dict | None = field(default=None, repr=False)
    small_sample: str | None = None
    not_calibrated: tuple[str, ...] = ()
    # What the degrees of freedom and the profiles are computed from, when they are asked for.
    _analysis: Analysis | None = field(default=None, repr=False)
    _data: dict | None = field(default=None, repr=False)  # what the `pm.Data` held
    _has_effects: bool = field(default=False, repr=False)

    @cached_property
    def df(self) -> pd.Series:
        """Each parameter's degrees of freedom: Satterthwaite's for clusters, else the design's."""
        df = self._catalogue.parameters.df if self._uses_df or self._has_effects else self._live.df
        return pd.Series(df, self.estimate.index).where(self.se.notna())

    def interval(
        self,
        prob: float | None = None,
        method: str = "wald",
        *,
        var_names: str | Sequence[str] | None = None,
        contrasts: Contrasts = None,
    ) -> pd.DataFrame:
        """Compute a confidence interval for each parameter, or for any functions of them.

        Parameters
        ----------
        prob : float, optional
            Its coverage. The default is ArviZ's.
        method : {"wald", "profile"}, default "wald"
            The estimate give or take a multiple of `se`, or the values that the adjusted
            likelihood ratio accepts, which follow any skew. Both take Student's t with `df`,
            wherever `summary` shows that. The first is then taken on the log scale for σ and its
            like, about a value that allows for the fitted means, as `calibrate` does. A model with
            random effects has only the plain form of the first.
        var_names : str or list of str, optional
            Parameters or Deterministics, whole or by the label of an element. The error of a
            Deterministic comes from the delta method.
        contrasts : DataFrame, array_like or mapping, optional
            Linear combinations, as for `test`.

        Returns
        -------
        DataFrame
            With ``lower`` and ``upper``, which are NaN for what the clusters cannot check.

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
        found = self._catalogue.chosen(var_names, contrasts)
        if method == "wald":
            self._require_monotone(found, "`method='profile'`")
        centres, errors = found.estimate[:, None], self._catalogue.law.errors(found.slopes)
        quantiles = np.outer(stats.t.ppf((1 + prob) / 2, found.df), [-1, 1])
        limits, logs = centres + errors[:, None] * quantiles, ~np.isnan(found.log_shifts)
        steps = found.log_shifts[logs, None] + errors[logs, None] / centres[logs] * quantiles[logs]
        limits[logs] = centres[logs] * np.exp(steps)
        for row in np.flatnonzero(errors > 0) if method == "profile" else ():
            profile = ProfileLikelihood(self._live, found.select(np.array([row])))
            limits[row] = [profile.limit(errors[row], quantile) for quantile in quantiles[row]]
        return pd.DataFrame(limits, found.labels, ["lower", "upper"])

    def test(
        self,
        values: Mapping[str, ArrayLike] | ArrayLike | None = None,
        method: str | None = None,
        *,
        contrasts: Contrasts = None,
    ) -> HypothesisTest:
        """Test that some parameters, Deterministics or contrasts have given values, all at once.

        Parameters
        ----------
        values : mapping or array_like
            By the label of an element, such as ``"b[1]"``, or by the name of a whole variable or
            Deterministic. With `contrasts`, a value for each of those, which is 0 by default.
        method : {"likelihood_ratio", "wald"}, optional
            The first maximises over the other parameters, and rescales the fall by the sandwich.
            It is the default, except for a model with random effects, which has only Wald's.
        contrasts : DataFrame, array_like or mapping, optional
            A row for each constraint, and a column for each parameter. A table needs only the
            columns that it uses, named by their labels. A mapping of those is one constraint.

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
        found, wanted = self._catalogue.hypothesis(values, contrasts)
        law = self._catalogue.law
        errors, covariance = (
            law.errors(found.slopes),
            found.slopes @ law.covariance @ found.slopes.T,
        )
        if np.isnan(errors).any():
            raise ValueError(
                f"{listing(found.labels[np.isnan(errors)])} could not be calibrated, and so has no "
                "test: one cluster alone informs it, or the data do not determine it. Test others."
            )
        if not errors.all() or np.linalg.eigvalsh(covariance / np.outer(errors, errors))[0] < 1e-10:
            raise ValueError(
                f"The values of {listing(found.labels)} are tied to each other or fixed, as the "
                "shares of a simplex are, or they outnumber the clusters. Leave some of them out."
            )
        if method == "wald":
            self._require_monotone(found, "`method='likelihood_ratio'`")
            offsets = wanted - found.estimate
            statistic = offsets @ np.linalg.solve(covariance, offsets)
        elif np.isnan(statistic := ProfileLikelihood(self._live, found).statistic(wanted)):
            raise ValueError(
                f"The likelihood cannot be maximised with {listing(found.labels)} at these values. "
                "Give values strictly inside the range of the parameters."
            )
        test = HypothesisTest.of(float(statistic), len(wanted), law.joint_df(found), method)
        return replace(test, doubts=self.doubts)

    @property
    def clic(self) -> float:
        """The composite likelihood information criterion. Lower is better."""
        return 2 * (self.penalty - self.log_likelihood)

    @property
    def reliable(self) -> bool:
        """Whether nothing is in doubt."""
        return not self.doubts

    def summary(
        self, var_names: str | Sequence[str] | None = None, *, contrasts: Contrasts = None
    ) -> pd.DataFrame:
        """Tabulate the estimate and errors of each parameter, or of any functions of them.

        Parameters
        ----------
        var_names, contrasts : optional
            As for `interval`.

        Examples
        --------
        >>> with pm.Model():
        ...     rate = pm.HalfFlat("rate")
        ...     _ = pm.Deterministic("wait", 1 / rate)
        ...     _ = pm.Poisson("z", rate, observed=np.tile([0, 0, 0, 8], 10))
        ...     pmc.godambe(progressbar=False).summary("wait").round(2)
              estimate    se  naive_se    df
        wait       0.5  0.14      0.06  39.0
        """
        found = self._catalogue.chosen(var_names, contrasts)
        self._require_monotone(found, "`interval(method='profile')`")
        table = self._catalogue.table(found)
        table = table if self._uses_df else table.drop(columns="df")
        is_simulated = self.se_mcse.any() and found is self._catalogue.parameters
        return table.assign(se_mcse=self.se_mcse) if is_simulated else table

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
        return vars(self) | known | {"_analysis": None, "_catalogue": self._catalogue.stored()}

    @property
    def _uses_df(self) -> bool:
        """Whether intervals and tests take Student's t, and not the normal law."""
        return bool(np.isfinite(self._catalogue.parameters.df).any())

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

    def _require_monotone(self, found: Quantities, remedy: str) -> None:
        if found.turns.any():
            remedy = "" if self._has_effects else f"{remedy}, or "
            raise ValueError(
                f"{listing(found.labels[found.turns])} turns back within two errors of the "
                "estimate, as a square does near 0 or a ratio near its pole, so the delta method "
                f"fails. Use {remedy}the draws of `pmc.calibrate`."
            )


def doubt_of_unchecked(labels: pd.Index) -> str:
    """Word the warning that some parameters of a calibrated model keep their plain width."""
    return (
        f"{listing(labels)} could not be calibrated: one cluster alone informs each, or only the "
        "prior pins it down. Its draws have the model's own width. Drop it, make it a random "
        "effect, or use smaller clusters if they are independent."
    )
