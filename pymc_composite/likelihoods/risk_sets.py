"""Who is at risk at each event: the layout of a partial likelihood, found from the observations.

The observations have a row for each spell of follow-up, and the columns time and event, then entry
and stratum if those were given. A row is at risk at the times t with entry < t ≤ time, in its own
stratum. Number the distinct event times in order, one stratum after another. Each row is then at
risk over a range of those numbers, which is all that the likelihood needs to know of the times.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Variable

from pymc_composite._numerics.jit import compiled
from pymc_composite._pymc.kernel_op import CallbackOp
from pymc_composite._pymc.symbolic import fixed_value, known_value
from pymc_composite.errors import listing

# The columns of the risk sets. A row is at risk from FIRST up to but not including STOP. If it ends
# in an event, that is at the time numbered STOP, when it is at risk too.
FIRST, STOP, EVENT = range(3)
# The entries of a clue's vector of options, each 0 or 1.
EFRON, COUNTED, HAS_ENTRY, HAS_STRATA = range(4)
# Times that differ by a smaller share are one time, as 0.1 + 0.2 and 0.3 are.
ROUNDING = 1e-11


class Spells(NamedTuple):
    """The columns of the observations, with -inf for no entry and 0 for no strata."""

    time: np.ndarray
    event: np.ndarray
    entry: np.ndarray
    stratum: np.ndarray

    @classmethod
    def of(cls, observed: np.ndarray, options: np.ndarray) -> Self:
        """Split the observations."""
        time, event = observed[:, 0], observed[:, 1]
        entry = observed[:, 2] if options[HAS_ENTRY] else np.full(len(time), -np.inf)
        stratum = observed[:, -1] if options[HAS_STRATA] else np.zeros(len(time))
        return cls(time, event, entry, stratum)

    def require_valid(self, what: str, labels: pd.Index | None) -> None:
        """Refuse impossible follow-up, and name the rows. Those with a gap are not examined."""
        is_present = ~np.isnan(self.time) & ~np.isnan(self.event)

        def refuse(flags: np.ndarray, fault: str) -> None:
            if len(rows := np.flatnonzero(flags & is_present)):
                names = listing((rows if labels is None else labels[rows]).tolist(), 5)
                raise ValueError(f"In {what}, row {names} {fault}")

        refuse(
            (self.event != 0) & (self.event != 1),
            "has an `event` that is neither 0 nor 1. Give True for an event and False for "
            "censoring, as in `event=status == 2`. Competing events count as censoring.",
        )
        refuse(np.isinf(self.time), "has an infinite time. Give the time at which it was censored.")
        refuse(np.isnan(self.entry), "has no `entry`. Give the time at which its follow-up began.")
        refuse(np.isnan(self.stratum), "has no stratum. Fill it in, or set that time to NaN.")
        refuse(
            self.entry > reach(self.time),
            "has its entry after its time. Check that both are on one scale, such as age.",
        )
        with np.errstate(invalid="ignore"):
            is_instant = (reach(self.entry) >= self.time) & (self.event == 1)
        refuse(
            is_instant,
            "has its event at its very entry, when it is not yet at risk. Move that entry a "
            "little earlier, or set that time to NaN.",
        )
        if not (self.event[is_present] == 1).any():
            raise ValueError(
                f"There are no events in {what}, and only events inform a partial likelihood. "
                "Check that `event` is True for an event, and False for censoring."
            )


def reach(times: np.ndarray) -> np.ndarray:
    """Compute the latest time that is equal to each of `times` but for rounding."""
    return times + ROUNDING * np.abs(times)


@compiled(nogil=True)
def _risk_sets(
    observed: np.ndarray, options: np.ndarray, earlier: np.ndarray, earlier_sets: np.ndarray
) -> tuple[np.ndarray]:
    """Find the risk sets, unless the observations are the `earlier` ones. NumPy can run it too."""
    if np.array_equal(observed, earlier):
        return (earlier_sets.copy(),)
    time, event = observed[:, 0], observed[:, 1]
    is_present = ~np.isnan(time + event)
    is_event = is_present & (event == 1)
    times = np.unique(time[is_event])
    is_new = np.ones(len(times), np.bool_)
    is_new[1:] = times[1:] > times[:-1] + ROUNDING * np.abs(times[:-1])
    times, offsets = times[is_new], np.zeros(len(time))
    if options[HAS_STRATA]:
        stratum = observed[:, -1].copy()
        offsets += np.searchsorted(np.unique(stratum), stratum) * (len(times) + 1.0)

    # A key orders the rows by stratum, and then by how many event times have passed.
    entries = offsets.copy()
    exits = offsets + np.searchsorted(times, time + ROUNDING * np.abs(time), side="right")
    if options[HAS_ENTRY]:
        entry = observed[:, 2]
        entries += np.searchsorted(times, entry + ROUNDING * np.abs(entry), side="right")
    keys = np.unique(exits[is_event])
    sets = np.empty((len(time), 3), np.int32)
    sets[:, FIRST] = np.searchsorted(keys, entries, side="right") * is_present
    sets[:, STOP] = np.searchsorted(keys, exits, side="right") * is_present - is_event
    sets[:, EVENT] = is_event
    if (is_present & ((entries + is_event > exits) | (event != is_event))).any():
        raise ValueError("A row has its entry after its time, or an event that is not 0 or 1.")
    return (sets,)


def risk_sets(observed: np.ndarray, options: np.ndarray) -> np.ndarray:
    """Find the FIRST, STOP and EVENT of each row. One with a gap is never at risk."""
    return _risk_sets.py_func(observed, options, np.empty((0, 0)), None)[0]


class RiskSets(CallbackOp):
    """The risk sets of observations that can change. The inputs are those of `_risk_sets`."""

    kernel = _risk_sets
    output_dtype = "int32"

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Compute the shape of the risk sets."""
        return [(inputs[0][0], 3)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Pass on no gradient, since only the order of the times matters."""
        return [disconnected_type() for _ in inputs]

    def connection_pattern(self, node: Any) -> list[list[bool]]:
        """Tell PyTensor that there is no gradient."""
        return [[False] for _ in node.inputs]


def risk_set_graph(observed: pt.TensorVariable, options: pt.TensorVariable) -> pt.TensorVariable:
    """Build the risk sets. They are found once for fixed data, and again only if `pm.Data` change.

    The present data are checked here, since a sampler would lose the message of a later error.
    """
    values, flags = known_value(observed), fixed_value(options)
    if values is None or flags is None:
        return RiskSets()(observed, options, np.empty((0, 0)), np.empty((0, 3), np.int32))
    Spells.of(values, flags).require_valid("the data of `cox_partial`", None)
    sets = pt.constant(risk_sets(values, flags))
    is_fixed = fixed_value(observed) is not None
    return sets if is_fixed else RiskSets()(observed, options, values, sets)
