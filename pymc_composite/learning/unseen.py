"""Tell the new categories that training led one to expect from those that may be slips."""

import pandas as pd
from scipy import stats

from pymc_composite.errors import listing
from pymc_composite.learning.families import Categorical

_TOO_UNLIKELY = 1e-3


def describe_unseen(clue: Categorical, column: pd.Series) -> str | None:
    """Name the values of `column` that match no category, unless training had as many rare ones."""
    codes, found = clue.factorize(column)
    is_new = clue.look_up(found) < 0
    if not is_new.any():
        return None
    present = codes[codes >= 0]
    lost = int(is_new[present].sum())
    # As in Good and Turing's estimate: new categories are about as common as those seen once.
    rare = clue.overall[-1] if clue.has_rare else (clue.overall <= 1).sum()
    expected = min((rare + 1) / (clue.overall.sum() + 1), 1)
    if rare and stats.binom.sf(lost - 1, len(present), expected) >= _TOO_UNLIKELY:
        return None
    fate = "counts as a rare category" if clue.has_rare else "drops out"
    return (
        f"Column {listing([clue.name])} {fate} in {lost} of {len(present)} rows: it holds "
        f"{listing(found[is_new], 3)}, and training had {listing(clue.levels, 5)}."
    )
