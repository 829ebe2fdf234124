"""A Gaussian copula as a random variable, whose log density is its pairwise likelihood.

A replicate, which is a row of a table or a group of long data, has the one term

    Σ_i log f(y_i) + Σ_pairs w log[f(y_i, y_j) / (f(y_i) f(y_j))].

The draws are joint: correlated normals z, and then each margin's quantile at Φ(z). Long data keep
their shape, so their variable has a value for each row but a term for each group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.pytensorf import normalize_rng_param
from pytensor.raise_op import CheckAndRaise

from pymc_composite._numerics.jit import compiled
from pymc_composite._pymc.kernel_op import KernelOp
from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite._pymc.upstream import register_resize
from pymc_composite.likelihoods.copula_terms import Ends, PairedValues, ends_of
from pymc_composite.likelihoods.margins.families import Margin, Parameters, by_margin
from pymc_composite.likelihoods.margins.formulas import normal_odds
from pymc_composite.likelihoods.margins.incomplete import ONLY_NUMBA
from pymc_composite.model.distributions import SitesRV
from pymc_composite.model.weighted import missing_terms


@dataclass(frozen=True, eq=False)
class CopulaDesign:
    """All that is fixed about a copula. Its sites are a table's columns, or long data's rows."""

    margins: tuple[Margin, ...]  # one for all sites, or one for each
    sites: int
    pairs: np.ndarray
    groups: np.ndarray | None  # for long data, that of each row
    is_level: bool  # whether all the rows of a table have the same parameters
    refusal: str | None  # why there are no joint draws, if there are none

    def __eq__(self, other: object) -> bool:
        names = (field.name for field in fields(self))
        return self is other or (
            isinstance(other, CopulaDesign)
            and all(np.array_equal(getattr(self, k), getattr(other, k)) for k in names)
        )

    def __hash__(self) -> int:
        return hash((self.sites, len(self.pairs)))


class CopulaRV(SitesRV):
    """The parameters are the correlations of the pairs and of all pairs, and then the margins'.

    Correlations have the shape (pair,) for long data, and (replicate, pair) for a table. Either
    axis may have length 1. The `labels` are the `CopulaDesign`.
    """

    name = "pairwise_copula"
    _print_name = ("Copula", "\\operatorname{Copula}")
    needs_whole_terms = False
    labels: CopulaDesign

    @classmethod
    def rv_op(cls, replicates: Any, *parameters: Any, labels: Any = None) -> pt.TensorVariable:
        """Build the variable."""
        outer = [normalize_rng_param(None), pt.as_tensor(replicates).astype("int64"), *parameters]
        inner = [x.type() for x in outer]
        outputs = _joint_draws(labels, *inner[:2], *inner[3:])
        op = cls(inner, outputs, ndim_supp=int(labels.groups is None), on_unused_input="ignore")
        op.labels = labels
        return op(*outer)

    def __eq__(self, other: Any) -> bool:
        # PyTensor compares only the graphs of the draws, which do not show the pairs.
        return super().__eq__(other) and self.labels == other.labels

    def __hash__(self) -> int:
        return super().__hash__()

    def logp(self, value: pt.TensorVariable, *parameters: Any) -> Any:  # type: ignore[override]
        """Compute the term of each replicate. Rows that are alike in all are scored once."""
        design, (corr, _, *own), places = self.labels, parameters, None
        if design.groups is None:
            value = pt.atleast_2d(value)
            if design.is_level and (data := fixed_value(value)) is not None:
                keys = np.where(np.isnan(data), np.inf, data)
                _, rows, places = np.unique(keys, axis=0, return_index=True, return_inverse=True)
                value = pt.constant(data[rows])
        paired = paired_values(design, value, own)
        weights, terms = paired.weights, paired.own_terms()
        parts = [(chosen, weights[chosen] * x) for chosen, x in paired.pair_terms(corr.T)]
        if design.groups is None:
            total = terms.sum(axis=0) + sum(x.sum(axis=0) for _, x in parts)
        else:
            total = pt.zeros(design.groups.max() + 1)[design.groups].inc(terms)
            for chosen, x in parts:
                total = total[design.groups[design.pairs[chosen, 0]]].inc(x)
        # An impossible value or parameter has no scores.
        total = pt.switch(pt.isnan(total), -np.inf, total)
        return total if places is None else total[places.ravel()]


@register_resize(CopulaRV)
def _resize_copula(op: CopulaRV, rv: Any, new_size: Any, expand: bool = False) -> Any:
    _, replicates, *parameters = rv.owner.inputs
    if expand and len(new_size):
        raise NotImplementedError("A copula takes no further axes. Give it more replicates.")
    if not expand and op.labels.groups is None:
        replicates = pt.as_tensor(new_size[0]).astype("int64")
    return op(normalize_rng_param(None), replicates, *parameters)


def paired_values(design: CopulaDesign, value: Any, parameters: Parameters) -> PairedValues:
    """Score the values under their margins. A gap takes a value that was observed."""
    data, gaps = fixed_value(value), missing_terms(value, 0)
    if gaps is None:
        gaps = np.zeros((1, design.sites)[-value.ndim :], dtype=bool)
    else:
        assert data is not None
        seen = np.ma.masked_array(data, gaps)
        value = pt.constant(np.where(gaps, np.ma.filled(seen.max(axis=0), seen.max()), data))
    if len(design.margins) == 1:
        kind, ends = ends_of(design.margins[0], value, parameters)
        kinds, ends = [kind] * design.sites, Ends(*(x.T for x in ends))
    else:
        each = enumerate(zip(design.margins, by_margin(design.margins, parameters), strict=True))
        found = [ends_of(margin, value[:, i], own) for i, (margin, own) in each]
        kinds = [kind for kind, _ in found]
        ends = Ends(*map(pt.stack, zip(*(ends for _, ends in found), strict=True)))
    return PairedValues(ends, np.array(kinds), design.pairs, np.ascontiguousarray(~gaps.T))


def all_pairs(groups: np.ndarray) -> np.ndarray:
    """List the pairs of rows within each group in turn, as (0, 1), (0, 2), (1, 2), (0, 3), ..."""
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups)
    earlier = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    second = np.repeat(np.arange(len(groups)), earlier)
    first = second - (np.repeat(np.cumsum(earlier), earlier) - np.arange(len(second)))
    return np.column_stack([order[first], order[second]])


def _joint_draws(design: CopulaDesign, rng: Any, replicates: Any, corr: Any, *rest: Any) -> list:
    """Draw from the copula, and return the generator's next state with the draws."""
    shape = (design.sites,) if design.groups is not None else (replicates, design.sites)
    rng, noise = pt.random.normal(size=shape, rng=rng, return_next_rng=True)
    if design.refusal:
        scores = CheckAndRaise(ValueError, design.refusal)(noise, pt.isnan(noise).any())
    elif design.groups is None:
        rows, size = pt.arange(replicates), design.sites * (design.sites - 1) // 2
        starts = pt.arange(replicates + 1) * design.sites
        offsets = rows * (0 if corr.broadcastable[0] else size)
        corr = pt.broadcast_to(corr, (1 if corr.broadcastable[0] else replicates, size)).ravel()
        places = pt.arange(noise.size), starts, offsets, rows
        scores = CorrelatedNormals()(noise.ravel(), corr, *places)
    else:
        order, sizes = np.argsort(design.groups, kind="stable"), np.bincount(design.groups)
        starts, offsets = (np.r_[0, np.cumsum(x)] for x in (sizes, sizes * (sizes - 1) // 2))
        corr = pt.broadcast_to(corr, (int(offsets[-1]),))
        scores = CorrelatedNormals()(noise, corr, order, starts, offsets[:-1], order[starts[:-1]])
    odds = normal_odds(scores.reshape(shape))
    if len(design.margins) == 1:
        draws = design.margins[0].quantile(odds, rest)
    else:
        each = enumerate(zip(design.margins, by_margin(design.margins, rest), strict=True))
        draws = pt.stack([margin.quantile(odds[:, i], own) for i, (margin, own) in each], axis=1)
    is_whole = all(margin.is_whole for margin in design.margins)
    return [rng, draws.reshape(shape).astype("int64" if is_whole else "float64")]


@compiled(error_model="numpy")
def _factorise(corr: np.ndarray, size: int, factor: np.ndarray) -> bool:
    """Write the Cholesky factor of a correlation matrix, and tell whether it has one."""
    for j in range(size):
        left = 1.0
        for i in range(j):
            total = corr[j * (j - 1) // 2 + i]
            for k in range(i):
                total -= factor[j, k] * factor[i, k]
            factor[j, i] = total / factor[i, i]
            left -= factor[j, i] ** 2
        if not left > 0:
            return False
        factor[j, j] = np.sqrt(left)
    return True


@compiled(error_model="numpy")
def _correlated_normals(
    noise: np.ndarray,
    corr: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    rows: np.ndarray,
) -> tuple[np.ndarray]:
    scores, factor = np.empty(len(noise)), np.empty((0, 0))
    factorised = (np.int64(-1), np.int64(-1))
    for g in range(len(offsets)):
        size = starts[g + 1] - starts[g]
        if size > len(factor):
            factor = np.empty((size, size))
        if factorised != (offsets[g], size) and not _factorise(corr[offsets[g] :], size, factor):
            raise ValueError(
                f"The correlations of the replicate that holds row {rows[g]} form no valid matrix, "
                "so a copula has no joint draws. Give `corr` a form or a prior that keeps it "
                "positive definite, as `pm.LKJCorr` does."
            )
        factorised = (np.int64(offsets[g]), np.int64(size))
        for j in range(size):
            total = 0.0
            for i in range(j + 1):
                total += factor[j, i] * noise[starts[g] + i]
            scores[order[starts[g] + j]] = total
    return (scores,)


class CorrelatedNormals(KernelOp):
    """Independent normals, turned into ones that are correlated within groups.

    The inputs are those normals; the correlations, in the order of `all_pairs`; the places of the
    results, group by group; where each group starts among those, and among the correlations; and a
    row of the data for each group, by which an error names it.
    """

    kernel = _correlated_normals

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shape of the normals."""
        return [inputs[0]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Refuse JAX, which could not report a matrix that is not valid."""
        raise NotImplementedError(ONLY_NUMBA)

    def __str__(self) -> str:
        return f"CorrelatedNormals. {ONLY_NUMBA}"  # JAX's own error ends with this
