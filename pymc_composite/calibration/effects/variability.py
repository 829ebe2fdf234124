"""J from the scores and Hessians of a marginal likelihood, in a basis where H is the identity.

The first axes are those of the scales. A cluster's cross derivative between a scale and a
coefficient has a mean near 0 and much noise, so its leverage is taken without those. In a linear
mixed model, that gives the CR2 of Pustejovsky and Tipton (2018) for the coefficients.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_composite._data.labels import membership
from pymc_composite.calibration.dependence import Dependence, SmallSample
from pymc_composite.calibration.effects.matrices import matrix_power
from pymc_composite.calibration.leverage import POWERS, Leverage, t_ratio
from pymc_composite.calibration.variability import Variability

# A cluster with this share of a direction is alone in it; and the most that it gets of a scale's.
_ALONE, _MOST_OF_A_SCALE = 0.99, 0.75
_MOST_SQUARES = 2  # of the shares of a scale's H, which come to under 1 if none is negative


@dataclass(frozen=True)
class CorrectedJ:
    """J, apart from the directions that one cluster alone informs, which are `unchecked`."""

    matrix: np.ndarray
    widened: np.ndarray
    unchecked: np.ndarray
    # For each parameter's degrees of freedom: the leverage, and the map into its own basis.
    leverage: tuple[Leverage, np.ndarray] | None
    df: float  # of the design
    correction: str | None
    raw: Variability


def leverage_of(
    hessians: np.ndarray, scale_count: int, power: float = POWERS["CR2"]
) -> tuple[Leverage, np.ndarray]:
    """Give each cluster's leverage, and the projection on what single clusters decide."""
    values, axes = np.zeros(hessians.shape[:2]), np.zeros(hessians.shape)
    for part, most in (slice(scale_count), _MOST_OF_A_SCALE), (slice(scale_count, None), 1):
        own, axes[:, part, part] = np.linalg.eigh(hessians[:, part, part])
        values[:, part] = np.clip(own, 1e-9, most)
    alone = axes.mT[values > _ALONE]
    # Their scores are 0 whatever the gain. A share of a half leaves them 1 degree of freedom.
    values = np.where(values > _ALONE, 0.5, values)
    return Leverage.of_eigenvalues(values, axes, power), alone.T @ alone


@dataclass(frozen=True)
class Derivatives:
    """Those of each plain cluster or, under any other design, of each unit."""

    scores: np.ndarray
    hessians: np.ndarray
    weights: np.ndarray  # from a survey, with a mean of about 1
    scale_count: int
    contrasts: np.ndarray  # a row for each parameter

    def sandwich(self, dependence: Dependence, small_sample: SmallSample | None) -> CorrectedJ:
        """Correct for the fit and widen to t intervals, unless `small_sample` is True or False."""
        # Along a ridge, as between σ and an effect for each row, H is a sum of shares that cancel.
        scales = self.hessians[:, : self.scale_count, : self.scale_count]
        squares, axes = np.linalg.eigh(np.tensordot(scales, scales, ((0, 2), (0, 2))))
        ridges, lost = axes[:, squares > _MOST_SQUARES], np.zeros(self.hessians.shape[1:])
        if not ridges.size:
            return self._estimate(dependence, small_sample)
        lost[: self.scale_count, : self.scale_count] = ridges @ ridges.T
        kept = np.eye(len(lost)) - lost
        others = replace(
            self,
            scores=self.scores @ kept,
            hessians=kept @ self.hessians @ kept + lost / len(self.scores),
            contrasts=checked(self.contrasts, lost),
        )
        found = others._estimate(dependence, small_sample)
        return replace(found, unchecked=found.unchecked + lost)

    def _estimate(self, dependence: Dependence, small_sample: SmallSample | None) -> CorrectedJ:
        found, size = dependence.variability(self.scores), self.scores.shape[1]
        is_clustered, count = dependence.source == "clusters", found.count
        none = np.zeros((size, size))
        plain = CorrectedJ(found.matrix, found.matrix, none, None, np.inf, None, found)
        if isinstance(small_sample, bool) and not is_clustered:
            return plain
        if isinstance(small_sample, bool):
            matrix = found.matrix * (count / (count - 1) if small_sample else 1)
            alone = leverage_of(self.hessians, self.scale_count)[1]
            return replace(plain, matrix=matrix, widened=matrix, unchecked=alone)
        is_unweighted = np.allclose(self.weights[self.weights > 0], 1)
        if is_clustered and (is_unweighted or small_sample == "CR3"):
            correction = small_sample or "CR2"
            leverage, alone = leverage_of(self.hessians, self.scale_count, POWERS[correction])
            matrix = (scores := leverage.corrected(self.scores)).T @ scores
            widened = leverage.widened(matrix, checked(self.contrasts, alone))
            basis = leverage, np.eye(size)
            return CorrectedJ(matrix, widened, alone, basis, count - 1, correction, found)
        return self._by_expectation(dependence, found)

    def _by_expectation(self, dependence: Dependence, found: Variability) -> CorrectedJ:
        """Divide the design's sum of products by its expectation under the model.

        A unit of weight w and Hessian h has a score of variance wh, and those sum to V. Fitting
        takes from that score h times the estimate's error, whose variance is V.
        """
        size, weights = self.scores.shape[1], self.weights[:, None]
        is_scale = np.arange(size) < self.scale_count
        hessians = self.hessians * (is_scale[:, None] == is_scale)
        total = np.tensordot(self.weights, hessians, 1)
        root, whiten = (matrix_power(total, power, lowest=1e-3) for power in (0.5, -0.5))
        products, expected = dependence.products, root @ root
        for own, spread in zip(hessians.T, (hessians @ root).T, strict=True):
            both = products(own.T * (weights + 1)) - products(own.T * (weights - 1))
            expected = expected - both / 2 + products(spread.T)
        expected = whiten @ expected @ whiten
        if dependence.source == "Crossed":
            # The fit takes more from shocks that the model leaves out, as a second grouping's are,
            # than from its own noise. So correct twice over, as the jackknife does.
            expected = matrix_power(expected, 2)
        matrix, lost = over_expectation(whiten @ found.matrix @ whiten, expected)

        df, leverage = found.df or found.count - 1, None
        widened = t_ratio(df) ** 2 * matrix
        if dependence.codes is not None:
            # Unequal weights or sizes leave fewer degrees of freedom than the design counts.
            shares = (whiten @ hessians @ whiten).reshape(len(hessians), -1) * weights
            if dependence.source != "clusters":
                shares = membership(min(dependence.groupings(len(shares)), key=np.max)) @ shares
            leverage = leverage_of(shares.reshape(-1, size, size), self.scale_count)[0]
            widened = leverage.widened(matrix, checked(self.contrasts @ root, lost))
            widened = widened * (t_ratio(df) / t_ratio(found.count - 1)) ** 2
        matrix, widened, lost = (root @ x @ root for x in (matrix, widened, lost))
        basis = None if leverage is None else (leverage, root)
        return CorrectedJ(matrix, widened, lost, basis, df, None, found)


def checked(contrasts: np.ndarray, unchecked: np.ndarray) -> np.ndarray:
    """Give the contrasts that lie mostly outside the projection `unchecked`."""
    return contrasts[((contrasts @ unchecked) * contrasts).sum(1) < (contrasts**2).sum(1) / 2]


def over_expectation(products: np.ndarray, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give their ratio, and the projection on the directions where the fit leaves no residual."""
    values, axes = np.linalg.eigh(expected)
    lost = axes[:, values < 0.05]
    kept = np.eye(len(values)) - lost @ lost.T
    gain = kept @ matrix_power(expected, -0.5, lowest=0.05)
    return gain @ products @ gain.T, lost @ lost.T


def lowest_ratio(ratio: float, count: float) -> float:
    """Give the upper limit, at most 1, of a J over H from `count` scores that are squares.

    Such scores have a kurtosis of up to 15, and so the log of their variance has a variance of
    14 / count.
    """
    return min(1.0, ratio * np.exp(2 * np.sqrt(14 / count)))
