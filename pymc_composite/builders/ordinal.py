"""The pairwise likelihood of ordinal items (Katsikatsou and others 2012)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

from pymc_composite._support.arrays import as_floats
from pymc_composite._support.labels import aligned, axis_labels, row_labels
from pymc_composite._support.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    fixed_value,
    random_ancestors,
    values_near_start,
)
from pymc_composite._support.tables import as_pandas
from pymc_composite._support.types import TensorLike
from pymc_composite.builders.field import Field
from pymc_composite.builders.lookup import Lookup
from pymc_composite.builders.rectangle import FAR, LogRectangle
from pymc_composite.builders.variable import SitesRV, at_sites
from pymc_composite.clues import Clue
from pymc_composite.errors import listing, warn

_MISSING = np.iinfo("int64").min


def pairwise_ordinal(
    name: str,
    observed: TensorLike,
    *,
    thresholds: TensorLike | Sequence[TensorLike],
    corr: TensorLike,
    pairs: ArrayLike,
    mu: TensorLike = 0,
) -> Clue:
    """Make a clue for each pair of binary or ordinal items, which cut correlated normals.

    An item's answer is the number of its `thresholds` that lie below a normal value with mean `mu`
    and variance 1. Forward draws are of each pair on its own.

    Parameters
    ----------
    name : str
        The clue's name. Its observed variable has shape (replicate, pair, 2).
    observed : array_like, DataFrame or pm.Data
        Of shape (replicate, item): 0, 1, ..., booleans, or ordered categoricals. A missing answer
        drops only the pairs that it is in.
    thresholds : tensor_like, or list of them
        Increasing, of shape (item, cut). Where items differ in their number of answers, a list with
        one vector for each item.
    corr : tensor_like
        The correlation of each pair, or one for all, or of shape (replicate, pair).
    pairs : array_like
        Of shape (pair, 2): positions of items, or a DataFrame's column labels.
    mu : tensor_like, default 0
        A scalar, one per item, or of shape (replicate, item), as from a regression on covariates.

    Returns
    -------
    Clue

    Examples
    --------
    Three yes-or-no items with one factor:

    >>> answers, pairs = [[1, 1, 0], [0, 0, 0], [1, None, 1]], pmc.site_pairs(3)
    >>> with pm.Model():
    ...     loading, cut = pm.Uniform("loading", shape=3), pm.Normal("cut", shape=(3, 1))
    ...     corr = loading[pairs[:, 0]] * loading[pairs[:, 1]]
    ...     pmc.pairwise_ordinal("items", answers, thresholds=cut, corr=corr, pairs=pairs)
    Clue('items', clues=3, replicates=3)
    """
    codes, categories = _as_codes(name, observed)
    field = Field.read(name, codes)
    pairs = field.pairs(pairs)
    cuts, counts = _read_thresholds(field, thresholds)
    _check_answers(field, counts, categories)
    parameters = map(pt.atleast_2d, [field.by_site(mu, "mu"), field.correlations(corr, pairs)])
    dist = OrdinalPairRV.rv_op(field.shape[0], pairs, cuts, *parameters)
    return field.labelled(Clue(name, dist, field.values[:, pairs], clue_axis=1), pairs)


def _as_codes(name: str, observed: Any) -> tuple[Any, dict[int, int]]:
    """Put codes for ordered categories, and give the number of categories of each such item."""
    table = as_pandas(observed)
    if not isinstance(table, pd.DataFrame):
        return observed, {}
    kinds = {i: x for i, x in enumerate(table.dtypes) if isinstance(x, pd.CategoricalDtype)}
    if unordered := [table.columns[i] for i, kind in kinds.items() if not kind.ordered]:
        raise ValueError(
            f"In clue {name!r}, the categories of {listing(unordered)} have no order. Give them "
            "one with `pd.Categorical(..., ordered=True)`, or pass codes from 0."
        )
    codes = np.empty(table.shape)
    for i, (item, column) in enumerate(table.items()):
        numbers = column.cat.codes.mask(column.isna()) if i in kinds else column
        codes[:, i] = as_floats(numbers, f"Item {item!r} of clue {name!r}")
    labelled = pd.DataFrame(codes, *axis_labels(observed))
    return labelled if kinds else observed, {i: len(x.categories) for i, x in kinds.items()}


def _read_thresholds(field: Field, given: Any) -> tuple[pt.TensorVariable, np.ndarray]:
    """Give them as a matrix, with short rows filled out, and the number that each item has."""
    what, items = f"`thresholds` of clue {field.name!r}", field.shape[1]

    def tensor(x: Any) -> pt.TensorVariable:
        has_tensors = isinstance(x, list | tuple) and any(isinstance(y, Variable) for y in x)
        return as_tensor(x if isinstance(x, Variable) or has_tensors else as_floats(x, what))

    if isinstance(given, list | tuple) and len(given) == items:
        rows = [tensor(row).ravel() for row in given]
        counts = np.array([current_shape(row)[0] for row in rows])
        filled = [
            pt.concatenate([x, np.full(counts.max() - k, FAR)])
            for x, k in zip(rows, counts, strict=True)
        ]
        cuts = pt.stack(filled)
    else:
        cuts = tensor(given)
        if len(shape := current_shape(cuts)) != 2 or shape[0] != items:
            raise ValueError(
                f"{what} has shape {shape}. Give shape ({items}, cuts), or a list with the "
                f"thresholds of each of the {items} items."
            )
        if (labels := row_labels(given)) is not None:
            cuts = cuts[aligned(np.arange(items), labels, field.sites, what)]
        counts = np.full(items, shape[1])
    cuts = pt.specify_shape(cuts.astype("float64"), (items, int(counts.max())))

    start = values_near_start(cuts)
    is_used = np.arange(1, counts.max()) < counts[:, None]
    faulty = (~(np.diff(start) > 0) & is_used).any(axis=-1) | np.isnan(start).any(axis=-1)
    if not random_ancestors([cuts]):
        field.refuse_sites(faulty, "the `thresholds` do not increase. Sort them, and drop any NaN")
    elif faulty[:1].any():
        disordered = field.names(np.flatnonzero(faulty[0]))
        warn(
            f"In clue {field.name!r}, the `thresholds` of {disordered} do not increase at the "
            "initial point, so sampling cannot start there. Give their prior "
            "`transform=pm.distributions.transforms.ordered`, and a mean that increases."
        )
    return cuts, counts


def _check_answers(field: Field, counts: np.ndarray, categories: dict[int, int]) -> None:
    answers = current_value(pt.as_tensor(field.values))
    is_foreign = (answers < 0) | (answers > counts) | (answers % 1 > 0)
    field.refuse_sites(
        is_foreign[None],
        "an answer is not a whole number from 0 to the number of `thresholds`. Subtract 1 from "
        "answers that count from 1, and put NaN for a code that means missing",
    )
    declared = np.array([categories.get(i, count + 1) for i, count in enumerate(counts)])
    field.refuse_sites(
        (declared != counts + 1)[None], "the `thresholds` are not one fewer than the categories"
    )


class OrdinalPairRV(SitesRV):
    """Its parameters are the pairs, the thresholds, the means by item and the correlations."""

    name = "ordinal_pair"
    _print_name = ("OrdinalPair", "\\operatorname{OrdinalPair}")
    term_axes = 1

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Cut a pair of normals."""
        pairs, cuts, mu, corr = parameters
        size = (2, replicates, pairs.shape[0])
        rng, noise = pt.random.normal(size=size, rng=rng, return_next_rng=True)
        latent = noise[0], corr * noise[0] + pt.sqrt(1 - corr**2) * noise[1]
        answers = [
            ((at_sites(mu, pairs[:, end]) + x)[..., None] > cuts[pairs[:, end]]).sum(axis=-1)
            for end, x in enumerate(latent)
        ]
        return rng, pt.stack(answers, axis=-1).astype("int64")

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Score each cell of each pair's table once, if nothing else varies by replicate."""
        pairs, cuts, mu, corr = parameters
        value, cut_count = pt.atleast_Nd(value, n=3), cuts.type.shape[1]
        data, ends = fixed_value(value), fixed_value(pairs)
        if data is None or ends is None or not (mu.broadcastable[0] and corr.broadcastable[0]):
            return _terms(value, pairs, cuts, mu, corr)
        # In two more places: a missing answer, and one that the item does not have.
        shape = len(ends), cut_count + 3, cut_count + 3
        places = np.where(data == _MISSING, -1, np.where(data < 0, cut_count + 1, data)) + 1
        places = np.moveaxis(places.clip(max=cut_count + 2), -1, 0)
        keys = np.ravel_multi_index((np.arange(len(ends)), *places), shape)
        is_seen = np.bincount(keys.ravel(), minlength=np.prod(shape)) > 0
        pair, *both = np.unravel_index(np.flatnonzero(is_seen), shape)
        answers = np.stack(both, axis=-1)[None] - 1
        answers = pt.constant(np.where(answers < 0, _MISSING, answers))
        table = _terms(answers, pt.constant(ends[pair]), cuts, mu, at_sites(corr, pair))[0]
        cells = (np.cumsum(is_seen) - 1)[keys].astype("int32")
        return Lookup()(pt.specify_shape(table, len(pair)), cells)


def _terms(value: Any, pairs: Any, cuts: Any, mu: Any, corr: Any) -> pt.TensorVariable:
    """Give the log probability of answers of shape (replicate, pair, 2)."""
    items, cut_count = cuts.type.shape
    far = np.full((items, 1), FAR)
    # An answer that is out of range falls between the last two, which are equal.
    limits = pt.concatenate([-far, cuts, far, far], axis=1)
    is_disordered = (limits[:, 1:] < limits[:, :-1]).any(axis=1)
    limits = pt.switch(is_disordered[:, None], FAR, limits).ravel()
    answers = pt.switch((value < 0) | (value > cut_count), cut_count + 1, value)
    lower = pairs * (cut_count + 3) + answers
    sides = [
        limits[lower[..., end] + upper] - at_sites(mu, pairs[:, end])
        for end in (0, 1)
        for upper in (0, 1)
    ]
    is_missing = pt.eq(value[..., 0], _MISSING) | pt.eq(value[..., 1], _MISSING)
    return pt.switch(is_missing, 0, LogRectangle().of(*sides, corr))
