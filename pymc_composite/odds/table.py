"""The numbers of a result as a Dataset, and the format in which they are stored."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import xarray as xr

from pymc_composite._support.labels import as_index, is_storable, storable_labels
from pymc_composite._support.literals import from_literal, survives, to_literal
from pymc_composite.errors import listing, warn
from pymc_composite.evidence import APPROXIMATIONS, BATCHES
from pymc_composite.odds.execution import Failure
from pymc_composite.odds.plan import Plan
from pymc_composite.odds.ratios import Ratio

FORMAT, FORMAT_VERSION = "pymc_composite.HypothesisOdds", 1


def tabulate(
    labels: Sequence[Hashable],
    null: int,
    plan: Plan,
    outcomes: Mapping[Hashable, Ratio | Failure],
    log_prior: np.ndarray,
) -> xr.Dataset:
    """Gather the outcomes. The null's row holds the denominator only if all ratios share it."""
    m = len(labels)
    top, bottom = np.full(m, np.nan), np.full(m, np.nan)
    deviations = np.full((m, BATCHES), np.nan)
    reliable, methods, notes = np.zeros(m, dtype=bool), ["failed"] * m, [""] * m
    for i, label in enumerate(labels):
        outcome = outcomes.get(label)
        if isinstance(outcome, Failure):
            notes[i] = outcome.reason
        elif outcome is not None:
            sides = outcome.top, outcome.bottom
            top[i], bottom[i], deviations[i] = sides[0].value, sides[1].value, outcome.deviations
            used = [side.method for side in sides if side.method != "exact"]
            methods[i] = "/".join(dict.fromkeys(used)) or "exact"
            doubts = [*sides[0].doubts, *(f"Under the null: {d}" for d in sides[1].doubts)]
            reliable[i] = not doubts and methods[i] not in APPROXIMATIONS
            notes[i] = " ".join(doubts)
            if top[i] == bottom[i] == -np.inf:
                reliable[i] = False
                notes[i] = "The data are impossible both under this hypothesis and under the null."

    # The null's log odds are 0 by definition, but a table of approximations claims no error at all.
    approximate = any(method in APPROXIMATIONS for method in methods)
    deviations[null], reliable[null] = np.nan if approximate else 0.0, not approximate
    methods[null] = "null"
    columns = np.broadcast_to(plan.weights.reshape(len(plan.clues), -1), (len(plan.clues), m - 1))
    shared = bool((columns == columns[:, :1]).all())
    weights = np.insert(columns, null, columns[:, 0] if shared else np.nan, axis=1)
    if shared:
        top[null] = bottom[null] = next(iter(bottom[~np.isnan(bottom)]), np.nan)
    return xr.Dataset(
        {
            "log_evidence": ("hypothesis", top),
            "null_log_evidence": ("hypothesis", bottom),
            "deviation": (("hypothesis", "batch"), deviations),
            "reliable": ("hypothesis", reliable),
            "method": ("hypothesis", np.array(methods, dtype=object)),
            "note": ("hypothesis", np.array(notes, dtype=object)),
            "log_prior": ("hypothesis", log_prior),
            "weights": (("clue", "hypothesis"), weights),
        },
        coords={"hypothesis": as_index(labels), "clue": plan.clues.labels},
        attrs={"null_position": null},
    )


def to_stored(table: xr.Dataset) -> xr.Dataset:
    """Write labels that netCDF cannot hold as Python literals, and mark the format."""
    labels = list(table.indexes["hypothesis"])
    plain = is_storable(labels)
    if lost := [] if plain else [label for label in labels if not survives(label)]:
        warn(
            f"The label {listing(lost)} is stored as its description, and will come back as text. "
            "To avoid that, give `hypotheses` as a mapping whose keys are text, numbers, times or "
            "tuples of these."
        )
    stored = table if plain else table.assign_coords(hypothesis=list(map(to_literal, labels)))
    return stored.assign_attrs(
        format=FORMAT, format_version=FORMAT_VERSION, labels="plain" if plain else "literal"
    )


def from_stored(stored: xr.Dataset) -> xr.Dataset:
    """Undo `to_stored`."""
    attrs = stored.attrs
    if attrs.get("format") != FORMAT:
        raise ValueError("This is not a saved `HypothesisOdds`. Open what `to_datatree` gave.")
    if attrs["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"These odds have format version {attrs['format_version']}, and this release reads up "
            f"to {FORMAT_VERSION}. Upgrade pymc-composite."
        )
    table = stored.compute().drop_encoding()
    if attrs["labels"] == "literal":
        labels = as_index(map(from_literal, table.indexes["hypothesis"]))
        table = table.assign_coords(hypothesis=labels)
    table.attrs = {"null_position": int(attrs["null_position"])}
    return table


def with_storable_coords(draws: xr.DataTree) -> xr.DataTree:
    """Write the coords of ψ that netCDF cannot hold as text, as in any fit."""

    def stored(group: xr.Dataset) -> xr.Dataset:
        odd = {dim: own for dim, own in group.indexes.items() if not is_storable(own)}
        odd = {dim: storable_labels(own) for dim, own in odd.items() if own.dtype.kind not in "bm"}
        return group.drop_vars(odd).assign_coords(odd) if odd else group

    return draws.map_over_datasets(stored)
