"""`pool`, which combines the log-likelihoods of several clues into a posterior.

With a weight vector, p(θ | y) ∝ π(θ) Π_i l_i(θ)^w_i. This module sends the input to
`pooling.arrays` or `pooling.tensors`, and labels the result as the input was labelled.
"""

from collections.abc import Hashable
from typing import Any

import pandas as pd
import xarray as xr
from pytensor.graph.basic import Variable

from pymc_composite._data.tables import table_axes
from pymc_composite._pymc.types import TensorLike
from pymc_composite.pooling.arrays import clue_and_hypothesis_last, log_posterior, read_clues
from pymc_composite.pooling.null import DEFAULT_NULL
from pymc_composite.pooling.priors import Prior, choose_log_prior, table_prior
from pymc_composite.pooling.tensors import has_tensors, symbolic_log_posterior
from pymc_composite.pooling.weights import Weights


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
        By default it is the prior of the model behind a table from `clue_log_likelihood`, or else
        the one that learned weights carry, or else the shares of that model's training labels.
        With none of these it is uniform.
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
    values = read.values
    log_prior = choose_log_prior(prior, log_likelihood, weights, read.hypotheses)
    if log_prior.shape[:-1] not in ((), values.shape[:-2]):
        raise ValueError(
            f"The prior has shape {log_prior.shape}. Give shape {log_prior.shape[-1:]}, or "
            f"{values.shape[:-2] + log_prior.shape[-1:]} for a prior per case."
        )
    result = log_posterior(read.pooled(), log_prior)

    if isinstance(log_likelihood, xr.DataArray):
        template = log_likelihood.isel({log_likelihood.dims[-2]: 0}, drop=True)
        if table_prior(log_likelihood) is not None:  # which need not be the one that was used
            template = template.drop_vars("prior")
        return xr.DataArray(result, template.coords, template.dims, name="log_posterior")
    if (columns := (table_axes(log_likelihood) or [None])[-1]) is not None:
        return pd.Series(result, index=columns, name="log_posterior")
    return result
