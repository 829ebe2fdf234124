"""What a cluster of rows adds to Cox's partial likelihood, for cross-validation.

A cluster's own terms are not all that goes when it is left out, for it also leaves the risk sets of
the other events. Its part is l - l₋, where l₋ is the log partial likelihood without it (Verweij and
van Houwelingen 1993). In the notation of `cox_density.py`, let the cluster have the risk x at the
time of event k. If none of that time's events is its own, it adds

    w̄ log(1 - x / S_k).

To sum that over all events for each cluster would take quadratic time. But x is constant between
the cluster's entries and exits, and is mostly a small share of S_k. So the events are the leaves of
a binary tree, whose nodes hold the sums Σ w̄ / S_kʲ of the series of that logarithm. A node is
opened only if the series would converge too slowly in it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_composite._density import FlatModel
from pymc_composite._numerics.jit import vectorised
from pymc_composite._pymc.kernel_op import CallbackOp
from pymc_composite._pymc.symbolic import current_value
from pymc_composite.analysis.log_likelihood import Grouping, LikelihoodTerms
from pymc_composite.calibration.effects.interacting import own_effects, separable_graphs
from pymc_composite.calibration.effects.joint import Joint
from pymc_composite.calibration.effects.roles import FEWEST_EFFECTS, ordinary_point
from pymc_composite.calibration.own_record import uncalibrated
from pymc_composite.errors import listing
from pymc_composite.likelihoods.cox_density import EventTimes, event_times, with_other_terms
from pymc_composite.likelihoods.risk_sets import COUNTED, EFRON, EVENT, FIRST, STOP
from pymc_composite.model.clue import replicate_axis
from pymc_composite.model.same_data import positions_of

# So many terms of the series leave a relative error of 1e-12, up to this share of a risk set.
_TERMS, _LARGEST_SHARE = 6, 0.014
# The columns of the changes, and their kinds. Those at one time are taken in this order.
CLUSTER, TIME, KIND, ROW = range(4)
ENTERS, LEAVES, FAILS = range(3)


def changes_by_cluster(sets: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """List each row's entry, exit and any event, by cluster and then by time.

    As in the risk sets, a row with an event leaves just before that.
    """
    rows = np.arange(len(sets))
    changes = np.vstack(
        [
            np.column_stack([codes, sets[:, column], np.full(len(rows), kind), rows])
            for column, kind in [(FIRST, ENTERS), (STOP, LEAVES), (STOP, FAILS)]
        ]
    )
    changes = changes[(changes[:, KIND] != FAILS) | (sets[changes[:, ROW], EVENT] == 1)]
    return changes[np.lexsort(changes.T[KIND::-1])].astype(np.int32)


@vectorised
def _series_tree(found: EventTimes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Build the tree, in which node v has the children 2v and 2v + 1.

    The results are each time's first leaf, each node's least S, and its Σ w̄ (least / S)ʲ.
    """
    count = int(found.size.sum())
    leaves, least = np.full(len(found.size) + 1, count), np.empty(2 * count)
    sums = np.empty((2 * count, _TERMS))
    for t, size in enumerate(found.size):
        leaves[t + 1] = leaves[t] + int(size)
        for k in range(int(size)):
            least[leaves[t] + k] = found.at_risk[t] * (1 - found.tied[t] * k / size)
            sums[leaves[t] + k] = found.weight[t] / size
    for node in range(count - 1, 0, -1):
        least[node] = min(least[2 * node], least[2 * node + 1])
        left, right = least[node] / least[2 * node], least[node] / least[2 * node + 1]
        for j in range(_TERMS):
            sums[node, j] = sums[2 * node, j] * left ** (j + 1)
            sums[node, j] += sums[2 * node + 1, j] * right ** (j + 1)
    return leaves, least, sums


@vectorised
def _in_node(risk: float, top: int, least: np.ndarray, sums: np.ndarray) -> float:
    """Compute Σ w̄ log(1 - risk / S) over the leaves below the node `top`."""
    total, node = 0.0, top
    while True:
        share = risk / least[node]
        if share < _LARGEST_SHARE:
            series = 0.0
            for j in range(_TERMS, 0, -1):
                series = share * (series + sums[node, j - 1] * (1 / j))
            total -= series
        elif 2 * node < len(least):
            node *= 2
            continue
        else:
            total += sums[node, 0] * np.log1p(-share)
        while node != top and node % 2:
            node //= 2
        if node == top:
            return total
        node += 1


@vectorised
def _in_leaves(risk: float, first: int, stop: int, least: np.ndarray, sums: np.ndarray) -> float:
    """Compute the same over a range of leaves, from the fewest nodes that cover it."""
    total = 0.0
    while first < stop:
        if first % 2:
            total += _in_node(risk, first, least, sums)
        if stop % 2:
            total += _in_node(risk, stop - 1, least, sums)
        first, stop = (first + 1) // 2, stop // 2
    return total


@vectorised
def _log_denominators(at_risk: float, tied: float, weight: float, size: float) -> float:
    """Compute Σ w̄ log S_k over the events of one time, of which there may be none."""
    total = 0.0
    for k in range(int(size)):
        total += weight / size * np.log(at_risk - tied * k / size)
    return total


@vectorised
def _left_out(
    log_hazard: np.ndarray,
    weights: np.ndarray,
    sets: np.ndarray,
    options: np.ndarray,
    copies: np.ndarray,
    changes: np.ndarray,
) -> tuple[np.ndarray]:
    """Compute each cluster's l - l₋, and spread it over its rows. A row is `copies` events."""
    found, parts = event_times(log_hazard, weights, sets, options), np.zeros(len(sets))
    if found.logs:
        raise ValueError("Some log hazards differ by hundreds. Check the sampler's run.")
    (leaves, least, sums), events = _series_tree(found), np.zeros(len(found.size))
    for i in np.flatnonzero(sets[:, EVENT]):
        events[sets[i, STOP]] += copies[i]
    risk, present, done = 0.0, 0, 0  # of the cluster, whose times before `done` are dealt with
    own_risk, own_weight, own_events = 0.0, 0.0, 0.0
    for j in range(len(changes)):
        t, kind, i = changes[j, TIME], changes[j, KIND], changes[j, ROW]
        if present and done < t:
            parts[i] += _in_leaves(risk, leaves[done], leaves[t], least, sums)
        done = max(done, t) if j and changes[j - 1, CLUSTER] == changes[j, CLUSTER] else t
        if kind != FAILS:
            present += 1 if kind == ENTERS else -1
            risk += found.risks[i] if kind == ENTERS else -found.risks[i]
            risk = risk if present else 0.0
            continue
        parts[i] += weights[i] * (log_hazard[i] - found.shift) if copies[i] else 0.0
        own_risk, own_weight = own_risk + found.risks[i], own_weight + weights[i]
        own_events += copies[i]
        if j + 1 < len(changes) and changes[j + 1, KIND] == FAILS and changes[j + 1, TIME] == t:
            continue
        at_risk, weight, size = found.at_risk[t], found.weight[t], events[t] - own_events
        parts[i] -= _log_denominators(at_risk, found.tied[t] * at_risk, weight, found.size[t])
        parts[i] += _log_denominators(
            at_risk - risk - own_risk,
            found.tied[t] * at_risk - own_risk,
            weight - own_weight,
            size if options[EFRON] else min(size, 1.0),
        )
        own_risk, own_weight, own_events, done = 0.0, 0.0, 0.0, t + 1
    return (parts,)


class CoxLeftOut(CallbackOp):
    """Terms whose sums by cluster are l - l₋. The inputs are those of `_left_out`."""

    kernel = _left_out

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Compute the shape of the terms."""
        return [inputs[0]]


def left_out_terms(terms: Variable, codes: np.ndarray) -> Variable:
    """Rewrite a graph of Cox's terms, so that their sum over the rows of one code is l - l₋."""

    def replacement(log_hazard: Any, weights: Any, sets: Any, options: Any) -> Variable:
        copies = pt.switch(options[COUNTED], weights, weights > 0)
        changes = changes_by_cluster(current_value(sets), codes)
        return CoxLeftOut()(log_hazard, weights, sets, options, copies, changes)

    return with_other_terms(terms, replacement)


class LeftOutTerms(LikelihoodTerms):
    """The terms of a fit, with those of any partial likelihood rewritten by `left_out_terms`."""

    def __init__(self, terms: LikelihoodTerms, grouping: Grouping) -> None:
        if terms.given_model is None:
            raise ValueError(
                "A row of `cox_partial` that is left out leaves the others' risk sets too, which "
                "no stored log-likelihood shows. Pass `model=`, or call this inside `with model:`."
            )
        super().__init__(terms.idata, terms.variables, terms.given_model, terms.progressbar)
        self.own_record  # noqa: B018 (refuses the draws of another model)
        flat = uncalibrated(self.model)
        axes = {
            v.name: replicate_axis(flat.terms[v.name].ndim, v.clue_axis) for v in self.variables
        }
        observed = self.idata["observed_data"]
        counts = [1 if axis is None else observed[k].shape[axis] for k, axis in axes.items()]
        codes, _ = grouping.codes(counts)
        self.codes = dict(zip(axes, np.split(codes, np.cumsum(counts)[:-1]), strict=True))
        if max(map(len, flat.spans.values())) >= FEWEST_EFFECTS:
            self._refuse_frailties(flat, axes, codes)

    @np.errstate(all="ignore")
    def _refuse_frailties(self, flat: FlatModel, axes: dict, codes: np.ndarray) -> None:
        graphs = separable_graphs(flat, axes, [])
        if graphs is None or not graphs.has_gradient:
            return
        joint = Joint(graphs, [], len(codes), calls=1)
        point = ordinary_point(joint, positions_of(self.idata, self.model, flat)[0])
        if names := own_effects(joint, point, [codes]):
            raise ValueError(
                f"{listing(names)} gives each cluster that is left out an effect of its own, which "
                "its data would give away, and which cannot be integrated out where clusters share "
                "risk sets. Leave out smaller `clusters` that share those effects, such as single "
                "rows, or compare models without them."
            )

    def _stored_terms_serve(self, weighted: bool, plain: bool) -> bool:
        return False

    def _finished(self, name: str, logp: Variable) -> Variable:
        return left_out_terms(logp, self.codes[name])
