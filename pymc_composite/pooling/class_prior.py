"""The class prior that learned weights carry.

Weights are fitted so that prior × Π likelihood^weight predicts the labels, so the pool is
calibrated only with a prior that suits the cases. The one used in learning is kept in two
attributes that netCDF can hold: ``prior``, the probabilities, and ``hypotheses``, their labels
written as Python literals. Without ``hypotheses`` the probabilities go by position.

Where learning had no single prior that could serve for new cases, ``prior`` is the reason why.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from pymc_composite._data.labels import is_serial, label_order, same_labels
from pymc_composite._data.literals import from_literal, to_literal
from pymc_composite.errors import listing
from pymc_composite.pooling.learned import is_learned
from pymc_composite.pooling.null_and_prior import resolve_log_prior

PRIOR_VARIES = "the prior varied by case"
PRIOR_INCOMPLETE = "some hypothesis had no case"


def with_prior(weights: Any, prior: np.ndarray | str, hypotheses: Sequence[Hashable] | None) -> Any:
    """Attach the probabilities that the weights were learned under, or why there are none."""
    labels = {} if hypotheses is None else {"hypotheses": list(map(to_literal, hypotheses))}
    return weights.assign_attrs(prior=prior, **labels)


def learned_log_prior(weights: Any, hypotheses: Sequence[Hashable]) -> np.ndarray | None:
    """Read the log prior that `weights` were learned under, in the order of `hypotheses`.

    It is None for weights that carry none. For some of the hypotheses only, it is conditional on
    those. A ValueError says where the weights need a prior and their own cannot serve.
    """
    if not is_learned(weights) or (prior := weights.attrs.get("prior")) is None:
        return None
    if isinstance(prior, str):
        raise ValueError(
            f"When these weights were learned {prior}, so they carry no prior for new cases. "
            "Pass `prior=`."
        )
    order = learned_positions(weights, hypotheses, len(prior))
    if order is None:
        learned = listing(learned_hypotheses(weights, hypotheses) or range(len(prior)))
        raise ValueError(
            f"The weights carry a prior over the hypotheses {learned}, but these are "
            f"{listing(hypotheses)}. Label them as when learning, or pass `prior=`."
        )
    return resolve_log_prior(np.asarray(prior)[order], hypotheses)


def learned_hypotheses(weights: Any, known: Sequence[Hashable] = ()) -> list[Hashable] | None:
    """Read the labels that the hypotheses had. Objects of the user's own are among the `known`."""
    if not is_learned(weights) or "hypotheses" not in weights.attrs:
        return None
    by_text = {to_literal(label): label for label in known}
    texts = map(str, weights.attrs["hypotheses"])
    return [by_text[text] if text in by_text else from_literal(text) for text in texts]


def learned_positions(weights: Any, hypotheses: Sequence[Hashable], count: int) -> Any:
    """Find where each of `hypotheses` stood among the `count` in learning, or else None."""
    learned = learned_hypotheses(weights, hypotheses)
    if learned is not None and same_labels(learned, list(hypotheses)):
        return label_order(learned, list(hypotheses), "The weights' prior")
    if len(hypotheses) == count and (learned is None or is_serial(list(hypotheses))):
        return np.arange(count)
    if learned is not None and all(label in learned for label in hypotheses):
        return np.array([learned.index(label) for label in hypotheses])
    return None


def prior_or_learned(prior: Any, weights: Any, hypotheses: Sequence[Hashable]) -> Any:
    """Keep a prior that was given, and otherwise take any that the weights carry."""
    learned = learned_log_prior(weights, hypotheses) if prior is None else None
    return prior if learned is None else np.exp(learned)
