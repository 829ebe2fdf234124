"""The coordinates in which NUTS samples a `SuperCompositeEvidence`.

The density is a sum over hypotheses. Sampled in ψ itself, it has a separate mode for each
hypothesis that pulls ψ its own way, and NUTS is trapped in one. So NUTS samples one vector u, and
each side s reads its own

    ψ_s = centre_s + factor_s · u

in unconstrained space, with the Jacobian |factor_s| in its density. This is a change of variables
in each integral, so any such maps give the exact answer. `fit_maps` takes them from a normal
approximation to each side's posterior. All the posteriors of u are then close to a standard normal,
and the chains cross freely between hypotheses.

`WhitenedRV` is the PyMC variable for u, and `QuantileRV` the one from which θ is read. With a θ for
each replicate, ψ keeps its own variables, and `starting_at` and `Rescaled` set their start and
their units.
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from scipy import stats

from pymc_composite._density import Density, Mode, Sampling, find_mode, fit_normal, sample
from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.upstream import register_logprob, register_support_point
from pymc_composite.hypotheses.problem import naming_hypothesis
from pymc_composite.hypotheses.weighted import WeightedSubModel, compile_weighted

# Distances between two mapped posteriors, in standard deviations. Beyond the first they are fitted
# again to pilot draws, and beyond the second the user is warned that chains may not cross.
_WORTH_REFITTING, MAX_DISTANCE = 1.5, 3.0
# A hypothesis this far below the best, in logs, cannot sway the probabilities.
_OUT_OF_CONTENTION = 20
_PILOT = Sampling(draws=500, tune=200, chains=2, seed=0)
# Where in a standard normal's tail the prior draws of θ are placed. See `QuantileRV`.
_PRIOR_DRAW_OFFSET = 1000.0


@dataclass(frozen=True)
class NormalFit:
    """A normal approximation to the posterior of one side.

    Its coordinates are any variables of the enclosing model, and then ψ. `factor` is the lower
    Cholesky factor of its covariance.
    """

    density: Density
    mode: Mode
    mean: np.ndarray
    factor: np.ndarray
    points: np.ndarray  # typical positions
    sampled: bool  # whether they come from NUTS, and not from the normal at the mode

    @classmethod
    def of(cls, density: Density) -> Self | None:
        """Fit at the mode if that is regular, or else to draws. None means impossible data."""
        try:
            mode = find_mode(density, np.random.default_rng(0), pairs=2)
        except ValueError:
            if density(density.start) == -np.inf:
                return None
            raise
        offsets = np.random.default_rng(0).standard_normal((200, density.size)) @ mode.factor.T
        fit = cls(density, mode, mode.position, mode.factor, mode.position + offsets, False)
        return fit if mode.regular else fit.resampled()

    def resampled(self) -> Self:
        """Fit to a pilot run of NUTS."""
        if self.sampled:
            return self
        points = sample(self.density, _PILOT, self.mode).rows
        basis = self.mode.factor if self.mode.regular else np.eye(self.density.size)
        return type(self)(self.density, self.mode, *fit_normal(points, basis), points[::5], True)

    @property
    def log_mass(self) -> float:
        """A rough log integral, up to a constant that depends only on the dimension."""
        return np.quantile(self.density(self.points), 0.5, method="nearest") + _log_det(self.factor)

    def map_given(self, outside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Compute the centre and factor of ψ, conditional on these values of outer variables."""
        k = len(outside)
        z = np.linalg.solve(self.factor[:k, :k], outside - self.mean[:k])
        return self.mean[k:] + self.factor[k:, :k] @ z, self.factor[k:, k:]


@dataclass(frozen=True)
class AffineMaps:
    """The centre and the lower triangular factor that map u to ψ, for each side."""

    centres: np.ndarray
    factors: np.ndarray
    # For each side that could sway the probabilities, how far its mapped posterior lies from that
    # of the side it is compared with. It is infinite if either has several modes.
    distances: dict[int, float]

    @property
    def log_volumes(self) -> np.ndarray:
        """The log Jacobian of each map."""
        return _log_det(self.factors)


def fit_maps(
    sides: Sequence[WeightedSubModel],
    labels: Sequence,
    partners: dict[int, int] | None,
    size: int,
    report: Report,
) -> AffineMaps:
    """Fit a map for the last `size` coordinates of each side, which are those of ψ.

    With a weight matrix, `partners` maps the index of each numerator to that of its denominator.
    With a vector it is None, and each side is compared with the most probable one.
    """
    with np.errstate(all="ignore"):
        fits = _fit_all(sides, labels, report)
        masses = np.array([-np.inf if fit is None else fit.log_mass for fit in fits])
        if (
            not np.isfinite(masses).any()
            or np.isneginf(masses[list((partners or {}).values())]).any()
        ):
            raise ValueError(
                "The data are impossible under the null at every value of ψ that was tried. Check "
                "the clues, give `initvals`, or choose a `null` that allows the data."
            )
        best = int(masses.argmax())
        possible = {i: fit for i, fit in enumerate(fits) if fit is not None}
        outside = possible[best].mean[: len(possible[best].mean) - size]
        distances = {}
        for i, j in _pairs_in_contention(masses, partners).items():
            if _distance(possible[i], possible[j], outside) > _WORTH_REFITTING:
                report("Pilot runs", i / len(sides))
                possible[i], possible[j] = possible[i].resampled(), possible[j].resampled()
            several = any(possible[k].mode.rival is not None for k in (i, j))
            distances[i] = np.inf if several else _distance(possible[i], possible[j], outside)
    maps = [possible.get(i, possible[best]).map_given(outside) for i in range(len(sides))]
    return AffineMaps(np.array([m[0] for m in maps]), np.array([m[1] for m in maps]), distances)


def _fit_all(
    sides: Sequence[WeightedSubModel], labels: Sequence, report: Report
) -> list[NormalFit | None]:
    fits = []
    for i, (side, (program, arguments)) in enumerate(
        zip(sides, compile_weighted(sides), strict=True)
    ):
        report("Fitting", i / len(sides))
        with naming_hypothesis(labels[i]):
            fits.append(NormalFit.of(program.density(side.start, arguments, searches=len(sides))))
    return fits


def _pairs_in_contention(masses: np.ndarray, partners: dict[int, int] | None) -> dict[int, int]:
    """Pair the sides between which chains must cross, leaving out improbable hypotheses."""
    if partners is None:
        best = int(masses.argmax())
        close = np.flatnonzero(masses > masses[best] - _OUT_OF_CONTENTION)
        return {int(i): best for i in close if i != best}
    odds = {i: masses[i] - masses[j] for i, j in partners.items()}
    floor = max(0, *odds.values()) - _OUT_OF_CONTENTION
    close_pairs = {i: j for i, j in partners.items() if odds[i] > floor}
    return close_pairs if len(close_pairs) + (floor < 0) > 1 else {}


def _distance(one: NormalFit, other: NormalFit, outside: np.ndarray) -> float:
    """Measure how far apart two posteriors of u lie, in standard deviations.

    For two unit normals whose means are d apart, the log ratio of their densities has standard
    deviation d under either, and its means under the two differ by d². This estimates d in both
    ways, from robust statistics of the actual log ratio, and returns the larger.
    """
    k, ratios = len(outside), []
    for source, target in (one, other), (other, one):
        (centre, factor), (new_centre, new_factor) = (
            f.map_given(outside) for f in (source, target)
        )
        moved = source.points.copy()
        moved[:, k:] = (
            new_centre + np.linalg.solve(factor, (moved[:, k:] - centre).T).T @ new_factor.T
        )
        here = source.density(source.points)
        fall = np.nan_to_num(here - target.density(moved), nan=1e100, posinf=1e100)
        ratios.append(fall[np.isfinite(here)] if np.isfinite(here).any() else fall)
    gap = abs(np.median(ratios[0]) + np.median(ratios[1]))
    return float(max(np.sqrt(gap), *(stats.iqr(r, scale="normal") for r in ratios)))


def _log_det(factors: np.ndarray) -> np.ndarray:
    return np.log(np.diagonal(factors, axis1=-2, axis2=-1)).sum(axis=-1)


class CoordinateRV(SymbolicRandomVariable):
    """A free variable that NUTS samples in place of θ or ψ.

    Its forward draws are those of its input, and do not follow its log density. The flag
    `is_coordinate` tells the rest of the library so.
    """

    default_output = 0
    is_coordinate = True

    @classmethod
    def rv_op(cls, draws: pt.TensorVariable) -> pt.TensorVariable:
        """Build the variable, whose shape must be static."""
        inner = draws.type()
        return cls([inner], [inner.copy()], ndim_supp=0)(draws)


class WhitenedRV(CoordinateRV):
    """The vector u. Its log density is 0, since the observed variables hold the prior of ψ too."""

    _print_name = ("Whitened", "\\operatorname{Whitened}")


class QuantileRV(CoordinateRV):
    """A standard normal q, from which θ is read as the Φ(q) quantile of p(θ | u, data).

    That gives posterior draws of θ with no discrete sampler. A prior predictive draw must take θ
    from its prior instead. But PyMC computes a deterministic by one graph in both cases, from the
    free variables alone, so only their values can tell the two apart. A prior draw of q is
    therefore 1000 + θ, where the normal density is too small for a sampler ever to stay. Only this
    class and its log density know that encoding.

    Drawing q from θ's interval of the posterior would need no encoding. It fails for a hypothesis
    whose posterior probability is below rounding error, as is common.
    """

    _print_name = ("Quantile", "\\operatorname{Quantile}")

    @classmethod
    def from_prior(cls, log_prior: pt.TensorVariable) -> pt.TensorVariable:
        """Build the variable, whose forward draws encode a draw of θ from `log_prior`."""
        theta = pm.Categorical.dist(logit_p=log_prior)
        return cls.rv_op(_PRIOR_DRAW_OFFSET + theta.astype("float64"))

    @staticmethod
    def decode(value: pt.TensorVariable, count: int) -> tuple[pt.TensorVariable, pt.TensorVariable]:
        """Tell whether `value` is a prior draw and, if so, of which of `count` hypotheses."""
        theta = pt.clip(value - _PRIOR_DRAW_OFFSET, 0, count - 1).astype("int64")
        return value >= _PRIOR_DRAW_OFFSET, theta


@register_logprob(WhitenedRV)
def _whitened_logprob(op: Any, values: Any, *inputs: Any, **kwargs: Any) -> Any:
    return pt.zeros_like(values[0])


@register_logprob(QuantileRV)
def _quantile_logprob(op: Any, values: Any, *inputs: Any, **kwargs: Any) -> Any:
    message = "A `SuperCompositeEvidence` cannot be sampled from its prior, as by SMC. Use NUTS."
    (value,) = values
    # SMC starts from prior draws. A diverging NUTS step can land as far out, but not on a whole
    # number, unless it is so large that every float is one.
    is_prior_draw = (value >= _PRIOR_DRAW_OFFSET) & pt.eq(value, pt.floor(value)) & (value < 1e6)
    value = CheckAndRaise(ValueError, message)(value, ~is_prior_draw)
    return -(value**2 + np.log(2 * np.pi)) / 2


@register_support_point(CoordinateRV)
def _coordinate_support_point(op: Any, rv: Any, *inputs: Any) -> Any:
    return pt.zeros(rv.type.shape)


def starting_at(rv: Variable, start: np.ndarray) -> Variable:
    """Copy a random variable, with `start` as the point at which samplers start it.

    PyMC's own means is `initval`, but a model that has one is refused by `pm.do`, `pm.observe` and
    `Model.copy`. Wrapping the variable in a `CustomDist` would hide its family, and the parameters
    that its transform reads. The only other source of a start is the support point, which PyMC
    looks up by the class of the op. So the copy's op is moved to a subclass that differs in nothing
    else.
    """
    op = copy.copy(rv.owner.op)
    op.__class__, op.start = _with_own_start(op.__class__), start
    node = rv.owner.clone()
    node.op = op
    return node.outputs[rv.index]


@functools.cache
def _with_own_start(family: type) -> type:
    """Subclass a family of ops, so that the support point is each op's `start`."""
    subclass = type(family.__name__, (family,), {})
    register_support_point(subclass)(lambda op, rv, *_: pt.constant(op.start.astype(rv.dtype)))
    return subclass


class Rescaled(Transform):
    """A variable's transform, or none, followed by a shift to `centre` and division by `scale`.

    Samplers jitter their start by up to 1 in transformed space. In these units that stays near the
    mode, and does not reach another one in which the classes are swapped.
    """

    def __init__(self, unscaled: Transform | None, centre: np.ndarray, scale: np.ndarray) -> None:
        self.unscaled, self.centre, self.scale = unscaled, centre, scale
        self.name = "rescaled" if unscaled is None else f"{unscaled.name}_rescaled"

    def forward(self, value: Any, *inputs: Any) -> Any:
        """Map natural values to the sampler's."""
        free = value if self.unscaled is None else self.unscaled.forward(value, *inputs)
        return (free - self.centre) / self.scale

    def backward(self, value: Any, *inputs: Any) -> Any:
        """Map the sampler's values to natural ones."""
        free = self.centre + self.scale * value
        return free if self.unscaled is None else self.unscaled.backward(free, *inputs)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """Compute the log Jacobian of `backward`."""
        if self.unscaled is None:
            return pt.zeros_like(value) + np.log(self.scale)
        terms = self.unscaled.log_jac_det(self.centre + self.scale * value, *inputs)
        return terms + np.log(self.scale).sum() / terms.size
