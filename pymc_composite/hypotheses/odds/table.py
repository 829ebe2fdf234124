"""The numbers behind a `HypothesisOdds` as an xarray Dataset, and their stored format.

For each hypothesis, and each case if there are any, the table holds both log evidences, the
deviation of each batch from their difference, the method, and any doubts. It also holds the prior
and the weights. Odds, probabilities and errors are all computed from these, so a stored result can
take another prior. Files hold this table, so its names may not change without a new format version.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import xarray as xr

from pymc_composite._data.stored_labels import (
    from_literal,
    is_storable,
    storable_labels,
    to_literal,
)
from pymc_composite._data.tables import as_index
from pymc_composite.evidence.estimate import APPROXIMATIONS, BATCHES
from pymc_composite.hypotheses.odds.execution import Failure
from pymc_composite.hypotheses.odds.plan import Key, Plan
from pymc_composite.hypotheses.odds.ratios import Ratio

FORMAT = "pymc_composite.HypothesisOdds"
# For each dim, the attribute that says how its labels are written.
_LABELS = {"hypothesis": "labels", "case": "case_labels"}


def tabulate(
    labels: Sequence[Hashable],
    null: int,
    plan: Plan,
    outcomes: Mapping[Key, Ratio | Failure],
    log_prior: np.ndarray,
    cases: Sequence[Hashable] | None,
) -> xr.Dataset:
    """Gather the outcomes. The null's row holds the denominator only if all ratios share it."""
    m = len(labels)
    columns = np.broadcast_to(plan.weights.reshape(len(plan.clues), -1), (len(plan.clues), m - 1))
    shared = bool((columns == columns[:, :1]).all())
    weights = np.insert(columns, null, columns[:, 0] if shared else np.nan, axis=1)
    rows = [
        _row([outcomes.get((i, k)) for k in labels], null, shared) for i in range(len(cases or [0]))
    ]
    table = xr.Dataset(
        {
            k: (("case", "hypothesis", "batch")[: 1 + x.ndim], np.stack([row[k] for row in rows]))
            for k, x in rows[0].items()
        }
        | {"log_prior": ("hypothesis", log_prior), "weights": (("clue", "hypothesis"), weights)},
        coords={"hypothesis": as_index(labels), "clue": plan.clues.labels},
        attrs={"null_position": null},
    )
    return table.isel(case=0) if cases is None else table.assign_coords(case=as_index(cases))


def _row(
    outcomes: Sequence[Ratio | Failure | None], null: int, shared: bool
) -> dict[str, np.ndarray]:
    """Tabulate the outcomes of one case, by hypothesis. The null's outcome is None."""
    m = len(outcomes)
    top, bottom = np.full(m, np.nan), np.full(m, np.nan)
    deviations = np.full((m, BATCHES), np.nan)
    reliable, methods, notes = np.zeros(m, dtype=bool), ["failed"] * m, [""] * m
    for i, outcome in enumerate(outcomes):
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
    if shared:
        top[null] = bottom[null] = next(iter(bottom[~np.isnan(bottom)]), np.nan)
    texts = {"method": np.array(methods, dtype=object), "note": np.array(notes, dtype=object)}
    numbers = {"log_evidence": top, "null_log_evidence": bottom, "deviation": deviations}
    return numbers | {"reliable": reliable} | texts


def _format_version(table: xr.Dataset) -> int:
    """Choose the format version: 2 added cases, and odds without them are still written as 1."""
    return 2 if "case" in table.dims else 1


def to_stored(table: xr.Dataset) -> xr.Dataset:
    """Write labels that netCDF cannot hold as Python literals, and mark the format."""
    table = table.assign_attrs(format=FORMAT, format_version=_format_version(table))
    for dim in (dim for dim in _LABELS if dim in table.dims):
        labels = list(table.indexes[dim])
        plain = is_storable(labels)
        table = table if plain else table.assign_coords({dim: list(map(to_literal, labels))})
        table = table.assign_attrs({_LABELS[dim]: "plain" if plain else "literal"})
    return table


def from_stored(stored: xr.Dataset) -> xr.Dataset:
    """Check the format of a stored table, and restore its labels."""
    attrs = stored.attrs
    if attrs.get("format") != FORMAT:
        raise ValueError("This is not a saved `HypothesisOdds`. Open what `to_datatree` gave.")
    if attrs["format_version"] > (latest := _format_version(stored)):
        raise ValueError(
            f"These odds have format version {attrs['format_version']}, and this release reads up "
            f"to {latest} for such odds. Upgrade pymc-composite."
        )
    table = stored.compute().drop_encoding()
    for dim in (dim for dim, key in _LABELS.items() if attrs.get(key) == "literal"):
        table = table.assign_coords({dim: as_index(map(from_literal, table.indexes[dim]))})
    table.attrs = {"null_position": int(attrs["null_position"])}
    return table


def with_storable_coords(draws: xr.DataTree) -> xr.DataTree:
    """Write the coords of ψ that netCDF cannot hold as text, as in any fit."""

    def stored(group: xr.Dataset) -> xr.Dataset:
        odd = {dim: own for dim, own in group.indexes.items() if not is_storable(own)}
        odd = {dim: storable_labels(own) for dim, own in odd.items() if own.dtype.kind not in "bm"}
        return group.drop_vars(odd).assign_coords(odd) if odd else group

    return draws.map_over_datasets(stored)
