"""The pairwise likelihood of ordinal items (Katsikatsou and others 2012).

Each answer says between which of its item's thresholds a latent normal value fell. The joint
probability of p answers is a p-dimensional integral, but that of a pair is only a rectangle under
the bivariate normal. This module reads and checks the input, and `ordinal_density.py` scores it.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph.traversal import ancestors

from pymc_composite._data.labels import aligned, axis_labels, row_labels
from pymc_composite._data.tables import as_floats, as_pandas
from pymc_composite._pymc.symbolic import (
    as_tensor,
    current_shape,
    current_value,
    random_ancestors,
    values_near_start,
)
from pymc_composite._pymc.types import TensorLike
from pymc_composite.errors import listing
from pymc_composite.likelihoods.bivariate_normal import FAR
from pymc_composite.likelihoods.observations import Field
from pymc_composite.likelihoods.ordinal_density import OrdinalPairRV
from pymc_composite.likelihoods.sites import coordinates_of_pairs
from pymc_composite.model.clue import Clue
from pymc_composite.pooling.tensors import has_tensors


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
    codes, categories = as_codes(name, observed)
    field, coordinates = Field.read(name, codes), coordinates_of_pairs(pairs)
    pairs = field.pairs(pairs)
    cuts, counts = _read_thresholds(field, thresholds)
    _check_answers(field, counts, categories)
    parameters = map(pt.atleast_2d, [field.by_site(mu, "mu"), field.correlations(corr, pairs)])
    answers = [categories.get(i, range(k + 1)) for i, k in enumerate(counts)]
    dist = OrdinalPairRV.rv_op(
        field.shape[0], pairs, cuts, *parameters, labels=(field.sites, answers)
    )
    return field.labelled(Clue(name, dist, field.values[:, pairs], clue_axis=1), pairs, coordinates)


def as_codes(name: str, observed: Any) -> tuple[Any, dict[int, pd.Index]]:
    """Replace ordered categories by their codes, and return the categories of each such item."""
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
    return labelled if kinds else observed, {i: x.categories for i, x in kinds.items()}


def _read_thresholds(field: Field, given: Any) -> tuple[pt.TensorVariable, np.ndarray]:
    """Read the thresholds as a matrix with short rows padded, and count those of each item."""
    what, items = f"`thresholds` of clue {field.name!r}", field.shape[1]

    def tensor(x: Any) -> pt.TensorVariable:
        return as_tensor(x if has_tensors(x) else as_floats(x, what))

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
    field.refuse_sites(
        (abs(start) > FAR).any(axis=-1),
        "a threshold is infinite, or as good as that. Where items differ in their number of "
        "answers, give a list with the finite `thresholds` of each",
    )
    is_used = np.arange(1, counts.max()) < counts[:, None]
    faulty = (~(np.diff(start) > 0) & is_used).any(axis=-1) | np.isnan(start).any(axis=-1)
    remedy = "Sort them, and drop any NaN"
    if random_ancestors([cuts]):
        remedy = (
            "Give their prior `transform=pm.distributions.transforms.ordered`, and a mean or an "
            "`initval` that increases"
        )
    field.refuse_sites(faulty[:1], f"the `thresholds` do not increase. {remedy}")
    return cuts, counts


def _check_answers(field: Field, counts: np.ndarray, categories: dict[int, pd.Index]) -> None:
    answers = current_value(pt.as_tensor(field.values))
    is_foreign = (answers < 0) | (answers > counts) | (answers % 1 > 0)
    field.refuse_sites(
        is_foreign[None],
        "an answer is not a whole number from 0 to the number of `thresholds`. Subtract 1 from "
        "answers that count from 1, and put NaN for a code that means missing",
    )
    declared = np.array([len(categories.get(i, range(k + 1))) for i, k in enumerate(counts)])
    field.refuse_sites(
        (declared != counts + 1)[None], "the `thresholds` are not one fewer than the categories"
    )


def unused_answers(model: pm.Model, culprits: Collection[str]) -> str | None:
    """Explain a failed maximisation by answers that nobody gave, or return None if there are none.

    Such an answer is no fault in itself, for a proper prior or other items can keep its thresholds
    apart. `culprits` names the variables that have no maximum, and is empty if they are not known.
    """
    for rv in model.observed_RVs:
        nodes = (x.owner for x in ancestors([rv], blockers=model.free_RVs) if x.owner)
        node = next((node for node in nodes if isinstance(node.op, OrdinalPairRV)), None)
        if node is None or node.op.labels is None:
            continue
        free = {x.name for x in random_ancestors(node.inputs[3:5])}  # thresholds and means
        if not (free.intersection(culprits) if culprits else free):
            continue
        (names, answers), ends = node.op.labels, current_value(node.inputs[2])
        values = current_value(model.rvs_to_values[rv])
        is_counted, found = (values >= 0).all(axis=-1), []
        for item in np.unique(ends):
            pair, end = np.nonzero(ends == item)
            given = set(np.unique(values[:, pair, end][is_counted[:, pair]]))
            if unused := [x for code, x in enumerate(answers[item]) if code not in given]:
                label = listing([item if names is None else names[item]])
                found.append(f"the answer {listing(unused)} to item {label}")
        if found:
            more = f", and likewise for {len(found) - 5} more items" if len(found) > 5 else ""
            return (
                f"In clue {rv.name!r}, nobody gave {' or '.join(found[:5])}{more}. The likelihood "
                "then has no peak in that answer's thresholds. Number the item's other answers "
                "from 0 and give it one threshold fewer, in a list of `thresholds`, or drop an "
                "item that all answer alike. A posterior with proper priors needs no change."
            )
    return None
