"""When a case is too unusual for a class."""

from dataclasses import dataclass

import numpy as np
from scipy import special

FALSE_ALARMS = 0.01
NOVELTY_CASES = 5000  # enough for a quantile of 0.5%


@dataclass(frozen=True)
class Novelty:
    """Two tests: of the oddest clue (Bonferroni), and of all the clues together (Fisher).

    Neither keeps its level when the clues depend on each other or their families are wrong. So a
    case must also be rarer than nearly every training case was in its own class.
    """

    log_levels: np.ndarray
    ignored: tuple[int, ...] = ()  # the positions of clues that play no part

    @classmethod
    def of_training(
        cls, log_typicality: np.ndarray, counts: np.ndarray, used: np.ndarray
    ) -> "Novelty":
        """Set the levels for the `used` clues from the training cases, of shape (case, clue)."""
        level = FALSE_ALARMS / 2
        seen = [
            np.quantile(test, level, weights=counts, method="inverted_cdf")
            for test in _log_p_values(np.where(used, log_typicality, np.nan))
        ]
        return cls(np.minimum(seen, np.log(level)), tuple(np.flatnonzero(~used).tolist()))

    def fits_none(self, log_typicality: np.ndarray) -> np.ndarray:
        """Flag the cases, of shape (case, clue, class), that every class rejects."""
        logs = log_typicality.copy()
        logs[:, list(self.ignored)] = np.nan
        rejected = _log_p_values(logs) < self.log_levels[:, None, None]
        return rejected.any(axis=0).all(axis=-1)


def _log_p_values(log_typicality: np.ndarray) -> np.ndarray:
    count = np.maximum((~np.isnan(log_typicality)).sum(axis=1), 1)
    logs = np.minimum(np.nan_to_num(log_typicality, neginf=-1e300), 0)
    with np.errstate(divide="ignore"):
        together = np.log(special.gammaincc(count, -logs.sum(axis=1)))
    return np.array([logs.min(axis=1) + np.log(count), together])
