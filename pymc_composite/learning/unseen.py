"""Tell a category that is new from a column that is spelled or coded in another way."""

import unicodedata
from collections.abc import Hashable

import numpy as np
import pandas as pd
from scipy import stats

from pymc_composite.errors import listing
from pymc_composite.learning.families import Categorical

_TOO_UNLIKELY = 1e-3


def describe_unseen(clue: Categorical, column: pd.Series) -> str | None:
    """Say what is suspect about the values of `column` that drop out as unseen, if anything."""
    codes, found = clue.factorize(column)
    is_new = np.array([level not in clue.levels for level in found], dtype=bool)
    if not is_new.any():
        return None
    present = codes[codes >= 0]
    lost, new = int(is_new[present].sum()), found[is_new]
    opening = f"Column {listing([clue.name])} drops out in {lost} of {len(present)} rows"
    known = {_plain(level): level for level in clue.levels}
    # As in Good and Turing's estimate: new categories are about as common as those seen once.
    expected = ((clue.overall <= 1).sum() + 1) / (clue.overall.sum() + 1)
    if near := [level for level in new if _plain(level) in known]:
        return (
            f"{opening}: it holds {listing(near, 3)}, where training had "
            f"{listing((known[_plain(level)] for level in near), 3)}."
        )
    surprising = stats.binom.sf(lost - 1, len(present), min(expected, 1)) < _TOO_UNLIKELY
    if len(new) > 1 and lost > len(present) / 2 and surprising:
        return (
            f"{opening}, over half: it holds {listing(new, 3)}, and training had only "
            f"{listing(clue.levels, 3)}."
        )
    return None


def _plain(level: Hashable) -> Hashable:
    """Set aside case, spacing and the way in which accents are encoded."""
    if not isinstance(level, str):
        return level
    return "".join(unicodedata.normalize("NFKC", level).casefold().split())
