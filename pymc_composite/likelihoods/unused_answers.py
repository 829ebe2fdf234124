"""Answers that nobody gave, as the cause of a likelihood without a peak.

Such an answer is no fault in itself. A proper prior keeps its thresholds apart, and so do other
items that share them. So it is named only once a search for the maximum has failed.
"""

from collections.abc import Collection

import numpy as np
import pymc as pm
from pytensor.graph.traversal import ancestors

from pymc_composite._pymc.symbolic import current_value, random_ancestors
from pymc_composite.errors import listing
from pymc_composite.likelihoods.ordinal_variable import OrdinalPairRV


def unused_answers(model: pm.Model, culprits: Collection[str]) -> str | None:
    """Name them, with the remedy, if they bear on the `culprits`: names of variables, or none."""
    for rv in model.observed_RVs:
        nodes = (x.owner for x in ancestors([rv], blockers=model.free_RVs) if x.owner)
        node = next((node for node in nodes if isinstance(node.op, OrdinalPairRV)), None)
        if node is None or not hasattr((pairs := node.inputs[2]).tag, "items"):
            continue
        free = {x.name for x in random_ancestors(node.inputs[3:5])}  # thresholds and means
        if not (free.intersection(culprits) if culprits else free):
            continue
        (names, answers), ends = pairs.tag.items, current_value(pairs)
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
