"""Dependence for any outcome: PyMC's distributions as margins, joined by a Gaussian copula.

The joint probability of m discrete values under a copula is an integral in m dimensions. Each pair
needs only two, so the likelihood here takes each margin once and the dependence from pairs:

    l = Σ_i log f(y_i) + Σ_pairs w log[f(y_i, y_j) / (f(y_i) f(y_j))].

This module reads and checks the data and their margins, and `copula_pairs.py` the groups, the pairs
and their correlations. `copula_variable.py` has the likelihood and the draws.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pymc_composite._data.labels import axis_labels, label_order
from pymc_composite._data.tables import as_pandas
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    substitute,
    unchecked,
    values_near_start,
)
from pymc_composite._pymc.types import TensorLike
from pymc_composite.errors import listing
from pymc_composite.likelihoods.copula_pairs import Pairing, read_groups
from pymc_composite.likelihoods.copula_variable import CopulaDesign, CopulaRV
from pymc_composite.likelihoods.margins.families import Margin, Parameters, read_margin
from pymc_composite.likelihoods.observations import Field
from pymc_composite.likelihoods.ordinal import as_codes
from pymc_composite.model.binding import drop_missing_conditions
from pymc_composite.model.clue import Clue, Geometry


def pairwise_copula(
    name: str,
    observed: TensorLike,
    *,
    margins: Variable | Sequence[Variable] | Mapping[Hashable, Variable],
    corr: TensorLike | Callable[[np.ndarray, np.ndarray], TensorLike],
    groups: Iterable[Hashable] | None = None,
    pairs: ArrayLike | None = None,
) -> Clue:
    """Make one clue of dependent outcomes of any kind, which a Gaussian copula joins.

    Each margin keeps its meaning, so its coefficients are those of the population, as in GEE. The
    likelihood counts each margin once, and takes the dependence from pairs. With ``corr=0`` it is
    the plain likelihood. Forward draws are joint, and have the shape of `observed`.

    The replicates are the groups, or the rows of a table. So `calibrate` and `godambe` need no
    `clusters`, and `loo` leaves out a whole one at a time.

    Parameters
    ----------
    name : str
        The clue's name.
    observed : array_like, Series, DataFrame or pm.Data
        Long, of shape (row,), with `groups`. Or a table of shape (replicate, column). Ordered
        categoricals count from 0. A missing value is left out, with the pairs that it is in.
    margins : TensorVariable, or a list or mapping of them
        An unnamed distribution with a `logcdf`, which broadcasts to `observed`. For a table, it may
        be one for each column, in order or by name. Each may be continuous, discrete, ordinal,
        zero-inflated, a hurdle, a mixture, censored or truncated.
    corr : tensor_like or callable
        The correlations of the values' normal scores. It is one number for all pairs, a matrix over
        a table's columns, or a function. That takes two arrays of positions, of rows if the data
        are long and otherwise of columns, and returns the correlation of each pair. For a table, a
        matrix or a function's result may have a first axis of replicates.
    groups : array_like or Series, optional
        For long data, a label for each row. Rows of different groups are independent. The groups
        may differ in size, their rows may come in any order, and they are listed in sorted order.
    pairs : array_like, optional
        Of shape (pair, 2): the rows, or the columns, to pair. The default is all the pairs in each
        group, which takes at most 2,000 values in one and 20 million pairs in all.

    Returns
    -------
    Clue

    Notes
    -----
    In a group of m observed values each pair has the weight 1 / (m - 1). With `pairs`, it has 1
    over the larger of its two values' numbers of partners.

    Examples
    --------
    Counts from three children, more alike in weeks that are close:

    >>> child, week = np.array([[0, 0, 0, 1, 1, 2], [1, 2, 4, 1, 3, 2]])
    >>> with pm.Model():
    ...     rho, margin = pm.Beta("rho", 2, 2), pm.Poisson.dist(pm.LogNormal("rate"))
    ...     corr = lambda i, j: rho ** abs(week[i] - week[j])
    ...     pmc.pairwise_copula("y", [2, 3, 1, 0, 0, 5], margins=margin, corr=corr, groups=child)
    Clue('y', clues=1, replicates=3)

    A measurement and a yes or no, for four people:

    >>> table = [[2.9, 0], [3.4, 0], [2.1, 1], [3.0, None]]
    >>> with pm.Model():
    ...     margins = [pm.Normal.dist(pm.Normal("mu", 3)), pm.Bernoulli.dist(pm.Uniform("p"))]
    ...     pmc.pairwise_copula("z", table, margins=margins, corr=pm.Uniform("corr", -1, 1))
    Clue('z', clues=1, replicates=4)
    """
    observed, categories = _with_codes(name, observed)
    field = Field.read(name, observed)
    is_long = len(field.labels) == 1
    if is_long != (groups is not None):
        raise ValueError(
            f"Clue {name!r} takes long data, of shape (row,), with the `groups` of the rows; or a "
            "table of shape (replicate, column), with no `groups`. If a table's rows depend on "
            "each other, say so with `calibrate(clusters=...)`."
        )
    dists, field = _read_margins(field, margins)
    families, parameters = _families_of(field, dists, categories)
    is_level = not any(_varies_by_row(dist, len(dists) == 1 and not is_long) for dist in dists)
    found = read_groups(field, groups, is_level and not callable(corr)) if is_long else None
    pairing = Pairing.read(field, found, pairs)
    *correlations, refusal = pairing.correlations(corr)
    _check_values(field, families, parameters)

    is_level = is_level and not is_long and correlations[0].broadcastable[0]
    codes = None if found is None else found.codes
    design = CopulaDesign(tuple(families), field.shape[1], pairing.pairs, codes, is_level, refusal)
    flat = [x for own in parameters for x in own]
    dist = CopulaRV.rv_op(field.shape[0], *correlations, *flat, labels=design)
    if found is None:
        clue = Clue(name, dist, observed)
        if isinstance(field.values, np.ndarray):
            clue.observed = field.values
    else:
        clue = Clue(name, dist, field.values[0])
        clue.labels, clue.groups = field.labels, found
    clue.geometry = Geometry(pairing.pairs, field.shape[1], None, field.site_order)
    return clue


def _with_codes(name: str, observed: Any) -> tuple[Any, dict[int, pd.Index]]:
    """Replace ordered categories by their codes, in a table or in one column."""
    column = as_pandas(observed)
    if not isinstance(getattr(column, "dtype", None), pd.CategoricalDtype):
        return as_codes(name, observed)
    codes, categories = as_codes(name, pd.Series(column).to_frame(name))
    is_labelled = axis_labels(observed)[0] is not None
    return codes[name] if is_labelled else codes[name].to_numpy(), categories


def _read_margins(field: Field, margins: Any) -> tuple[list[pt.TensorVariable], Field]:
    """List the margins, and drop the values whose parameters involve a missing covariate."""
    what, (rows, columns) = f"`margins` of clue {field.name!r}", field.shape
    if isinstance(margins, Mapping) and len(field.labels) == 2:
        names = range(columns) if field.site_order is None else field.site_order
        margins = [list(margins.values())[i] for i in label_order(margins, names, what)]
    values = field.values[0] if len(field.labels) == 1 else field.values
    if not isinstance(margins, list | tuple):
        parts = [(margins, values)]
    elif len(field.labels) == 2 and len(margins) == columns:
        parts = [(margin, values[:, i]) for i, margin in enumerate(margins)]
    else:
        raise ValueError(
            f"{what} lists {len(margins)} distributions. Give one for all the values or, for a "
            "table, one for each column."
        )
    model = pm.Model.get_context(error_if_none=False) or pm.Model(model=None)
    dists: list[pt.TensorVariable] = []
    kept: list[Any] = []
    for i, (margin, own) in enumerate(parts):
        try:
            clue = Clue(field.name, margin, own)  # which checks the distribution against the values
        except (TypeError, ValueError) as error:
            where = f", in the column {field.names([i])}" if len(parts) > 1 else ""
            raise type(error)(f"{what}{where}: {error}") from None
        if clue.dist.owner.op.ndim_supp:
            raise ValueError(f"{what} must be distributions of one number, and not multivariate.")
        dist, own = drop_missing_conditions(clue, clue.observed, model)
        dists.append(dist)
        kept.append(own)
    if isinstance(field.values, np.ndarray):
        field = replace(field, values=np.stack(kept, axis=-1).reshape(rows, columns))
    return dists, field


def _families_of(
    field: Field, dists: Sequence[Any], categories: dict[int, pd.Index]
) -> tuple[list[Margin], list[Parameters]]:
    """Split each margin into its family and its parameters, and match it with any categories."""

    def where(i: int) -> str:
        column = f" of the column {field.names([i])}" if len(field.labels) == 2 else ""
        return f"In clue {field.name!r}, the margin{column}"

    families: list[Margin] = []
    parameters: list[Parameters] = []
    for i, dist in enumerate(dists):
        try:
            family, own = read_margin(dist)
        except NotImplementedError as error:
            raise ValueError(
                f"{where(i)} has the distribution {str(error)!r}, which has no `logcdf`. Choose "
                "another, or give it one with `pm.CustomDist.dist(logp=..., logcdf=...)`."
            ) from None
        families.append(family)
        parameters.append(own)
    for i, names in categories.items():
        node = dists[i % len(dists)].owner
        count = 2 if isinstance(node.op, pm.Bernoulli.rv_type) else None
        if isinstance(node.op, pm.Categorical.rv_type):
            count = current_shape(node.inputs[-1])[-1]
        if count != len(names):
            raise ValueError(
                f"{where(i)} is not over its {len(names)} categories, {listing(names)}. Give "
                f"`pm.OrderedProbit.dist` or `pm.OrderedLogistic.dist` {len(names) - 1} cutpoints, "
                "or convert the values to numbers."
            )
    return families, parameters


def _varies_by_row(dist: pt.TensorVariable, has_columns: bool) -> bool:
    return dist.ndim > has_columns and not dist.broadcastable[0]


def _check_values(field: Field, families: list[Margin], parameters: list[Parameters]) -> None:
    """Refuse a value that its margin rules out, or that would have an infinite score."""
    values = current_value(as_tensor(field.values)).astype(float)
    values = values[0] if len(field.labels) == 1 else values
    if np.nanmin(values) == np.nanmax(values):  # they are yet to be simulated
        return
    columns = [values] if len(families) == 1 else values.T
    faults = [_faults(*each) for each in zip(columns, families, parameters, strict=True)]
    remedies = {
        "is impossible under its margin": "Count categories from 0, and put NaN for a code that "
        "means missing. If the margin's limits are parameters, give them an `initval`",
        "lies on the edge of its continuous margin, where it has no normal score": "Use "
        "`pm.Censored` or a hurdle if such values recur, and otherwise move it inside",
    }
    for (fault, remedy), flags in zip(remedies.items(), np.stack(faults, axis=-1), strict=True):
        if len(cells := np.argwhere(flags.reshape(values.shape) & ~np.isnan(values))):
            row, *column = cells[0]
            rows = field.labels[0]
            place = f"row {listing([row if rows is None else rows[row]])}"
            place += f" and column {field.names(column)}" if column else ""
            more = f" The same holds for {len(cells) - 1} more." if len(cells) > 1 else ""
            raise ValueError(
                f"In clue {field.name!r}, the value {values[tuple(cells[0])]:g} in {place} "
                f"{fault}.{more} {remedy}."
            )


def _faults(values: np.ndarray, family: Margin, parameters: Parameters) -> np.ndarray:
    """Flag the values that are impossible at every trial point, and those on a density's edge."""
    own, values = [x.type() for x in parameters], np.nan_to_num(values)
    value = pt.constant(values)
    is_impossible, on_edge = pt.isneginf(family.logp(value, own)), np.zeros(values.shape, bool)
    if (is_atom := family.is_atom(value, own)) is not True:
        # Beside the values, since the density may be 0, or infinite, on the edge itself.
        steps = (sign * 1e-12 * (abs(values) + 1e-200) for sign in (-1, 1))
        below, above = (pt.isneginf(family.logp(value + step, own)) for step in steps)
        on_edge = below ^ above if is_atom is False else (below ^ above) & ~is_atom
    graphs = unchecked([pt.stack([is_impossible & ~on_edge, on_edge])])
    flags = values_near_start(substitute(graphs, dict(zip(own, parameters, strict=True)))[0])
    return flags.all(axis=0) & (len(flags) > 0)
