"""Choose which earlier variables each numeric column is conditioned on."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from pymc_composite._pymc.progress import Report
from pymc_composite.learning.families import Training

# Up to this many variables, with this many cases for each, a column is given all earlier ones.
MOST_IN_FULL, CASES_PER_VARIABLE = 128, 2
# Otherwise it is given at most this many, and one for every so many cases.
MOST_PARENTS, CASES_PER_PARENT = 12, 5
_COLUMNS_AT_ONCE = 256


class Groups(NamedTuple):
    """Rows of variables. Each of the last `targets` of a row is given those before it.

    A row's first `sizes` entries count, and the rest are padding.
    """

    members: np.ndarray
    sizes: np.ndarray
    targets: int

    def parents(self) -> list[np.ndarray]:
        """List the variables that each numeric column is given."""
        return [
            row[:end]
            for row, size in zip(self.members, self.sizes, strict=True)
            for end in range(size - self.targets, size)
        ]


def choose_groups(
    values: np.ndarray, indicators: int, training: Training, report: Report
) -> Groups:
    """Make one group of all the variables if they are few, and otherwise one for each column."""
    variables, cases = values.shape[1], training.counts.sum()
    if variables <= min(MOST_IN_FULL, cases / CASES_PER_VARIABLE):
        return Groups(np.arange(variables)[None], np.array([variables]), variables - indicators)
    most = int(np.clip(cases / CASES_PER_PARENT, 1, MOST_PARENTS))
    scores, freedom = _scores_within_classes(values, training)
    members = np.zeros((variables - indicators, most + 1), dtype=int)
    sizes = np.zeros(len(members), dtype=int)
    for start in range(indicators, variables, _COLUMNS_AT_ONCE):
        report("Relating columns", (start / variables) ** 2)
        stop = min(start + _COLUMNS_AT_ONCE, variables)
        strengths = _strengths(scores, freedom, start, stop)
        for target, strength in enumerate(strengths, start):
            passed = np.flatnonzero(strength[:target] > 1)
            best = passed[np.argsort(-strength[passed].round(8), kind="stable")[:most]]
            row = target - indicators
            members[row, : len(best) + 1], sizes[row] = [*np.sort(best), target], len(best) + 1
    return Groups(members[:, : sizes.max()].copy(), sizes, 1)


def _scores_within_classes(
    values: np.ndarray, training: Training
) -> tuple[list[np.ndarray], np.ndarray]:
    """Scale each class's deviations to unit length, by (variable, case); add its cases less one."""
    scores, freedom = [], []
    for k in range(training.classes):
        own, counts = values[training.truth == k].T, training.counts[training.truth == k]
        seen = ~np.isnan(own)
        mean = np.nan_to_num(own) @ counts / np.maximum(seen @ counts, 1e-300)
        deviations = np.where(seen, own - mean[:, None], 0.0) * np.sqrt(counts)
        length = np.linalg.norm(deviations, axis=1, keepdims=True)
        scores.append(deviations / np.where(length > 1e-6, length, np.inf))
        freedom.append(max(counts.sum() - 1, 1e-9))
    return scores, np.array(freedom)


def _strengths(scores: list[np.ndarray], freedom: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Measure correlations within classes, in units of what chance reaches among so many.

    Parents that chance picked would flatter the very cases from which weights are learned. There
    are two tests, for a correlation that classes share and for those that differ.
    """
    common, separate = np.zeros((2, stop - start, stop))
    for own, count in zip(scores, freedom, strict=True):
        correlation = own[start:stop] @ own[:stop].T
        common += count * correlation
        separate += count * correlation**2
    chance = stats.chi2.isf(0.1 / len(scores[0]), [1, len(scores)])
    return np.maximum(common**2 / (freedom.sum() * chance[0]), separate / chance[1])
