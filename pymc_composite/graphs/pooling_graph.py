"""The factor graphs from which the paper derives its pools: Figures 1b, 2 and 3.

In Figure 1b each clue sends its likelihood, raised to its weight, straight to the hypothesis θ.
Figures 2 and 3 put between them a binary variable t_j for each rival j of the null, which is 1
when θ = j. Each t_j can then weigh the clues in its own way, which is the super composite pool.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from pymc_composite._data.labels import axis_labels
from pymc_composite._data.tables import as_pandas
from pymc_composite.graphs.graph import FactorGraph
from pymc_composite.pooling.arrays import clue_and_hypothesis_last, read_clues
from pymc_composite.pooling.null import DEFAULT_NULL
from pymc_composite.pooling.priors import Prior, choose_log_prior
from pymc_composite.pooling.weights import Weights


def pooling_graph(
    log_likelihood: ArrayLike,
    weights: Weights = None,
    *,
    prior: Prior = None,
    null: Hashable = DEFAULT_NULL,
    normalize: bool | None = None,
) -> FactorGraph:
    """Build the factor graph of a pool, whose marginal for ``"θ"`` is what `pool` gives.

    The data ``"y"`` and the clues ``"z[...]"`` are observed, and so have a single state.

    Parameters
    ----------
    log_likelihood : array_like, Series, DataFrame or DataArray
        Of shape (clue, hypothesis), which gives Figure 1b with a weight vector and Figure 3 with
        a matrix. A true log-likelihood, of shape (hypothesis,), gives Figure 2.
    weights, prior, null, normalize : optional
        As for `pool`.

    Returns
    -------
    FactorGraph
        Figures 2 and 3 have a binary ``"t[...]"`` for each rival of the null: the population code.

    Examples
    --------
    >>> graph = pmc.pooling_graph(np.log([0.1, 0.3, 0.6]))
    >>> list(graph.variables)
    ['θ', 'y', 't[1]', 't[2]']
    >>> graph.propagate().marginals["θ"]
    array([0.1, 0.3, 0.6])
    """
    ndim = len(axis_labels(log_likelihood))
    is_true = ndim == 1
    if ndim > 2 or (is_true and weights is not None):
        raise ValueError("Give one case: (clue, hypothesis), or (hypothesis,) with no weights.")
    if is_true:
        if isinstance(log_likelihood, xr.DataArray):
            log_likelihood = log_likelihood.to_series()
        one: Any = log_likelihood
        log_likelihood = one.to_frame().T if isinstance(one, pd.Series) else [as_pandas(one)]
    read = read_clues(log_likelihood, weights, null, normalize, allow_negative=False)
    read.pooled()  # refuses a likelihood that is unknown where it counts
    # What is left unknown is missing, or has no weight.
    values, hypotheses = np.where(np.isnan(read.values), 0.0, read.values), read.hypotheses

    graph = FactorGraph()
    graph.add_variable("θ", hypotheses)
    table = clue_and_hypothesis_last(log_likelihood)
    graph.add_factor(["θ"], choose_log_prior(prior, table, weights, hypotheses), name="π")
    graph.add_variable("y", ["observed"])
    clues = [] if is_true else [f"z[{clue}]" for clue in read.clues]
    for clue in clues:
        graph.add_variable(clue, ["observed"])
        graph.add_factor(["y", clue], [[0.0]], name="α")

    def add_clues(target: str, states: Any, column: np.ndarray) -> None:
        for clue, row, weight in zip(clues, values[:, states], column, strict=True):
            table = weight * row if weight else np.zeros_like(row)
            graph.add_factor([clue, target], [table], name="β")

    if read.weights.ndim == 1 and not is_true:
        add_clues("θ", slice(None), read.weights)
        return graph
    columns = np.ones((1, len(hypotheses) - 1)) if is_true else read.weights
    if columns[np.isneginf(values[:, read.null])].any(axis=0).sum() > 1:
        raise ValueError(
            "The data are impossible under the null, so the odds against it do not rank the other "
            "hypotheses. Choose a `null` under which they are possible."
        )
    for column, j in enumerate(j for j in range(len(hypotheses)) if j != read.null):
        code, is_j = f"t[{hypotheses[j]}]", np.arange(len(hypotheses)) == j
        graph.add_variable(code, 2)
        graph.add_factor([code, "θ"], np.where([~is_j, is_j], 0.0, -np.inf), name="γ")
        if is_true:
            graph.add_factor(["y", code], values[:, [read.null, j]], name="L")
        else:
            add_clues(code, [read.null, j], columns[:, column])
    return graph
