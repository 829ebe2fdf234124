"""What `calibrate` reports of a model that needs its prior."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from pymc_composite._support.bambi import uncentred
from pymc_composite.calibration.leverage import rough_df
from pymc_composite.calibration.penalised.calibrator import PenalisedFit
from pymc_composite.calibration.penalised.directions import cluster_shares, inverse_of
from pymc_composite.engine import element_labels
from pymc_composite.errors import listing

_MAX_REPORTED = 200


@dataclass(frozen=True, eq=False)
class PenalisedGodambe:
    """The ``godambe`` attribute of a calibrated model whose likelihood has no sandwich on its own.

    The errors are normal approximations that hold the hyperparameters still, and are given for the
    parameters that are not random effects. The calibrated posterior is the result to quote.

    Attributes
    ----------
    estimate : Series
        The mean of the last pilot.
    se, naive_se : Series
        The posterior standard deviation, with and without the calibration.
    df : Series
        About how many clusters each `se` rests on, less 1. NaN for what is not calibrated.
    not_calibrated : tuple of str
        What keeps the model's own width, since each cluster alone informs its part of it: whole
        variables by name, or else their elements.
    magnitude : float
        The power that the likelihood is raised to, before its predictors are stretched.
    source : str
        What J was estimated from.
    reliable : bool
        False if there was a warning, which `doubts` then holds.

    Examples
    --------
    Each patient has an intercept, which only that patient's visits inform:

    >>> rng, patient = np.random.default_rng(0), np.arange(160) // 8
    >>> time = np.tile(np.linspace(-1, 1, 8), 20)
    >>> y = rng.normal(rng.normal(size=20)[patient] + rng.normal(size=20)[patient] * time)
    >>> with pm.Model():
    ...     level = pm.Normal("level", 0, pm.HalfNormal("tau"), shape=20)
    ...     _ = pm.Normal("y", level[patient] + pm.Normal("slope") * time, 1, observed=y)
    ...     pmc.calibrate(clusters=patient, progressbar=False).godambe.not_calibrated
    ('tau', 'level')
    """

    estimate: pd.Series
    se: pd.Series
    naive_se: pd.Series
    df: pd.Series
    not_calibrated: tuple[str, ...]
    magnitude: float
    source: str
    doubts: tuple[str, ...]

    @classmethod
    def of(cls, fit: PenalisedFit) -> Self:
        """Tabulate a fit."""
        functions, design, directions = fit.functions, fit.design, fit.directions
        model, spans, shapes = (
            functions.likelihood.model,
            functions.flat.spans,
            functions.flat.shapes,
        )
        scales = set().union(*design.scales.values())
        reported = [
            name
            for name in functions.likelihood.names
            if not (functions.parents[name] or design.scales.get(name) or name in scales)
            and len(spans[name]) <= _MAX_REPORTED
        ]

        def natural(position: np.ndarray) -> np.ndarray:
            values = {k: position[spans[k]].reshape(shapes[k]) for k in functions.likelihood.names}
            values = uncentred(values, model)
            return np.concatenate([np.empty(0), *(np.ravel(values[name]) for name in reported)])

        contrasts = np.array([natural(step) for step in np.diag(design.units)])
        adjusted, plain = (
            inverse_of(information + design.precision) @ contrasts
            for information in (directions.adjusted_information(), directions.gram)
        )
        labels = element_labels(model, {name: shapes[name] for name in reported})
        uncalibrated = _not_calibrated(fit)
        df = pd.Series(
            rough_df(cluster_shares(design.rows, fit.expansion.clusters, adjusted)), labels
        )
        doubts = fit.doubts
        if not (directions.ratios.size or directions.rest_count):
            doubts += (
                "Nothing could be calibrated: one cluster alone informs each direction in which "
                "the model can move, so the intervals are the model's own. Use smaller clusters, "
                "if those are still independent given the model's effects.",
            )
        return cls(
            pd.Series(natural(fit.positions.mean(axis=0)), labels),
            pd.Series(np.sqrt((contrasts * adjusted).sum(axis=0)), labels),
            pd.Series(np.sqrt((contrasts * plain).sum(axis=0)), labels),
            df.mask([k in uncalibrated or k.partition("[")[0] in uncalibrated for k in labels]),
            uncalibrated,
            directions.power,
            f"{len(np.unique(fit.expansion.clusters))} clusters and {fit.pilots} pilots",
            doubts,
        )

    @property
    def reliable(self) -> bool:
        """Whether nothing is in doubt."""
        return not self.doubts

    def summary(self) -> pd.DataFrame:
        """Tabulate the estimate, its errors and their degrees of freedom."""
        return pd.DataFrame({k: getattr(self, k) for k in ("estimate", "se", "naive_se", "df")})

    def __repr__(self) -> str:
        lines = [repr(self.summary()), f"power {self.magnitude:.4g}, J from {self.source}"]
        if self.not_calibrated:
            lines.append(f"not calibrated: {listing(self.not_calibrated)}")
        return "\n".join([*lines, *self.doubts])


def _not_calibrated(fit: PenalisedFit) -> tuple[str, ...]:
    functions, is_own = fit.functions, fit.directions.own_shares > 0.999
    spans, is_felt = functions.flat.spans, np.diag(fit.directions.gram) > 0
    reaching = [name for name, span in spans.items() if is_felt[span].any()]
    mostly_own = {k: is_own[spans[k]].sum() > is_felt[spans[k]].sum() / 2 for k in reaching}
    above = {}
    for name in reaching:
        scales = fit.design.scales.get(name, set())
        above[name] = scales.union(*(functions.parents[k] for k in (name, *scales)))
    found: list[str] = []
    for name, span in spans.items():
        governed = [mostly_own[k] for k in reaching if name in above[k]]
        if name not in reaching:
            found += [name] if governed and all(governed) else []
        elif (is_own | ~is_felt)[span].all():
            found.append(name)
        else:
            labels = element_labels(functions.likelihood.model, {name: functions.flat.shapes[name]})
            found += list(labels[is_own[span]])
    return tuple(found)
