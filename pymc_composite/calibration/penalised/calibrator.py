"""Sample pilots, at a power that follows the estimate of J, until the two agree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from arviz_stats.base import array_stats

from pymc_composite._support.progress import Report, relabelled, silent
from pymc_composite._support.rows import membership
from pymc_composite._support.symbolic import is_discrete
from pymc_composite.calibration.leverage import POWERS
from pymc_composite.calibration.likelihood import Likelihood
from pymc_composite.calibration.penalised.design import Design, flat_predictors, sparse_slopes
from pymc_composite.calibration.penalised.directions import Directions, gram_of
from pymc_composite.calibration.penalised.expansion import Expansion
from pymc_composite.calibration.penalised.functions import PredictorFunctions
from pymc_composite.calibration.penalised.stretch import PredictorStretch
from pymc_composite.calibration.units import Units
from pymc_composite.engine import (
    Objective,
    Program,
    Sampling,
    finite_start,
    program_of,
    sample_from,
)

_PILOT = Sampling(draws=100, tune=150, chains=2, seed=0)
_MAX_PILOTS = 5
# In logs, between a pilot's power and the one that it calls for: to stop, and to warn.
_SETTLED, _UNSETTLED = 0.15, 0.5
_MAX_R_HAT, _MAX_WITHOUT_EVENTS = 1.3, 0.15


@dataclass(frozen=True)
class PenalisedFit:
    """The last pilot, and what follows from it."""

    functions: PredictorFunctions
    positions: np.ndarray  # natural values, with the chains end to end
    expansion: Expansion
    design: Design
    directions: Directions
    pilots: int
    doubts: tuple[str, ...]

    @property
    def adjustment(self) -> PredictorStretch:
        """What to do to the likelihood."""
        links = tuple((response.name, response.links) for response in self.functions.responses)
        return PredictorStretch.of(links, self.expansion, self.design, self.directions)


class PenalisedCalibrator:
    """Compiled once for any number of data sets."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood, self.functions = likelihood, PredictorFunctions(likelihood)

    def is_unidentified(self, units: Units, codes: np.ndarray, fewest: int) -> bool:
        """Tell, with no search, if a parameter is redundant or has `fewest` clusters at most."""
        arguments, start = self.likelihood.given(units.arguments), self.likelihood.whole_start
        near = start + np.random.default_rng(0).uniform(-0.2, 0.2, (8, len(start)))
        positions = self.functions.positions(near, arguments)
        expansion = Expansion.around(self.functions, positions, units, codes, arguments)
        slopes = sparse_slopes(
            flat_predictors(self.functions, arguments), positions[0], positions.std(axis=0)
        )
        columns = np.concatenate(
            [self.functions.flat.spans[name] for name in self.likelihood.names]
        )
        rows = (expansion.roots @ slopes[:, columns]).tocsr()
        if (membership(expansion.clusters) @ abs(rows) > 0).sum(axis=0).min() <= fewest:
            return True
        gram = gram_of(rows)
        values = np.linalg.eigvalsh(gram / np.sqrt(np.outer(np.diag(gram), np.diag(gram))))
        # A variable that sums to 0 has more natural values than coordinates.
        return int((values > 1e-12).sum()) < len(self.likelihood.active)

    @np.errstate(all="ignore")
    def fit(
        self, units: Units, codes: np.ndarray, correction: str, seed: int, report: Report = silent
    ) -> PenalisedFit:
        """Calibrate one data set, whose units are in the clusters `codes`."""
        functions, arguments = self.functions, self.likelihood.given(units.arguments)
        weights = np.concatenate(
            [r.data(*self._any_point(arguments))[1].ravel() for r in functions.responses]
        )
        # Weights far above 1, as a survey's are, would make the first pilot overfit.
        power, centre = min(1.0, weights.sum() / (weights @ weights)), None
        for done in range(1, _MAX_PILOTS + 1):
            start = self.likelihood.whole_start
            density = self._program.density(start, [*arguments, np.array(power)], sampled=True)
            if centre is None:
                centre, scales = (
                    finite_start(density, np.random.default_rng(seed))[0],
                    np.full(len(start), 0.3),
                )
            stage = relabelled(report, f"Pilot {done}")
            chains = sample_from(
                density, replace(_PILOT, seed=seed, round=done, report=stage), centre, scales
            )
            centre, scales = (
                chains.rows.mean(axis=0),
                np.maximum(chains.rows.std(axis=0), 1e-12) / 2,
            )

            report(f"Scores {done}", 0.0)
            positions = functions.positions(chains.rows, arguments)
            expansion = Expansion.around(functions, positions, units, codes, arguments)
            design = Design.at(functions, positions, expansion.roots, arguments)
            hierarchical = _hierarchical(functions, design)
            directions = Directions.of(
                expansion, design, functions.flat.spans, hierarchical, power, POWERS[correction]
            )
            gap = abs(np.log(directions.power / power))
            if gap < _SETTLED or not (directions.rest_count or directions.own.shape[1] or done < 2):
                break
            power = directions.power

        fit = PenalisedFit(functions, positions, expansion, design, directions, done, ())
        fit = self._kept_from_narrowing(fit, arguments)
        return replace(fit, doubts=tuple(self._doubts(fit, gap, arguments)))

    def _kept_from_narrowing(
        self, fit: PenalisedFit, arguments: Sequence[np.ndarray]
    ) -> PenalisedFit:
        """Where classes are separated all scores are near 0, which is no sign of precision."""
        directions, rows = fit.directions, fit.design.rows
        floor = np.maximum(directions.ratios, fit.expansion.typical_weight)
        pull = (rows.T @ fit.expansion.residuals) * (1 - directions.own_shares > 1e-3)
        full = directions.special[:, : directions.full_count]
        columns = [
            j for name in directions.fixed for j in fit.functions.flat.spans[name] if pull[j]
        ]
        trials = [full @ (full.T @ pull), *(np.eye(1, len(pull), j)[0] * pull[j] for j in columns)]
        height = self._height(fit, arguments)
        for trial in trials:
            move = fit.design.slopes @ trial / np.linalg.norm(rows @ trial)
            # A step of 1 is one naive error, so a likelihood with a peak soon falls steeply.
            reach = 2 + 2 * abs(pull @ trial) / np.linalg.norm(rows @ trial)
            if height(2 * reach * move) > height(reach * move) - 0.5:
                common = max(directions.common, fit.expansion.typical_weight)
                return replace(fit, directions=replace(directions, ratios=floor, common=common))
        return fit

    def _height(self, fit: PenalisedFit, arguments: Sequence[np.ndarray]) -> Callable:
        """Give the log-likelihood as a function of the predictors' offset from their centre."""
        rest = fit.positions[0], *arguments
        shapes = [x.shape for x in self.functions.predictors(*rest)]

        def height(offset: np.ndarray) -> float:
            pieces = np.split(fit.expansion.centre + offset, np.cumsum(fit.expansion.sizes)[:-1])
            predictors, total = iter(map(np.reshape, pieces, shapes)), 0.0
            for response in self.functions.responses:
                observed, weights = response.data(*rest)
                own = [next(predictors) for _ in response.links]
                total += np.where(
                    weights > 0, weights * response.logp(observed, *own, *rest)[0], 0
                ).sum()
            return total

        return height

    def _doubts(
        self, fit: PenalisedFit, gap: float, arguments: Sequence[np.ndarray]
    ) -> Iterator[str]:
        predict = flat_predictors(self.functions, arguments)
        some = np.linspace(0, len(fit.expansion.centre) - 1, 50).astype(int)
        draws = np.array([predict(x)[some] for x in fit.positions[::2]]).reshape(
            _PILOT.chains, -1, len(some)
        )
        varies = np.ptp(draws, axis=(0, 1)) > 0
        if (
            r_hat := np.median(array_stats.rhat(draws[..., varies], 0, 1, method="split"))
        ) > _MAX_R_HAT:
            yield (
                f"The pilot's chains disagree: R-hat is {r_hat:.2f}, above {_MAX_R_HAT}. The model "
                "may have several modes. Check that the plain model samples well, or give "
                "`initvals`."
            )
        if (share := self._share_without_events(fit)) > _MAX_WITHOUT_EVENTS:
            yield (
                f"Events are rare: {share:.0%} of the effects see only one outcome, above "
                f"{_MAX_WITHOUT_EVENTS:.0%}. Their spread then comes out too large, and its 95% "
                "interval covers nearer 80%. Merge small groups, or model the clusters' own "
                "effects."
            )
        if gap > _UNSETTLED and fit.pilots == _MAX_PILOTS:
            yield (
                f"The power of the likelihood still moved by a factor of {np.exp(gap):.1f} after "
                f"{_MAX_PILOTS} pilots, so the clusters cannot tell their dependence from the "
                "model's own effects. Give each effect more clusters, or model the dependence."
            )

    def _share_without_events(self, fit: PenalisedFit) -> float:
        """Give the share of calibrated random effects whose discrete data all pull one way."""
        functions, rows, residuals = self.functions, fit.design.rows, fit.expansion.residuals
        if not all(map(is_discrete, functions.parts.observed.values())):
            return 0.0
        is_random = np.zeros(rows.shape[1], dtype=bool)
        for name in _hierarchical(functions, fit.design):
            is_random[functions.flat.spans[name]] = True
        most = abs(rows.T) @ abs(residuals)
        counted = is_random & (most > 0) & (fit.directions.own_shares < 0.999)
        return float(
            (abs(rows.T @ residuals) > 0.999 * most)[counted].sum() / max(counted.sum(), 1)
        )

    def _any_point(self, arguments: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        return self.functions.positions(self.likelihood.whole_start[None], arguments)[0], *arguments

    @cached_property
    def _program(self) -> Program:
        flat, power = self.likelihood.flat, pt.scalar("power", dtype="float64")
        counted = self.likelihood.terms
        total = pt.add(
            *((power if k in counted else 1) * term.sum() for k, term in flat.terms.items()), 0.0
        )
        return program_of(Objective.of(flat, total, [power]))


def _hierarchical(functions: PredictorFunctions, design: Design) -> set[str]:
    return {name for name, above in functions.parents.items() if above or design.scales.get(name)}
