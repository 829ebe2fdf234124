"""Pool the log-likelihoods of several clues into a posterior over hypotheses."""

from collections.abc import Hashable
from typing import Any

import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite._support.arrays import as_floats
from pymc_composite._support.labels import is_serial
from pymc_composite._support.tables import table_axes
from pymc_composite._support.types import TensorLike
from pymc_composite.pooling.arrays import clue_and_hypothesis_last, log_posterior, read_clues
from pymc_composite.pooling.tensors import has_tensors, symbolic_log_posterior
from pymc_composite.weights import (
    DEFAULT_NULL,
    Prior,
    Weights,
    resolve_log_prior,
)


def pool(
    log_likelihood: TensorLike,
    weights: Weights | Variable = None,
    *,
    prior: Prior | Variable = None,
    null: Hashable = DEFAULT_NULL,
    normalize: bool | None = None,
    allow_negative: bool = False,
) -> Any:
    """Pool clues into a log posterior: equation 1 for a weight vector, 7 for a matrix.

    Parameters
    ----------
    log_likelihood : array_like, DataFrame, DataArray or tensor
        Shape ``(..., clue, hypothesis)``. A DataArray may have dims named ``"clue"`` and
        ``"hypothesis"`` anywhere. A clue that is NaN under every hypothesis is missing and drops
        out. One that is NaN under some hypotheses only must have weight 0 in their columns.
    weights : optional
        A vector (a scalar, a sequence, a mapping or a Series), or a matrix with a row per clue and
        a column per non-null hypothesis (an array, a mapping of vectors, a DataFrame or a
        `Projection`). The default gives 1/n to each of the n clues.
    prior : array_like, mapping, Series, DataFrame or DataArray, optional
        Probabilities of the hypotheses, up to a factor. Leading axes give each case its own.
        Uniform by default.
    null : hashable, default 0
        The label of the null hypothesis, which matters only for a matrix. By default it is the one
        that learned weights carry, or else the first. If a later one is labelled 0, either could
        be meant, so give `null` or label the matrix's columns. Any `null` that is given, even 0,
        must be the one that a learned matrix carries.
    normalize : bool, optional
        None demands weights that sum to 1, True rescales them, and False keeps them.
    allow_negative : bool, default False
        Accept negative weights, which can cancel information that two clues share.

    Returns
    -------
    ndarray, Series, DataArray or TensorVariable
        Log posterior probabilities of shape ``(..., hypothesis)``, labelled as the input was.
        If any argument is a tensor, so is the result. Random weights are used as they are.

    Examples
    --------
    Two copies of one clue count once:

    >>> log_likelihood = np.log([[0.2, 0.6], [0.2, 0.6]])
    >>> np.exp(pmc.pool(log_likelihood))
    array([0.25, 0.75])

    Naive Bayes counts them twice:

    >>> np.exp(pmc.pool(log_likelihood, 1, normalize=False))
    array([0.1, 0.9])
    """
    if has_tensors(log_likelihood, weights, prior):
        return symbolic_log_posterior(
            log_likelihood, weights, prior, null, normalize, allow_negative
        )
    log_likelihood = clue_and_hypothesis_last(log_likelihood)
    read = read_clues(log_likelihood, weights, null, normalize, allow_negative)
    if isinstance(log_likelihood, xr.DataArray):
        prior = _match_cases(prior, log_likelihood)
    values, hypotheses = read.values, read.hypotheses
    log_prior = resolve_log_prior(prior, hypotheses)
    if log_prior.shape[:-1] not in ((), values.shape[:-2]):
        raise ValueError(
            f"The prior has shape {log_prior.shape}. Give shape {log_prior.shape[-1:]}, or "
            f"{values.shape[:-2] + log_prior.shape[-1:]} for a prior per case."
        )
    result = log_posterior(read.pooled(), log_prior)

    if isinstance(log_likelihood, xr.DataArray):
        template = log_likelihood.isel({log_likelihood.dims[-2]: 0}, drop=True)
        return xr.DataArray(result, template.coords, template.dims, name="log_posterior")
    if (columns := (table_axes(log_likelihood) or [None])[-1]) is not None:
        return pd.Series(result, index=columns, name="log_posterior")
    return result


def _match_cases(prior: Any, log_likelihood: xr.DataArray) -> Any:
    """Line a prior up with the cases by dim name and label."""
    *cases, _, hypothesis = log_likelihood.dims
    if len(axes := table_axes(prior) or []) == 2 and len(cases) == 1:
        # pandas' default index says nothing about the order.
        rows = {} if axes[0] is None or is_serial(axes[0]) else {cases[0]: axes[0]}
        columns = {} if axes[1] is None else {hypothesis: axes[1]}
        prior = xr.DataArray(as_floats(prior, "The prior"), rows | columns, [*cases, hypothesis])
    if not isinstance(prior, xr.DataArray) or prior.ndim == 1:
        return prior
    shared = {dim: log_likelihood.indexes[dim] for dim in cases if dim in log_likelihood.indexes}
    prior = prior.sel({dim: index for dim, index in shared.items() if dim in prior.indexes})
    sizes = {dim: log_likelihood.sizes[dim] for dim in cases if dim not in prior.dims}
    return prior.expand_dims(sizes).transpose(*cases, hypothesis)
