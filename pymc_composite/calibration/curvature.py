"""The maximum of the likelihood, its curvature H there, and each unit's share of that curvature.

A likelihood with kinks, such as a quantile's, has an exact Hessian that says nothing of its shape.
Its H is taken as the change of the gradient across the estimate's own sampling spread, and the two
are iterated until they agree. This is the idea of induced smoothing (Brown and Wang 2005).

The corrections in `leverage` need each unit's own curvature. The total Hessian at a maximum does
not depend on how the parameters are transformed, but a single unit's does: it gains that unit's
score times the transform's second derivative. That part sums to 0 over the units, and is only noise
to a measure of leverage. So each coordinate is differentiated along whichever path leaves less of
it: straight in unconstrained space, as for log σ or the logit of a probability, or straight on the
natural scale, as for a slope that its prior keeps positive.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.stats import special_ortho_group

from pymc_composite._density import FINE, Density, Maximum, bfgs, find_maximum, step_lengths
from pymc_composite.calibration.likelihood import Arguments, Likelihood
from pymc_composite.calibration.units import Units, Variability

# Across kinks: about how many directions H is measured along, and how often at the most.
_DIRECTIONS, _MAX_ROUNDS = 48, 25
# With a larger error in its log, a parameter is too near 0 to be treated on the log scale.
_MOST_ERROR_OF_A_LOG = 0.5

# Maps a maximum to a square root of the estimate's covariance in its basis, times the span.
type Spread = Callable[[Maximum], np.ndarray]


def span_for(count: float) -> float:
    """Choose the span of differences across kinks, in standard errors, for `count` scores.

    A fit sits on as many kinks as it has parameters, and a narrow span would take those for
    curvature. With more data a wider one has less noise, and still no bias to speak of.
    """
    return max(1.5, 0.6 * count**0.25)


def naive_spread(best: Maximum) -> np.ndarray:
    """Take the estimate's covariance to be H⁻¹, for use when J is not known."""
    return span_for(1) * np.eye(len(best.position))


@np.errstate(all="ignore")
def maximum_of(
    likelihood: Likelihood,
    arguments: Arguments = None,
    searches: float = 1,
    spread: Spread = naive_spread,
) -> tuple[Maximum, bool]:
    """Maximise the likelihood, and tell whether H had to be measured across kinks.

    The search may have failed, which the result's `fault` reports.
    """
    density = likelihood.density(arguments, searches)
    best = find_maximum(density)
    if (cancelled := cancelled_coordinates(likelihood, arguments)).any():
        return replace(best, shape="ridge", culprits=cancelled), False
    is_peak = best.shape == "peak"
    if not likelihood.may_have_kinks:
        return best, False
    # A peak may be far from quadratic, and yet smooth.
    moves = (best.basis @ spread(best)).T if is_peak else np.diag(1 + abs(best.position))
    around = best.position + np.vstack([0 * moves[0], moves, -moves])
    if not likelihood.has_kink_among(around, arguments):
        return best, False
    if is_peak and not hides_kinks(density, best, spread(best)):
        return best, False
    smoothed = across_kinks(density, best, spread)
    if smoothed is None and is_peak:
        return replace(best, shape="kink", converged=False), False
    return smoothed or best, smoothed is not None


def cancelled_coordinates(likelihood: Likelihood, arguments: Arguments) -> np.ndarray:
    """Flag what cancels between interacting rows, as an intercept does in a partial likelihood.

    Its gradient is not 0 but rounding error, which a search would take for the likelihood's shape.
    """
    start = likelihood.whole_start[likelihood.active]
    if not likelihood.interacting:
        return np.zeros(len(start), bool)
    point = start + np.random.default_rng(0).uniform(1e-3, 2e-3, len(start))

    def terms(position: np.ndarray) -> np.ndarray:
        return np.hstack([x.ravel() for x in likelihood.terms_at(position, arguments).values()])

    here = terms(point)
    return np.array([np.allclose(terms(x), here, 1e-9, 1e-10) for x in point + np.eye(len(point))])


def hides_kinks(density: Density, best: Maximum, spread: np.ndarray) -> bool:
    """Tell whether the likelihood falls faster than H predicts, even very near its maximum."""
    lengths = np.linalg.norm(spread, axis=1) / 2
    reach = np.array([1.0, 0.5])[:, None]
    moves = reach[..., None] * (best.basis * lengths).T
    falls = best.value - density(best.position + np.stack([moves, -moves])).mean(axis=0)
    far, near = 2 * falls / (reach * lengths) ** 2 - 1
    # What a smooth function has in excess shrinks with the square of the distance.
    return bool(((near > 0.05) & (near > far / 2) & (far < np.inf)).any())


@np.errstate(all="ignore")
def across_kinks(density: Density, best: Maximum, spread: Spread) -> Maximum | None:
    """Measure H across the spread that H implies, until they agree. Return None on failure."""
    size, rng = density.size, np.random.default_rng(0)
    turns = [
        special_ortho_group.rvs(size, random_state=rng) for _ in range(-_DIRECTIONS // size, 0)
    ]
    directions = np.vstack(turns) * size**0.5 if size > 1 else np.linspace(0.2, 1.7, 8)[:, None]
    basis = np.diag(step_lengths(density, best.position, np.eye(size), fall=0.5))
    best = replace(best, basis=basis, step=1e-3, converged=True, shape="peak")
    for done in range(_MAX_ROUNDS):
        top = bfgs(density, best.position, best.basis, FINE)
        best = replace(best, position=top.position, value=top.value)
        moves = directions @ (spread(best).T if done > 1 else np.eye(size))
        ends = [density.with_gradient(best.position + best.basis @ m) for m in [*moves, *-moves]]
        values, gradients = map(np.array, zip(*ends, strict=True))
        if not (np.isfinite(values).all() and np.isfinite(gradients).all()):
            return None
        changes = np.subtract(*np.split(gradients @ best.basis, 2)) / 2
        matrix = -np.linalg.lstsq(moves, changes)[0]
        curvatures, axes = np.linalg.eigh((matrix + matrix.T) / 2)
        best = replace(
            best, basis=best.basis @ (axes / np.sqrt(np.clip(curvatures, 0.01, None))) @ axes.T
        )
        if done > 1 and (abs(np.log(curvatures)) < 0.03 * (1 + done / 4)).all():
            return best if (values < best.value).all() else None
    return None


@dataclass(frozen=True)
class UnitCurvature:
    """Minus the second derivative of each unit's log-likelihood at the maximum, by differences.

    Directions are rows, in the basis of the maximum.
    """

    units: Units
    best: Maximum
    variability: Variability
    is_kinked: bool

    def along(self, directions: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each unit's curvature along each direction in turn."""
        steps, moves = self._moves(directions)
        differences = np.zeros_like(moves)
        if self.is_natural.any():
            differences = self._path_differences(moves) * self.is_natural
        for step, move, difference in zip(steps, moves, differences, strict=True):
            yield (self._second_differences(move) + self._slopes_along(difference)) / step**2

    @cached_property
    def slopes(self) -> np.ndarray:
        """The derivatives of each natural value along the unconstrained coordinates."""
        at = self.best.position
        return self.units.likelihood.natural_basis(at, np.eye(len(at)), self.units.arguments)

    @cached_property
    def is_natural(self) -> np.ndarray:
        """Flags for the coordinates that are differentiated on their natural scale."""
        return self._regressions < -1 / 2

    @cached_property
    def log_errors(self) -> np.ndarray:
        """The plain sandwich error of each coordinate that is a log, and 0 for the others."""
        basis = self.best.basis
        variances = ((basis @ self.variability.matrix) * basis).sum(axis=1)
        return np.sqrt(variances) * self.units.likelihood.is_positive

    @cached_property
    def is_scale(self) -> np.ndarray:
        """Flags for the logs of σ and its like, in a model that has other parameters too.

        A scale's score is a square less its mean, and its curvature a multiple of that square.
        """
        is_scale = self.units.likelihood.is_positive & (self._regressions > 1 / 2)
        return is_scale & (self.log_errors < _MOST_ERROR_OF_A_LOG) & (not is_scale.all())

    @cached_property
    def _regressions(self) -> np.ndarray:
        """Regress each coordinate's curvature on what the natural path would add to it.

        The slope is 2 for a normal's σ, 0 for a Poisson rate, and -1 for a positive coefficient.
        """
        _, moves = self._moves(np.linalg.inv(self.best.basis).T)
        found = np.zeros(len(moves))
        for k, (move, difference) in enumerate(
            zip(moves, self._path_differences(moves), strict=True)
        ):
            # Where a transform is straight, only rounding is left.
            if abs(difference[k]) > 1e-7 * abs(move[k]) + 1e-13 * abs(self.best.position[k]):
                added = self._slopes_along(difference * (np.arange(len(moves)) == k))
                found[k] = (
                    self._second_differences(move) @ added / (added @ added) if added.any() else 0
                )
        return found

    def _moves(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Choose the multiple of each direction to step by, and the move that this makes."""
        lengths = np.linalg.norm(directions, axis=1)
        steps = 10 * self.best.differences[2] / lengths
        if self.is_kinked:  # so far that each cluster has several kinks within reach
            variances = ((directions @ self.variability.matrix) * directions).sum(axis=1)
            steps = 2 * span_for(self.variability.count) * np.sqrt(variances) / lengths**2
        return steps, steps[:, None] * directions @ self.best.basis.T

    def _path_differences(self, moves: np.ndarray) -> np.ndarray:
        """Find how far a straight path on the natural scale departs from each unconstrained move.

        That is the second difference of the natural values, mapped back to unconstrained space.
        """
        at = self.best.position
        ends = np.vstack([at, at + moves, at - moves])
        values = self.units.likelihood.natural(ends, self.units.arguments)
        forward, back = np.split(values[1:] - values[0], 2)
        return (forward + back) @ self._inverse_slopes.T

    def _second_differences(self, move: np.ndarray) -> np.ndarray:
        """Compute 2 l(û) - l(û + move) - l(û - move) for each unit, at the maximum û."""
        at, top = self.best.position, self.units.scores(self.best).terms
        return 2 * top - self.units.terms(at + move) - self.units.terms(at - move)

    def _slopes_along(self, move: np.ndarray) -> np.ndarray:
        """Multiply each unit's score by an unconstrained move."""
        slopes = self.units.scores(self.best).slopes
        return slopes @ (self._whiten @ move) if move.any() else np.zeros(len(slopes))

    @cached_property
    def _whiten(self) -> np.ndarray:
        return np.linalg.inv(self.best.basis)

    @cached_property
    def _inverse_slopes(self) -> np.ndarray:
        lengths = np.linalg.norm(self.slopes, axis=0)
        return np.linalg.pinv(self.slopes / lengths) / lengths[:, None]
