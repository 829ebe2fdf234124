"""Build the pool as a PyTensor graph, for log-likelihoods, weights or priors that are tensors.

The formulas are those of `pooling.arrays`. A tensor has no labels of its own and may have an
unknown shape, so labels are taken from the dims of the enclosing model. The checks and the
alignment are not repeated here: `read_clues` runs on a table of zeros with the same shape and
labels, and its result is applied to the tensors.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.raise_op import CheckAndRaise

from pymc_composite._data.labels import axis_labels, label_order, same_labels
from pymc_composite._data.tables import as_floats, as_index
from pymc_composite._pymc.symbolic import as_tensor, current_shape, fixed_value, random_ancestors
from pymc_composite.pooling.arrays import clue_and_hypothesis_last, read_clues
from pymc_composite.pooling.learned_weights import is_learned
from pymc_composite.pooling.priors import choose_log_prior, resolve_log_prior
from pymc_composite.pooling.weights import UNIT_SUM_TOLERANCE, Projection


def has_tensors(*given: Any) -> bool:
    """Check whether any argument is a tensor, or a list or a mapping that holds one."""
    entries = (
        x.values() if isinstance(x, Mapping) else x if isinstance(x, list | tuple) else [x]
        for x in given
    )
    return any(isinstance(entry, Variable) for some in entries for entry in some)


def symbolic_log_posterior(
    log_likelihood: Any,
    weights: Any,
    prior: Any,
    null: Hashable,
    normalize: bool | None,
    allow_negative: bool,
) -> pt.TensorVariable:
    """Build the graph of the log posterior (equation 1 or 7) from the arguments of `pool`."""
    is_array = not has_tensors(log_likelihood)
    table = clue_and_hypothesis_last(log_likelihood) if is_array else None
    scores, labels = symbolic_scores(
        log_likelihood,
        weights,
        null,
        normalize,
        allow_negative,
        count=_hypothesis_count(prior, weights),
    )
    model = pm.Model.get_context(error_if_none=False)
    if has_tensors(prior):
        scores = scores + symbolic_log_prior(prior, labels, model)
    else:
        if not is_array and _coords_of(log_likelihood, model)[-1] is None:
            table = np.empty((0, 0))  # stands for a tensor without labels
        log_prior = choose_log_prior(prior, table, weights, labels)
        if prior is not None or log_prior.ndim > 1 or (log_prior != log_prior[0]).any():
            scores = scores + log_prior
    return pt.special.log_softmax(scores, axis=-1)


def _hypothesis_count(prior: Any, weights: Any) -> int | None:
    """Infer the number of hypotheses from the prior, for a tensor of unknown shape."""
    if prior is None and is_learned(weights):
        prior = weights.attrs.get("prior")
    if prior is None or isinstance(prior, str) or has_tensors(prior):
        return None
    return len(prior) if isinstance(prior, Mapping) else np.shape(prior)[-1]


def symbolic_scores(
    log_likelihood: Any,
    weights: Any,
    null: Hashable,
    normalize: bool | None,
    allow_negative: bool,
    unlabelled: Sequence[Hashable] = (),
    count: int | None = None,
) -> tuple[pt.TensorVariable, list[Hashable]]:
    """Build the pooled log-likelihood (equation 2 or 9), and list the hypotheses' labels.

    `unlabelled` is as in `read_clues`. `count` is the number of hypotheses, which is used if the
    shapes do not show it.
    """
    model = pm.Model.get_context(error_if_none=False)
    if has_tensors(log_likelihood):
        values = as_tensor(
            pt.stack(log_likelihood) if isinstance(log_likelihood, list | tuple) else log_likelihood
        )
        labels = _coords_of(log_likelihood, model)[-2:]
    else:
        log_likelihood = clue_and_hypothesis_last(log_likelihood)
        array = as_floats(log_likelihood, "The log-likelihood")
        values, labels = (
            pt.constant(array),
            axis_labels(array if isinstance(log_likelihood, list) else log_likelihood)[-2:],
        )
    if values.ndim < 2:
        raise ValueError("The log-likelihood needs shape (..., clue, hypothesis).")

    given, tensor = weights, None
    if isinstance(weights, Mapping) and has_tensors(weights):
        raise TypeError("Give weights that are tensors as one tensor, or as a list in clue order.")
    if has_tensors(weights):
        tensor = as_tensor(pt.stack(weights) if isinstance(weights, list | tuple) else weights)
        # Align the numbers 1, 2, ... in place of the weights, to learn where each entry belongs.
        lengths = [_length(tensor, k) or _length(values, k - 2) or 1 for k in range(tensor.ndim)]
        given = _entry_numbers(lengths, _coords_of(weights, model), labels)
    shape: tuple[int, ...] = (
        () if given is None or isinstance(given, Mapping | Projection) else np.shape(given)
    )
    clues = _length(values, -2) or (shape[0] if shape else 1)
    count = _length(values, -1) or (
        shape[1] + 1 if len(shape) > 1 else count or len(unlabelled) or 2
    )
    coords = {
        dim: as_index(x)
        for dim, x in zip(("clue", "hypothesis"), labels, strict=True)
        if x is not None
    }
    layout = xr.DataArray(np.zeros((clues, count)), coords, ("clue", "hypothesis"))
    read = read_clues(
        layout, given, null, normalize if tensor is None else False, allow_negative, unlabelled
    )
    if tensor is None:
        resolved = pt.constant(read.weights)
        if not (_length(values, -2) or shape):  # a scalar, for however many clues there are
            resolved = pt.full(
                (values.shape[-2],),
                read.weights[0] if weights is not None and not normalize else 1 / values.shape[-2],
            )
    else:
        resolved = tensor.ravel()[read.weights.astype(int) - 1]
        if not random_ancestors([tensor]):
            resolved = checked_weights(resolved, "The weights", normalize, allow_negative)
        elif normalize:
            resolved = resolved / resolved.sum(axis=0)
    return pooled_scores(values, resolved, read.null, with_gaps=True), read.hypotheses


def symbolic_log_prior(
    prior: Any, labels: list[Hashable], model: pm.Model | None
) -> pt.TensorVariable:
    """Build the normalised log prior, from probabilities that may be variables of the model."""
    entries = list(prior.values()) if isinstance(prior, Mapping) else prior
    order: Any = None
    if isinstance(entries, list | tuple) and any(isinstance(x, Variable) for x in entries):
        order = list(prior) if isinstance(prior, Mapping) else None
        prior = pt.stack(pt.broadcast_arrays(*map(as_tensor, entries)), axis=-1)
    if not isinstance(prior, Variable):
        return pt.constant(resolve_log_prior(prior, labels))

    if order is None and same_labels(coords := _coords_of(prior, model)[-1], labels):
        order = coords
    prior = as_tensor(prior)
    if order is not None:
        prior = prior[..., label_order(order, labels, "The prior")]
    if (fixed := fixed_value(prior)) is not None:
        return pt.constant(resolve_log_prior(fixed, labels))
    resolve_log_prior(np.ones(_length(prior, -1) or len(labels)), labels)  # refuses a wrong shape
    return pt.log(prior) - pt.log(prior.sum(axis=-1, keepdims=True))


def checked_weights(
    weights: pt.TensorVariable, what: str, normalize: bool | None, signed: bool
) -> pt.TensorVariable:
    """Add the checks of `resolve_vector` to the graph, as `pm.set_data` can change the weights.

    `signed` allows negative weights.
    """
    total = weights.sum(axis=0)
    valid = pt.all((weights >= 0) | np.bool_(signed)) & pt.all((total > 0) & (total < np.inf))
    rule = "finite, not negative and not all zero"
    if normalize is None:
        valid &= pt.all(abs(total - 1) <= UNIT_SUM_TOLERANCE)
        rule += ", and sum to 1 unless `normalize` is True or False"
    weights = CheckAndRaise(ValueError, f"{what} must be {rule}.")(weights, valid)
    return weights / total if normalize else weights


def pooled_scores(
    values: pt.TensorVariable, weights: pt.TensorVariable, null: int, *, with_gaps: bool = False
) -> pt.TensorVariable:
    """Build equation 2 or 9 from aligned `weights` and `values` of shape (..., clue, hypothesis).

    If `with_gaps`, a clue drops out where it is NaN under all the hypotheses that are compared. Any
    other NaN with a nonzero weight makes the score NaN.
    """
    absent = pt.isnan(values).all(axis=-1, keepdims=True)
    if weights.ndim == 1:
        columns = weights[:, None]
    else:
        columns = pt.concatenate([weights[:, :null], 0 * weights[:, :1], weights[:, null:]], axis=1)
        under_null = values[..., null, None]
        absent, values = pt.isnan(values) & pt.isnan(under_null), values - under_null
    values = pt.switch(absent, 0.0, values) if with_gaps else values
    if (fixed := fixed_value(values)) is not None and np.isfinite(fixed).all():
        return (columns * pt.constant(fixed)).sum(axis=-2)
    dropped = pt.eq(columns, 0) & ~(abs(values) < np.inf)
    return (columns * pt.switch(dropped, 0.0, values)).sum(axis=-2)


def _length(tensor: pt.TensorVariable, axis: int) -> int | None:
    """Find the length of an axis, if it can be known while the graph is being built."""
    known = tensor.type.shape[axis]
    return known or (None if list(explicit_graph_inputs([tensor])) else current_shape(tensor)[axis])


def _coords_of(given: Any, model: pm.Model | None) -> list[Any]:
    """List the coords of a model variable's dims, after two Nones so that [-2:] always exists."""
    dims = model.named_vars_to_dims.get(getattr(given, "name", None), ()) if model else ()
    return [None, None, *(model.coords.get(dim) for dim in dims if model)]


def _entry_numbers(lengths: list[int], coords: list, labels: Sequence) -> Any:
    """Build an array of 1, 2, ... in the weights' shape, labelled where the table is too."""
    numbers = 1 + np.arange(math.prod(lengths)).reshape(lengths)
    own = zip(("clue", "hypothesis"), coords[2:], labels, strict=False)
    known = {dim: as_index(x) for dim, x, theirs in own if x is not None and theirs is not None}
    return (
        xr.DataArray(numbers, known, ("clue", "hypothesis")[: len(lengths)]) if known else numbers
    )
