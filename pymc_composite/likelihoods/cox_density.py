"""The terms of Cox's partial likelihood, with their derivatives.

Row i has the log hazard η_i, the weight w_i and the *risk* r_i = w_i exp η_i. Its δ_i is 1 if it
ends in an event. At one time let d events have the mean weight w̄ and the total risk E, and let all
the rows at risk have the total R. Efron's approximation takes those events one by one, with the
denominators S_k = R - E k / d for k = 0, ..., d - 1. Breslow's has S_k = R. Then

    l = Σ_i w_i δ_i η_i - Σ_k w̄ log S_k.

Row i has the share p_ik of S_k, and so the *expected* events e_i = Σ_k w̄ p_ik. The gradient of l
in η_i is w_i δ_i - e_i, the martingale residual. Row i's term is

    l_i = w_i δ_i (η_i - mean log S_k at its time) + w_i δ_i - e_i.

The residuals sum to 0, so the terms sum to l. The gradient of l_i is the score residual of Lin and
Wei (1989), in which a row answers for each risk set that it is in. A sandwich can therefore sum
these terms by cluster as it does any others.

Risks are plain numbers, relative to the highest. If that would underflow, they are logarithms.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type, grad_not_implemented
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort

from pymc_composite._numerics.elementary import quick_exp, quick_log
from pymc_composite._numerics.jit import inlined, vectorised
from pymc_composite._numerics.range_sums import (
    nothing,
    plus,
    ratio,
    scaled,
    sum_over_rows,
    sum_over_times,
)
from pymc_composite._pymc.kernel_op import CallbackOp
from pymc_composite._pymc.symbolic import substitute
from pymc_composite.likelihoods.risk_sets import COUNTED, EFRON, EVENT, STOP, risk_set_graph
from pymc_composite.model.interacting import InteractingRV

# Log hazards that span more than this are summed as logarithms.
_WIDEST_SPAN = 500.0
# The largest change of a log hazard in the differences that give second derivatives.
_STEP = 1e-5


class EventTimes(NamedTuple):
    """The risk of each row, and the totals at each event time, for one vector of log hazards."""

    risks: np.ndarray
    logs: bool  # whether `risks` and `at_risk` are logarithms
    shift: float  # what was taken from each log hazard
    at_risk: np.ndarray  # R
    tied: np.ndarray  # E / R under Efron's approximation, and 0 under Breslow's
    weight: np.ndarray  # of the events
    size: np.ndarray  # d, which is 1 under Breslow's, and 0 if no event there has any weight


@vectorised
def _risks(log_hazard: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, bool, float]:
    risks, low, top = log_hazard.copy(), np.inf, -np.inf
    for value in risks:
        low, top = value if value < low else low, value if value > top else top
    logs = not top - low < _WIDEST_SPAN
    if not logs:
        for i in range(len(risks)):
            risks[i] = quick_exp(risks[i] - top)
    for i in range(len(risks)):
        risks[i] = scaled(risks[i], weights[i], logs) if weights[i] > 0 else nothing(logs)
    return risks, logs, 0.0 if logs else top


@vectorised
def event_times(
    log_hazard: np.ndarray, weights: np.ndarray, sets: np.ndarray, options: np.ndarray
) -> EventTimes:
    """Sum the risks at each event time."""
    if not len(log_hazard) == len(weights) == len(sets):
        raise ValueError("The times, the log hazards and any weights differ in their length.")
    risks, logs, shift = _risks(log_hazard, weights)
    count = 0
    for i in range(len(sets)):
        count = max(count, sets[i, STOP] + sets[i, EVENT])
    at_risk = sum_over_rows(risks, sets, count, logs)
    tied, weight, size = np.full(count, nothing(logs)), np.zeros(count), np.zeros(count)
    for i in range(len(sets)):
        if sets[i, EVENT] and weights[i] > 0:
            t = sets[i, STOP]
            tied[t] = plus(tied[t], risks[i], logs)
            weight[t] += weights[i]
            size[t] += weights[i] if options[COUNTED] else 1.0
    for t in range(count):
        at_risk[t] = plus(at_risk[t], tied[t], logs)
        tied[t] = ratio(tied[t], at_risk[t], logs) if options[EFRON] and size[t] > 1 else 0.0
        size[t] = size[t] if options[EFRON] else min(size[t], 1.0)
    return EventTimes(risks, logs, shift, at_risk, tied, weight, size)


@inlined
def tie_means(tied: float, size: float) -> tuple[float, float, float]:
    """Average over the events of one time: log(S_k / R), R / S_k, and (1 - k / d) R / S_k."""
    mean_log, outer, inner = 0.0, 1.0, 1.0
    if size <= 1:
        return mean_log, outer, inner
    for k in range(1, int(size)):
        left = 1 - tied * k / size
        mean_log += quick_log(left)
        outer += 1 / left
        inner += (1 - k / size) / left
    return mean_log / size, outer / size, inner / size


@vectorised
def _shares(
    found: EventTimes, sets: np.ndarray, outer: np.ndarray, inner: np.ndarray
) -> np.ndarray:
    """Sum, for each row, its risk over R times an amount at each time that it is at risk.

    The amount is `inner` at the time of its own event, and `outer` at the others.
    """
    risks, logs, at_risk = found.risks, found.logs, found.at_risk
    steps = np.full(len(outer), nothing(logs))
    for t in range(len(steps)):
        if outer[t] != 0:
            steps[t] = np.log(outer[t]) - at_risk[t] if logs else outer[t] / at_risk[t]
    sums = sum_over_times(steps, sets, logs)
    for i in range(len(sums)):
        sums[i] = np.exp(sums[i] + risks[i]) if logs else sums[i] * risks[i]
        if sets[i, EVENT] and inner[sets[i, STOP]] != 0:
            sums[i] += inner[sets[i, STOP]] * ratio(risks[i], at_risk[sets[i, STOP]], logs)
    return sums


@vectorised
def _cox_terms(
    log_hazard: np.ndarray, weights: np.ndarray, sets: np.ndarray, options: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each row's term, and the gradient of their sum."""
    found = event_times(log_hazard, weights, sets, options)
    levels, outer, inner = found.at_risk.copy(), found.weight.copy(), found.weight.copy()
    if not found.logs:
        for t in range(len(levels)):
            levels[t] = quick_log(levels[t])
    for t in range(len(levels)):
        mean_log, others, own = tie_means(found.tied[t], found.size[t])
        levels[t], outer[t], inner[t] = levels[t] + mean_log, outer[t] * others, inner[t] * own
    slopes, terms = _shares(found, sets, outer, inner), found.risks  # which are needed no more
    for i in range(len(sets)):
        terms[i] = slopes[i] = 0.0 - slopes[i]
        if sets[i, EVENT] and weights[i] > 0:
            slopes[i] += weights[i]
            terms[i] = slopes[i] + weights[i] * (
                log_hazard[i] - found.shift - levels[sets[i, STOP]]
            )
    return terms, slopes


@vectorised
def _cox_slopes(
    log_hazard: np.ndarray,
    weights: np.ndarray,
    sets: np.ndarray,
    options: np.ndarray,
    slopes: np.ndarray,
    factors: np.ndarray,
) -> tuple[np.ndarray]:
    """Compute the gradient of Σ c_i l_i for the `factors` c, given the `slopes` g of Σ l_i.

    In η_i it is c_i g_i + Σ_k p_ik (w̄ c̄_k - the mean of w c over that time's events), where c̄_k
    is the mean of c under the shares p. If the factors are equal, as a sampler's are, the sum is 0.
    """
    result, is_even = np.empty(len(slopes)), True
    for i in range(len(slopes)):
        result[i] = factors[i] * slopes[i]
        is_even &= factors[i] == factors[0]
    if is_even:
        return (result,)
    # The sums must be of positive values. So the factors are raised until the least is 0, which
    # changes nothing, and each amount by w̄ times the highest factor, which is taken off at the end.
    found, raised = event_times(log_hazard, weights, sets, options), factors - factors.min()
    logs, count, highest = found.logs, len(found.size), raised.max()
    marked, tied, spare = found.risks.copy(), np.full(count, nothing(logs)), np.zeros(count)
    for i in range(len(sets)):
        marked[i] = scaled(marked[i], raised[i], logs)
        if sets[i, EVENT]:
            tied[sets[i, STOP]] = plus(tied[sets[i, STOP]], marked[i], logs)
            spare[sets[i, STOP]] += weights[i] * (highest - raised[i])
    others, outer, inner = (
        sum_over_rows(marked, sets, count, logs),
        np.zeros(count),
        np.zeros(count),
    )
    for t in range(count):
        size, at_risk = found.size[t], found.at_risk[t]
        for k in range(int(size)):
            left, kept = 1 - found.tied[t] * k / size, 1 - k / size
            mean = (ratio(others[t], at_risk, logs) + kept * ratio(tied[t], at_risk, logs)) / left
            amount = (found.weight[t] * mean + spare[t]) / (size * left)
            outer[t], inner[t] = outer[t] + amount, inner[t] + kept * amount
    shares = _shares(found, sets, outer, inner)
    for i in range(len(sets)):
        result[i] += shares[i] - highest * (weights[i] * sets[i, EVENT] - slopes[i])
    return (result,)


class CoxTerms(CallbackOp):
    """The terms, and for `CoxSlopes` the gradient of their sum. The inputs are `_cox_terms`'s."""

    kernel = _cox_terms

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Compute the shapes of the terms and of the gradient."""
        return [inputs[0], inputs[0]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Differentiate the terms in the log hazards."""
        slopes = CoxSlopes()(*inputs, outputs[1], cotangents[0])
        return [slopes, *_of_the_data(self, inputs)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Tell PyTensor that only the terms have a gradient."""
        return [[True, False], [True, False], [False, False], [False, False]]


class CoxSlopes(CallbackOp):
    """The gradient of a weighted sum of the terms. The inputs are those of `_cox_slopes`."""

    kernel = _cox_slopes

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Compute the shape of the gradient."""
        return [inputs[0]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Take second derivatives by central differences. One step suits any log hazards."""
        log_hazard, *data, _, factors = inputs
        step = _STEP / pt.maximum(abs(cotangents[0]).max(), 1e-100)
        ends = [log_hazard + sign * step * cotangents[0] for sign in (1, -1)]
        terms, totals = zip(*(CoxTerms()(end, *data) for end in ends), strict=True)
        above, below = (self(x, *data, g, factors) for x, g in zip(ends, totals, strict=True))
        by_factor = (terms[0] - terms[1]) / (2 * step)
        curvature = (above - below) / (2 * step)
        return [curvature, *_of_the_data(self, inputs), disconnected_type(), by_factor]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Tell PyTensor that the given gradient only saves work, and is no input of its own."""
        return [[True], [True], [False], [False], [False], [True]]


def _of_the_data(op: CallbackOp, inputs: Sequence[Variable]) -> list[Variable]:
    """Mark the gradients in the weights, the risk sets and the options as absent."""
    return [grad_not_implemented(op, 1, inputs[1]), disconnected_type(), disconnected_type()]


def with_other_terms(graph: Variable, replacement: Any) -> Variable:
    """Replace the terms in `graph` by what `replacement` makes of the inputs of `CoxTerms`."""
    nodes = [node for node in toposort([graph]) if isinstance(node.op, CoxTerms)]
    return substitute([graph], {n.outputs[0]: replacement(*n.inputs) for n in nodes})[0]


class CoxLabels(NamedTuple):
    """What `survival_curves` needs to know of a clue, beyond its numbers."""

    kind: str  # of the times: "numbers", or what `time_kind` says
    strata: pd.Index | None  # by code. It is None if the codes are the labels.


class CoxRV(InteractingRV):
    """Follow-up of shape (row, column), given the log hazards, the options and a 0 for each column.

    It draws NaN, since the model has neither a baseline hazard nor a law of censoring.
    """

    name = "cox_partial"
    _print_name = ("CoxPartial", "\\operatorname{CoxPartial}")
    term_axes = 1

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw NaN in the shape of the observations."""
        log_hazard, _, columns = parameters
        size = log_hazard.shape[0], columns.type.shape[0]
        rng, noise = pt.random.uniform(size=size, rng=rng, return_next_rng=True)
        return rng, noise + np.nan

    @classmethod
    def logp(cls, value: Any, *parameters: Any, weights: Any = 1.0) -> pt.TensorVariable:
        """Compute each row's term."""
        log_hazard, options, _ = parameters
        weights = pt.as_tensor(weights, dtype="float64")
        weights = pt.full(log_hazard.shape, weights) if not weights.ndim else weights
        return CoxTerms()(log_hazard, weights, risk_set_graph(value, options), options)[0]

    def counted(self, dist: pt.TensorVariable) -> pt.TensorVariable:
        """Let an event of weight w be w tied events."""
        _, count, log_hazard, options, columns = dist.owner.inputs
        options = np.where(np.arange(len(options.data)) == COUNTED, 1, options.data)
        return self.rv_op(count, log_hazard, options, columns, labels=self.labels)

    def separable(self, terms: pt.TensorVariable) -> pt.TensorVariable:
        """Put the log hazard of each row that counts in place of its term."""
        return with_other_terms(terms, lambda log_hazard, weights, *_: (weights > 0) * log_hazard)
