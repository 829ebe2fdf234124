"""Compare each pair's own dependence with what a fitted pairwise model gives it.

Add a shift ε_k to the dependence of pair k, and hold all else at the estimate. The pair's own
dependence is where its score U_k in that shift is 0. Whether the model misses it is a score test of
ε_k = 0. The estimate was fitted to the same data, so unit g contributes

    u_gk + (∂U_k / ∂θ) H⁻¹ s_g

to U_k, where u_gk is its score in the shift and s_g that in the parameters. The fit's own estimator
of J turns those into a variance, so clusters, strata and bandwidths all carry over.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph.traversal import ancestors
from scipy import sparse, stats

from pymc_composite._data.labels import RowGroups, group_codes
from pymc_composite._density import Kernel, ModelParts, flatten, slopes_along
from pymc_composite._pymc.progress import Report, staged_progress
from pymc_composite._pymc.symbolic import substitute, unchecked
from pymc_composite.calibration.result import Godambe
from pymc_composite.calibration.sandwich import Analysis
from pymc_composite.calibration.units import Scores
from pymc_composite.errors import listing
from pymc_composite.likelihoods.copula_variable import CopulaRV
from pymc_composite.likelihoods.pair_dependence import Shifted, shifted_pairs
from pymc_composite.model.clue import Geometry
from pymc_composite.model.potential import geometry_of, groups_of
from pymc_composite.model.weighted import unweighted

_LEVEL = 0.05  # the chance that any pair of a right model is marked
_LONGEST_GROUP, _BINS = 30, 10
_SHIFT_STEP, _PARAMETER_STEP = 1e-4, 1e-2  # for differences; the latter is in errors
_FURTHEST_SHIFT, _HALVINGS = 6.4, 20
# A pair has a parameter of its own if the fit leaves its score so small a share of its variance.
_SATURATED = 1e-5
_CHUNK = 100  # of pairs, whose covariances are computed along with their variances


def check_pairs(
    fit: Godambe,
    *,
    by: Callable[[np.ndarray, np.ndarray], ArrayLike] | None = None,
    name: str | None = None,
    dependence: str | None = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """Find where the dependence of a fitted pairwise model misses that of the pairs themselves.

    Each pair is fitted by itself, with the margins held at the estimate. The errors allow for the
    fitted parameters, and for the clusters or other dependence that the fit was given.

    Parameters
    ----------
    fit : Godambe
        From `godambe`, of a model with a pairwise clue.
    by : callable, optional
        Takes two arrays of positions, of the first and second site of each pair, and returns a
        label for each pair, such as its lag. Pairs of one label are checked together. By default
        each pair of columns stands alone, and pairs of long data go by their places in their group.
        Those of a single field, or of groups of over 30 rows, go by tenths of their dependence.
    name : str, optional
        The clue, if the model has several with pairs.
    dependence : str, optional
        For `pairwise_clue` and `block_clues`: the name of a Deterministic that the density reads,
        with the dependence of each pair.
    progressbar : bool, default True
        Whether to show progress.

    Returns
    -------
    DataFrame
        For `plot_pairs`, with the worst first. ``alone`` and ``model`` are correlations or, for
        maxima, extremal coefficients. ``z`` is their ``difference`` in errors, by a score test, and
        ``se`` the error that it implies. ``p_value`` has Holm's adjustment for the number of rows,
        and ``misses`` says whether it is under 0.05.

    Examples
    --------
    Two of four columns are more alike than one correlation allows:

    >>> z = np.random.default_rng(0).normal(size=(300, 4)) @ np.linalg.cholesky(
    ...     [[1, 0.7, 0.2, 0.2], [0.7, 1, 0.2, 0.2], [0.2, 0.2, 1, 0.2], [0.2, 0.2, 0.2, 1]]
    ... ).T
    >>> with pm.Model():
    ...     corr, pairs = pm.Uniform("corr", -1, 1), pmc.site_pairs(4)
    ...     clue = pmc.pairwise_normal("z", z, mu=0, sigma=1, corr=corr, pairs=pairs)
    ...     _ = pmc.CompositePotential("pool", clue)
    ...     table = pmc.check_pairs(pmc.godambe(progressbar=False), progressbar=False)
    >>> table[["alone", "model", "misses"]].head(1).round(1)
    correlation   alone  model  misses
    first second
    0     1         0.7    0.3    True
    """
    analysis = _analysis_of(fit)
    cells = PairCells.of(analysis, _clue_named(analysis, name), dependence)
    at, no_shift = analysis.best.position, np.zeros(len(cells.geometry.groups))
    fitted, scores = cells.dependence(at, no_shift), cells.scores(at, no_shift)
    codes, labels = _classes(cells, fitted, by)

    def totals(position: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        return np.bincount(codes, cells.scores(position, shifts[codes]).sum(axis=0))

    with staged_progress(progressbar) as report, np.errstate(all="ignore"):
        report("Differentiating", 0.1)
        basis, level = analysis.best.basis, np.zeros(len(labels))
        slopes = slopes_along(lambda x: totals(x, level), at, basis, _PARAMETER_STEP)
        variances, df = _score_variances(analysis, cells.by_unit(scores, codes), slopes)
        shifts = _roots(lambda x: totals(at, x), len(labels), report)
        # Pairs without data have no score, and no part in a mean.
        counts = 1.0 * scores.any(axis=0)
        model, alone = (
            np.bincount(codes, counts * x) / np.bincount(codes, counts)
            for x in (fitted, cells.dependence(at, shifts[codes]))
        )
        z = np.sign(alone - model) * abs(totals(at, level)) / np.sqrt(variances)
        se = np.where(z == 0, 0, (alone - model) / z)
    columns = {"alone": alone, "model": model, "difference": alone - model, "se": se, "z": z}
    table = pd.DataFrame(columns, labels).rename_axis(columns=cells.measure).dropna(subset="model")
    table = table.sort_values("z", key=abs, ascending=False, kind="stable")
    holm = 2 * stats.t.sf(abs(table["z"]), df) * np.arange(len(table), 0, -1)
    table["p_value"] = np.maximum.accumulate(holm).clip(max=1)
    return table.assign(misses=table["p_value"] < _LEVEL)


@dataclass(frozen=True)
class PairCells:
    """One clue's terms as a function of the shifts. A *cell* is one pair in one replicate."""

    analysis: Analysis
    name: str
    geometry: Geometry
    groups: RowGroups | None
    measure: str
    shape: tuple[int, ...]  # of the shifts that `evaluate` takes
    is_copula: bool
    evaluate: Callable  # gives the cells' terms or, for a copula, their scores
    evaluate_dependence: Callable

    @classmethod
    def of(cls, analysis: Analysis, name: str, dependence: str | None) -> Self:
        """Rebuild the clue with shifts as an input."""
        model, parts = analysis.likelihood.model, analysis.likelihood.flat.parts
        geometry, groups = geometry_of(model, name), groups_of(model, name)
        assert geometry is not None
        dist = unweighted(parts.observed[name])[0]
        shape: tuple[int, ...] = (len(geometry.groups),)
        is_copula = isinstance(dist.owner.op, CopulaRV)
        # A copula sums its pairs, so only a shift for each cell can tell their scores apart.
        shape = (analysis.units.shapes[name][0], *shape) if is_copula and not groups else shape
        shift = pt.tensor("shift", shape=shape, dtype="float64")
        if dependence is not None:
            dist, moved = _shifted_by_name(parts, name, dependence, shift)
        elif (found := shifted_pairs(dist, shift)) is not None:
            moved = found
        else:
            raise ValueError(
                f"Clue {name!r} has a density of your own, whose dependence cannot be seen. Make "
                "it a `pm.Deterministic` with a value for each pair, and name that as `dependence`."
            )
        flat = flatten(parts.replaced({dist: moved.variable}), [shift], [np.zeros(shape)], None)
        natural = {rv: flat.natural[key] for key, rv in parts.free.items()}
        (terms,), measured = unchecked([flat.terms[name]]), substitute([moved.dependence], natural)
        output = pt.grad(rewrite_pregrad(terms.sum()), shift) if is_copula else terms
        functions = (Kernel([flat.position, shift], x).function() for x in ([output], measured))
        return cls(analysis, name, geometry, groups, moved.measure, shape, is_copula, *functions)

    def scores(self, position: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Differentiate each cell in its shift. The result has the shape (replicate, pair)."""
        if self.is_copula:
            return np.atleast_2d(self.evaluate(*self._arguments(position, shifts))[0])
        above, below = (
            self.evaluate(*self._arguments(position, shifts + step))[0]
            for step in (_SHIFT_STEP, -_SHIFT_STEP)
        )
        return (above - below) / (2 * _SHIFT_STEP)

    def dependence(self, position: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Measure each pair's dependence, as a mean over the replicates."""
        values = self.evaluate_dependence(*self._arguments(position, shifts))[0]
        return np.atleast_2d(values).mean(axis=0)

    def by_unit(self, scores: np.ndarray, codes: np.ndarray) -> sparse.csc_array:
        """Sum the cells' scores by the fit's units, and by the `codes` of the pairs."""
        units, (replicate, pair) = self.analysis.units, np.indices(scores.shape).reshape(2, -1)
        unit = replicate if units.are_replicates else pair
        if self.groups:
            unit = self.groups.codes[self.geometry.groups[pair, 0]]
        count = sum(units.counts.values())
        rows = units.split(np.arange(count))[self.name][unit]
        return sparse.csc_array((scores.ravel(), (rows, codes[pair])), (count, codes.max() + 1))

    def _arguments(self, position: np.ndarray, shifts: np.ndarray) -> list[np.ndarray]:
        likelihood, absorbed = self.analysis.likelihood, self.analysis.absorbed
        if absorbed:
            likelihood, position = absorbed.whole.likelihood, absorbed.embed(position)
        whole = likelihood.whole_start.copy()
        whole[likelihood.active] = position
        return [whole, np.broadcast_to(shifts, self.shape).copy()]


def _analysis_of(fit: Any) -> Analysis:
    if not isinstance(fit, Godambe) or fit._analysis is None:
        raise TypeError(
            "Give what `pmc.godambe(model)` returns. A pickled result leaves its model behind, and "
            "that of a model with random effects has no maximum to check."
        )
    if fit._analysis.dependence.estimator is None:
        raise ValueError(
            "The errors of the pairs need a declared dependence, and not `simulate`. Call "
            "`godambe` with `clusters`, `bandwidth` or `window`."
        )
    return fit._analysis


def _clue_named(analysis: Analysis, name: str | None) -> str:
    model = analysis.likelihood.model
    found = {key: geometry_of(model, key) for key in analysis.likelihood.flat.parts.observed}
    known = [key for key, x in found.items() if x is not None and x.groups.shape[1] == 2]
    if not known:
        raise ValueError("The model has no pairwise clue, such as `pmc.pairwise_copula` makes.")
    if name not in known and (name is not None or len(known) > 1):
        raise ValueError(f"Say which clue to check, with a `name` among {listing(known)}.")
    return name or known[0]


def _shifted_by_name(parts: ModelParts, clue: str, name: str, shift: Any) -> tuple[Any, Shifted]:
    """Shift a Deterministic of the user's, in units of its mean size."""
    variable, count = parts.deterministics.get(name), shift.type.shape[0]
    is_read = variable in set(ancestors([parts.observed[clue]]))
    if variable is None or not is_read or variable.ndim != 1 or variable.broadcastable[0]:
        raise ValueError(
            f"`dependence` must name a `pm.Deterministic` that clue {clue!r} reads, with a value "
            f"for each of its {count} pairs."
        )
    moved = variable + shift * abs(variable).mean()
    return variable, Shifted(moved, moved, name)


def _classes(cells: PairCells, fitted: np.ndarray, by: Any) -> tuple[np.ndarray, pd.Index]:
    """Give each pair the code of the row in which it is reported, and label those rows."""
    pairs, sites, groups = cells.geometry.groups, cells.geometry.labels, cells.groups
    if by is not None:
        labels = by(*pairs.T.copy()) if callable(by) else None
        if labels is None or np.shape(labels)[:1] != (len(pairs),):
            raise ValueError(
                f"`by` must be a function of two arrays of positions, that labels each of the "
                f"{len(pairs)} pairs, as `lambda i, j: abs(week[i] - week[j])` does."
            )
        return group_codes([labels], "The labels from `by`", combine=True)
    if groups and np.bincount(groups.codes).max() <= _LONGEST_GROUP:
        places = pd.Series(groups.codes).groupby(groups.codes).cumcount().to_numpy()
        pairs, sites = np.sort(places[pairs], axis=1), None
    elif groups or not cells.analysis.units.are_replicates:
        if np.ptp(fitted) < 1e-12:
            raise ValueError(
                "Each pair is seen once, and the model gives them all one dependence. Say which "
                "to check together, with `by`."
            )
        levels = fitted.round(6)
        if len(np.unique(levels)) > _BINS:
            levels = pd.qcut(fitted, _BINS, duplicates="drop")
        codes, bins = pd.factorize(levels, sort=True)
        return codes, pd.Index(bins, name="model's")
    ends = pairs.T if sites is None else [sites[end] for end in pairs.T]
    codes, labels = pd.MultiIndex.from_arrays(ends).factorize()
    return codes, labels.set_names(["first", "second"])


def _score_variances(
    analysis: Analysis, own: sparse.csc_array, slopes: np.ndarray
) -> tuple[np.ndarray, float]:
    """Estimate the variance of each total score, with inf if the fit leaves it none, and its df."""
    found, estimator = analysis.units.scores(analysis.best), analysis.dependence.estimator
    assert estimator is not None
    variances = []
    for start in range(0, own.shape[1], _CHUNK):
        plain = own[:, start : start + _CHUNK].toarray()
        adjusted = plain + found.slopes @ slopes[start : start + _CHUNK].T
        is_left = (adjusted**2).sum(axis=0) > _SATURATED * (plain**2).sum(axis=0)
        matrix = estimator(Scores(found.terms, adjusted)).matrix
        variances.append(np.where(is_left, np.diag(matrix), np.inf))
    return np.concatenate(variances), analysis.variability.df or np.inf


def _roots(scores: Callable[[np.ndarray], np.ndarray], count: int, report: Report) -> np.ndarray:
    """Find the nearest shift at which each score is 0: step uphill until past it, and then halve.

    A score that is not finite lies past the root, outside the range of the dependence.
    """
    way, near, far = np.sign(scores(np.zeros(count))), np.zeros(count), np.full(count, 0.05)
    while (is_short := (way * scores(way * far) > 0) & (far < _FURTHEST_SHIFT)).any():
        near, far = np.where(is_short, far, near), np.where(is_short, 2 * far, far)
    for done in range(_HALVINGS):
        report("Fitting each pair", 0.5 + 0.5 * done / _HALVINGS)
        middle = (near + far) / 2
        is_short = way * scores(way * middle) > 0
        near, far = np.where(is_short, middle, near), np.where(is_short, far, middle)
    return way * near
