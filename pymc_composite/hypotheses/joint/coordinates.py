"""How NUTS sees ψ: where it starts, and in what units it moves."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Variable
from pytensor.raise_op import CheckAndRaise
from scipy import stats

from pymc_composite._density import Density, Mode, Sampling, find_mode, fit_normal, sample
from pymc_composite._pymc.progress import Report
from pymc_composite._pymc.upstream import register_logprob, register_support_point
from pymc_composite.hypotheses.problem import under
from pymc_composite.hypotheses.weighted import WeightedSubModel, compile_sides

# Distances between two sides, in standard deviations.
_WORTH_REFITTING, MAX_DISTANCE = 1.5, 3.0
# A hypothesis this far below the best, in logs, cannot sway the probabilities.
_OUT_OF_CONTENTION = 20
_PILOT = Sampling(draws=500, tune=200, chains=2, seed=0)


@dataclass(frozen=True)
class NormalFit:
    """A normal fit to one side, over any outside variables and then ψ, with typical points."""

    density: Density
    mode: Mode
    mean: np.ndarray
    factor: np.ndarray
    points: np.ndarray
    sampled: bool

    @classmethod
    def of(cls, density: Density) -> Self | None:
        """Fit at the mode if that is regular, and else to draws. Give None if impossible."""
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
        """Give the centre and factor of ψ, with the outside variables held at these values."""
        k = len(outside)
        z = np.linalg.solve(self.factor[:k, :k], outside - self.mean[:k])
        return self.mean[k:] + self.factor[k:, :k] @ z, self.factor[k:, k:]


@dataclass(frozen=True)
class Maps:
    """A centre and a lower triangular factor for each side."""

    centres: np.ndarray
    factors: np.ndarray
    # How far each hypothesis in contention still lies from its rival: infinite for several modes.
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
) -> Maps:
    """Fit maps of the last `size` coordinates of each side.

    `partners` gives the denominator of each numerator. Without it, all sides share one ψ.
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
    return Maps(np.array([m[0] for m in maps]), np.array([m[1] for m in maps]), distances)


def _fit_all(
    sides: Sequence[WeightedSubModel], labels: Sequence, report: Report
) -> list[NormalFit | None]:
    fits = []
    for i, (side, (program, arguments)) in enumerate(zip(sides, compile_sides(sides), strict=True)):
        report("Fitting", i / len(sides))
        with under(labels[i]):
            fits.append(NormalFit.of(program.density(side.start, arguments, searches=len(sides))))
    return fits


def _pairs_in_contention(masses: np.ndarray, partners: dict[int, int] | None) -> dict[int, int]:
    if partners is None:
        best = int(masses.argmax())
        close = np.flatnonzero(masses > masses[best] - _OUT_OF_CONTENTION)
        return {int(i): best for i in close if i != best}
    odds = {i: masses[i] - masses[j] for i, j in partners.items()}
    floor = max(0, *odds.values()) - _OUT_OF_CONTENTION
    close_pairs = {i: j for i, j in partners.items() if odds[i] > floor}
    return close_pairs if len(close_pairs) + (floor < 0) > 1 else {}


def _distance(one: NormalFit, other: NormalFit, outside: np.ndarray) -> float:
    """Give the distance between two unit normals whose log ratio would behave as these sides' does.

    That log ratio has the distance as its spread, and its square as the gap between its means.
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


# Forward draws of θ's position travel this far out in a normal's tail, where no sampler goes.
FORWARD = 1000.0


class CoordinateRV(SymbolicRandomVariable):
    """What NUTS samples in place of θ or ψ. It draws as its input, which is not its density."""

    default_output = 0
    is_coordinate = True

    @classmethod
    def rv_op(cls, draws: pt.TensorVariable) -> pt.TensorVariable:
        """Build the variable, whose shape must be static."""
        inner = draws.type()
        return cls([inner], [inner.copy()], ndim_supp=0)(draws)


class WhitenedRV(CoordinateRV):
    """Stands for ψ. The observed variables hold all of its density."""

    _print_name = ("Whitened", "\\operatorname{Whitened}")


class QuantileRV(CoordinateRV):
    """A standard normal from which θ is read. NUTS moves that more easily than a uniform."""

    _print_name = ("Quantile", "\\operatorname{Quantile}")


@register_logprob(WhitenedRV)
def _whitened_logprob(op: Any, values: Any, *inputs: Any, **kwargs: Any) -> Any:
    return pt.zeros_like(values[0])


@register_logprob(QuantileRV)
def _quantile_logprob(op: Any, values: Any, *inputs: Any, **kwargs: Any) -> Any:
    message = "A `SuperCompositeEvidence` cannot be sampled from its prior, as by SMC. Use NUTS."
    is_forward = (values[0] >= FORWARD) & pt.eq(values[0], pt.floor(values[0])) & (values[0] < 1e6)
    return (
        -(CheckAndRaise(ValueError, message)(values[0], ~is_forward) ** 2 + np.log(2 * np.pi)) / 2
    )


@register_support_point(CoordinateRV)
def _coordinate_support_point(op: Any, rv: Any, *inputs: Any) -> Any:
    return pt.zeros(rv.type.shape)


def starting_at(rv: Variable, start: np.ndarray) -> Variable:
    """Give the same random variable, with `start` as its support point.

    An initial value would do the same, but `pm.do` refuses a model that has one.
    """
    op = copy.copy(rv.owner.op)
    op.__class__, op.start = _with_own_start(op.__class__), start
    node = rv.owner.clone()
    node.op = op
    return node.outputs[rv.index]


@functools.cache
def _with_own_start(family: type) -> type:
    subclass = type(family.__name__, (family,), {})
    register_support_point(subclass)(lambda op, rv, *_: pt.constant(op.start.astype(rv.dtype)))
    return subclass


class Rescaled(Transform):
    """Another transform, or none, in units in which the sampler's jitter stays near `centre`."""

    def __init__(self, unscaled: Transform | None, centre: np.ndarray, scale: np.ndarray) -> None:
        self.unscaled, self.centre, self.scale = unscaled, centre, scale
        self.name = "rescaled" if unscaled is None else f"{unscaled.name}_rescaled"

    def forward(self, value: Any, *inputs: Any) -> Any:
        """From natural values."""
        free = value if self.unscaled is None else self.unscaled.forward(value, *inputs)
        return (free - self.centre) / self.scale

    def backward(self, value: Any, *inputs: Any) -> Any:
        """To natural values."""
        free = self.centre + self.scale * value
        return free if self.unscaled is None else self.unscaled.backward(free, *inputs)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """Give the log Jacobian of `backward`."""
        if self.unscaled is None:
            return pt.zeros_like(value) + np.log(self.scale)
        terms = self.unscaled.log_jac_det(self.centre + self.scale * value, *inputs)
        return terms + np.log(self.scale).sum() / terms.size
