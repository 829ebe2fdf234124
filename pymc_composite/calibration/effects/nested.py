"""Calibrate a model whose effects are all nested, by the sandwich of its marginal likelihood.

Nothing is sampled. The steps are those for a model with no effects: find the peak, measure each
cluster's score and Hessian there, correct for leverage, and stretch the likelihood about its peak.
Three things are particular to variance components:

- The peak is found with the prior, which keeps an sd off 0, and a Newton step takes the prior off.
- The plain posterior of a coefficient is wider than H says, since it averages over τ. It is that
  width which is stretched to the sandwich's, or few clusters would be allowed for twice.
- Each sd is stretched by itself, so that its skew and its flat tail toward 0 move no coefficient. An
  effect's is narrowed only on good evidence, since its scores are squares, whose variance is hard to estimate.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from pymc_composite._support.progress import Report
from pymc_composite.calibration.dependence import Dependence, SmallSample
from pymc_composite.calibration.effects.fit import EffectsFit
from pymc_composite.calibration.effects.joint import weighted
from pymc_composite.calibration.effects.marginal import Conditional, Marginal
from pymc_composite.calibration.effects.matrices import inverse_root, matrix_power
from pymc_composite.calibration.effects.problem import EffectsProblem, Neighbourhood
from pymc_composite.calibration.effects.stretch import EffectsAdjustment, Layout
from pymc_composite.calibration.effects.variability import (
    Derivatives,
    Estimate,
    lowest_ratio,
)
from pymc_composite.engine import bfgs, slopes_along, step_lengths

# Second differences span these many errors, and twice as many across kinks.
_COEFFICIENT_STEP, _SCALE_STEP = 1.0, 0.25
# The least share of the posterior's curvature that the likelihood is taken to have.
_LEAST_SHARE = 1e-3
_MAX_ROUNDS = 8
_NO_PEAK = (
    "With the nested effects integrated out, the posterior has no single peak that the search could "
    "reach. Parameters may trade off, or an sd may have an improper prior: check that the plain "
    "model samples well, or give `initvals`."
)


def calibrate_nested(
    problem: EffectsProblem,
    dependence: Dependence,
    small_sample: SmallSample | None,
    report: Report,
) -> EffectsFit:
    """Give the adjustment, and the errors that it aims at."""
    joint, roles = problem.joint, problem.roles
    # Scales come first, so that in a triangular frame the other axes move no scale.
    names = sorted(roles.parameters, key=lambda name: not problem.is_scale(name))
    report("Maximising", 0.2)
    target = _Peak.of(problem, problem.target, names, dependence, _start(problem))
    sampled = target
    if problem.sampled is not problem.target:
        sampled = _Peak.of(problem, problem.sampled, names, dependence, target.near.centre.position)

    report("Differentiating", 0.7)
    scores, hessians = target.whitened
    found = Derivatives(
        scores, hessians, problem.pooled_weights(dependence), target.scale_count, target.frame
    ).sandwich(dependence, small_sample)
    frame, columns, count = target.frame, target.near.columns, target.scale_count
    owner = np.repeat(names, [len(joint.flat.spans[name]) for name in names])
    is_spread = np.isin(owner, roles.spreads)
    parts = np.where(is_spread | _is_apart(target), owner, "")
    plain, lowest = sampled.averaged, _lowest_ratios(target, found, is_spread)
    unchecked = found.unchecked + target.padding

    def stretch_to(variability: np.ndarray) -> np.ndarray:
        wanted = frame @ (variability + unchecked) @ frame.T
        return _blockwise_stretch(
            plain.covariance, _raised(wanted, plain.covariance, lowest), parts
        )

    stretch, identity = stretch_to(found.widened), np.eye(len(columns))
    centre, widened = target.posterior(sampled, target.maximum, stretch)
    position = target.near.centre.position.copy()
    position[columns] = centre

    # Where a move of the parameters takes them and, by their regression, the nested effects.
    assert problem.blocks is not None
    regression = np.zeros((len(position), len(columns)))
    regression[problem.blocks.columns] = sampled.near.regression @ np.linalg.inv(sampled.near.axes)
    moves = np.vstack([identity, regression[joint.columns(roles.nested)]])
    adjustment = EffectsAdjustment(
        Layout(tuple(names), tuple(roles.nested)),
        np.array(1.0),
        problem.multipliers,
        target.maximum,
        np.linalg.inv(stretch).T - identity,
        moves.T,
        moves @ (sampled.maximum - target.maximum),
        # The regression on a scale is far from linear, so the sampler is spared only the others.
        np.linalg.inv(stretch).T[:, count:] @ moves[len(columns) :, count:].T,
    )
    axes = np.zeros((len(position), len(columns)))
    axes[columns] = identity
    return EffectsFit(
        adjustment,
        roles.parameters,
        position,
        axes,
        target.posterior(sampled, target.maximum, stretch_to(found.matrix))[1],
        widened,
        sampled.posterior(sampled, sampled.maximum, identity)[1],
        target.shrunk(frame @ unchecked @ frame.T),
        roles.spreads,
        None if found.leverage is None else (found.leverage[0], frame @ found.leverage[1]),
        found.df,
        found.correction,
        roles.nested,
        len(columns) / np.trace(found.matrix + unchecked),
        float(target.near.terms(target.near.centre).sum() + target.rise),
        f"{found.raw.count:.0f} {found.raw.source}, with the nested effects integrated out",
        (*found.raw.doubts, *problem.doubts(sampled.near.centre)),
    )


@dataclass(frozen=True)
class _Averaged:
    """The likelihood as the posterior sees it, averaged over the scales."""

    offset: np.ndarray  # of the posterior's mean from its mode
    covariance: np.ndarray  # H⁻¹, with the coefficients' part averaged
    extra: np.ndarray  # what the skew of the scales adds to that


@dataclass(frozen=True)
class _Peak:
    """The marginal posterior's mode, with derivatives along axes that about whiten it."""

    problem: EffectsProblem
    near: Neighbourhood
    scale_count: int
    scores: np.ndarray  # (cluster or unit, axis)
    hessians: np.ndarray
    prior_slopes: np.ndarray
    prior_curvature: np.ndarray

    @classmethod
    def of(
        cls,
        problem: EffectsProblem,
        marginal: Marginal,
        names: list[str],
        dependence: Dependence,
        start: np.ndarray,
    ) -> "_Peak":
        """Climb by Laplace's approximation, and finish by Newton's method with quadrature."""
        columns = problem.joint.columns(names)
        count = len(problem.joint.columns([name for name in names if problem.is_scale(name)]))
        steps = np.where(np.arange(len(columns)) < count, _SCALE_STEP, _COEFFICIENT_STEP)
        steps = steps * (2 if marginal.is_kinked else 1)
        centre, axes = _climbed(problem, marginal, columns, count, start)
        for done in range(_MAX_ROUNDS):
            near = Neighbourhood.of(marginal, centre, columns, axes)
            scores, hessians = near.expansion(np.eye(len(columns)), steps, dependence.pooled)
            slopes, prior = problem.prior_derivatives(centre.position, columns, axes * steps)
            peak = cls(
                problem,
                near,
                count,
                scores,
                hessians,
                slopes / steps,
                prior / np.outer(steps, steps),
            )
            values, turn = np.linalg.eigh(hessians.sum(axis=0) + peak.prior_curvature)
            covariance = (turn / np.maximum(abs(values), 0.02)) @ turn.T
            step = covariance @ (scores.sum(axis=0) + peak.prior_slopes)
            length = np.linalg.norm(np.sqrt(abs(values)) * (step @ turn))
            # The search is given more room as it goes, for kinks leave its differences noisy.
            room = 1.5**done
            if length < 0.1 * room and values[0] > 0.5 / room and values[-1] < 2 * room:
                return peak
            centre = near.settled(step / max(length / 2, 1) / (1 + done / 4))
            axes = axes @ np.linalg.cholesky(covariance)
        raise ValueError(_NO_PEAK)

    @cached_property
    def _padded(self) -> tuple[np.ndarray, np.ndarray]:
        """H, raised to a small share of the posterior's curvature, and what was added for that."""
        own = self.hessians.sum(axis=0)
        shares, turn = linalg.eigh(own, own + self.prior_curvature)
        back = np.linalg.inv(turn)
        added = (back.T * np.maximum(_LEAST_SHARE - shares, 0)) @ back
        return own + added, added

    @cached_property
    def _root(self) -> np.ndarray:
        return np.linalg.cholesky(np.linalg.inv(self._padded[0]))

    @property
    def frame(self) -> np.ndarray:
        """A triangular square root of H⁻¹."""
        return self.near.axes @ self._root

    @property
    def padding(self) -> np.ndarray:
        """The part of H, in that frame, that stands in where only the prior has a hold."""
        return self._root.T @ self._padded[1] @ self._root

    @cached_property
    def _step(self) -> np.ndarray:
        """To the likelihood's own peak, in the frame. It has none where it is padded."""
        slopes = self.scores.sum(axis=0) @ self._root
        return slopes - matrix_power(self.padding, 1, highest=1) @ slopes

    @property
    def maximum(self) -> np.ndarray:
        """The parameters at that peak."""
        return self._mode + self.frame @ self._step

    @property
    def rise(self) -> float:
        """How much higher the likelihood is there."""
        return float(self._step @ self._step / 2)

    @property
    def whitened(self) -> tuple[np.ndarray, np.ndarray]:
        """The scores at that peak, and the Hessians, in the frame."""
        hessians = self._root.T @ self.hessians @ self._root
        # A scale's Hessians are too noisy to share the step out by. Their diagonals are not.
        shares = np.maximum(np.einsum("gii->gi", hessians)[:, : self.scale_count], 0)
        scores, count = self.scores @ self._root, self.scale_count
        scores[:, count:] -= hessians[:, count:, count:] @ self._step[count:]
        scores[:, :count] -= shares / np.maximum(shares.sum(axis=0), 1e-300) * self._step[:count]
        return scores, hessians

    @cached_property
    def averaged(self) -> _Averaged:
        """Integrate along each scale's axis in turn, with the coefficients normal given it."""
        near, count, size = self.near, self.scale_count, len(self.near.columns)
        root = np.linalg.cholesky(np.linalg.inv(self._padded[0] + self.prior_curvature))
        axes, others = near.axes @ root, near.axes[:, count:]
        offset, extra, added = np.zeros(size), np.zeros((size, size)), np.zeros((size, size))
        prior, padding = (x[count:, count:] for x in (self.prior_curvature, self._padded[1]))

        def height_and_covariance(move: np.ndarray) -> tuple[float, np.ndarray]:
            there = near.settled(move)
            curvature = near.marginal.derivatives(there, near.columns, others)[1] + padding
            height = near.terms(there).sum() + self.problem.log_prior(there.position)
            if not (np.isfinite(height) and np.isfinite(curvature).all()):
                return -np.inf, np.zeros((size, size))
            inverse = others @ matrix_power(curvature, -1, lowest=_LEAST_SHARE) @ others.T
            return height - np.linalg.slogdet(curvature + prior)[1] / 2, inverse

        middle = height_and_covariance(np.zeros(size))
        slopes = self.scores.sum(axis=0) + self.prior_slopes  # what is left of the way to the mode
        for k in range(count):
            if 2 * (size + 3) * axes[k, k] ** 2 < 0.01:  # about what it would add to a variance
                continue
            nodes = {0.0: middle}
            for sign in 1, -1:
                for z in sign * 1.25 * np.arange(1, 9):
                    nodes[z] = height_and_covariance(z * root[:, k])
                    if nodes[z][0] < middle[0] - 6:
                        break
            heights, covariances = map(np.array, zip(*nodes.values(), strict=True))
            weights, places = special.softmax(heights), np.array(list(nodes))
            if abs(mean := weights @ places) > 2:
                raise ValueError(_NO_PEAK)
            offset += (mean - root[:, k] @ slopes) * axes[:, k]
            extra += (weights @ (places - mean) ** 2 - 1) * np.outer(axes[:, k], axes[:, k])
            added += np.tensordot(weights, covariances, 1) - middle[1]
        # What only the prior holds has no width of its own to average.
        own = np.eye(size) - matrix_power(self.padding, 1, highest=1)
        whiten = own @ np.linalg.inv(self.frame)
        inflation = matrix_power(np.eye(size) + whiten @ added @ whiten.T, 1, lowest=0.5)
        return _Averaged(offset, self.frame @ inflation @ self.frame.T, extra)

    def posterior(
        self, sampled: "_Peak", centre: np.ndarray, stretch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give the mean and covariance when the `sampled` likelihood is stretched about `centre`."""
        plain, whiten = sampled.averaged, np.linalg.inv(self.near.axes)
        root = whiten @ stretch
        precision = np.linalg.inv(root @ plain.covariance @ root.T)
        covariance = np.linalg.inv(precision + self.prior_curvature)
        peak = whiten @ (centre - self._mode)
        mean = covariance @ (precision @ peak + self.prior_slopes) + root @ plain.offset
        covariance = self.near.axes @ covariance @ self.near.axes.T
        return self._mode + self.near.axes @ mean, covariance + stretch @ plain.extra @ stretch.T

    def shrunk(self, covariance: np.ndarray) -> np.ndarray:
        """Give what a part of the likelihood's covariance comes to, under the prior."""
        axes, padded = self.near.axes, self._padded[0]
        pull = axes @ np.linalg.solve(padded + self.prior_curvature, padded) @ np.linalg.inv(axes)
        return (pull @ covariance + covariance @ pull.T) / 2

    @property
    def _mode(self) -> np.ndarray:
        return self.near.centre.position[self.near.columns]


@dataclass
class _Laplace:
    """The marginal posterior by Laplace's approximation, as a surface for the optimiser."""

    problem: EffectsProblem
    near: Neighbourhood  # of the highest point so far, from which the effects are predicted
    highest: float = -np.inf

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda point: self._height(self.at(point)), -1, points)

    def at(self, point: np.ndarray) -> Conditional:
        near = self.near
        return near.settled(np.linalg.solve(near.axes, point - near.centre.position[near.columns]))

    def with_gradient(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        marginal, columns, axes = self.near.marginal, self.near.columns, self.near.axes
        if not np.isfinite(height := self._height(centre := self.at(point))):
            return -np.inf, np.zeros(len(point))
        near, origin = Neighbourhood.of(marginal, centre, columns, axes), np.zeros(len(point))
        slopes = slopes_along(
            lambda move: np.array(self._height(near.moved(move))),
            origin,
            np.eye(len(point)),
            min(marginal.span, 0.5),
        )
        if height > self.highest:
            self.near, self.highest = near, height
        return height, np.linalg.solve(axes.T, slopes)

    def _height(self, near: Conditional) -> float:
        terms = self.near.marginal.terms(near, by_quadrature=False)
        return terms.sum() + self.problem.log_prior(near.position)


def _start(problem: EffectsProblem) -> np.ndarray:
    """Hold the effects tight at first. Under a wide prior they can run to a false mode."""
    joint, marginal, point = problem.joint, problem.target, problem.point

    def fit_at(position: np.ndarray) -> float:
        terms = weighted(joint.terms(marginal.mode(position).position), marginal.weights)
        return np.nan_to_num(terms[joint.units].sum(), nan=np.inf, neginf=np.inf)

    for name in problem.roles.spreads:
        if getattr(joint.flat.parts.transforms[name], "name", None) == "log":
            move = 2.0 * np.isin(np.arange(len(point)), joint.flat.spans[name])
            point = min(point - move, point + move, key=fit_at)  # it may be an sd or a precision
    return point


def _climbed(
    problem: EffectsProblem, marginal: Marginal, columns: np.ndarray, count: int, start: np.ndarray
) -> tuple[Conditional, np.ndarray]:
    """Give a point near the mode, and triangular axes of about one error each."""
    centre, weights = marginal.mode(start), marginal.weights + problem.prior_weights

    def joint_density(points: np.ndarray) -> np.ndarray:
        positions = np.tile(centre.position, (len(points), 1))
        positions[:, columns] = points
        return np.array(
            [problem.joint.terms(x)[weights > 0] @ weights[weights > 0] for x in positions]
        )

    for _ in range(_MAX_ROUNDS):
        point = centre.position[columns]
        lengths = step_lengths(joint_density, point, np.eye(len(columns)), fall=0.5)
        lengths[:count] = np.minimum(lengths[:count], 0.5)
        near = Neighbourhood.of(marginal, centre, columns, np.diag(lengths))
        prior = problem.prior_derivatives(centre.position, columns, near.axes)[1]
        # The scales keep their lengths, since the joint density says little of their marginal.
        root = inverse_root(np.nan_to_num(near.curvature + prior)[count:, count:])
        turn = linalg.block_diag(np.eye(count), root)
        near = replace(near, axes=near.axes @ turn, regression=near.regression @ turn)
        surface = _Laplace(problem, near)
        top = bfgs(surface, point, near.axes, 1e-3)
        centre = surface.at(top.position)
        if np.linalg.norm(np.linalg.solve(top.frame, top.position - point)) < 3:
            break
    return centre, near.axes


def _is_apart(peak: _Peak) -> np.ndarray:
    """Flag the scales that hardly trade off with the coefficients, as σ does not."""
    covariance, count = peak.frame @ peak.frame.T, peak.scale_count
    cross = covariance[count:, :count]
    explained = (cross * np.linalg.solve(covariance[count:, count:], cross)).sum(axis=0)
    return np.append(explained < np.diag(covariance)[:count] / 4, np.zeros(len(cross), bool))


def _lowest_ratios(peak: _Peak, found: Estimate, is_spread: np.ndarray) -> np.ndarray:
    """Give the least share of its plain variance that each parameter is to keep."""
    frame, lowest = peak.frame, np.zeros(len(is_spread))
    directions = frame / np.linalg.norm(frame, axis=1, keepdims=True)
    ratios = ((directions @ found.matrix) * directions).sum(axis=1)
    for k in np.flatnonzero(ratios < 1):
        # Where the likelihood levels off, all scores are near 0, which is no sign of precision.
        if not peak.near.has_peak(np.linalg.solve(peak.near.axes, frame @ directions[k])):
            lowest[k] = 1
        elif is_spread[k]:
            lowest[k] = lowest_ratio(ratios[k], found.raw.count)
    return np.where(is_spread & (ratios >= 1), 1, lowest)


def _raised(wanted: np.ndarray, plain: np.ndarray, lowest: np.ndarray) -> np.ndarray:
    """Raise each variance to its `lowest` share of the plain one, along its own regression."""
    for k in np.flatnonzero(lowest):
        missing = max(lowest[k] - wanted[k, k] / plain[k, k], 0)
        wanted = wanted + missing * np.outer(plain[k], plain[k]) / plain[k, k]
    return wanted


def _blockwise_stretch(plain: np.ndarray, wanted: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Give K, with K plain Kᵀ = wanted within each part, and no entry between parts."""
    stretch = np.zeros(plain.shape)
    for part in np.unique(parts):
        block = np.ix_(parts == part, parts == part)
        root = np.linalg.cholesky(plain[block])
        whiten = np.linalg.inv(root)
        ratios = whiten @ wanted[block] @ whiten.T
        stretch[block] = root @ matrix_power(ratios, 0.5, lowest=1e-3) @ whiten
    return stretch
