"""Score all the Student's t columns of a table at once, which is most of the work in a fit.

The numbers are those of `StudentT`, which takes over wherever a value may have to be refused.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pymc_composite._numerics.elementary import quick_log
from pymc_composite._numerics.jit import compiled
from pymc_composite.learning.families import (
    DEGREES_OF_FREEDOM,
    LOG_T_PEAK,
    Family,
    StudentT,
    Training,
)

_SAFE = 1e100  # standard deviations, far short of an overflow


class StudentBlock:
    """The varying Student's t clues of `table` whose columns hold plain numbers."""

    def __init__(self, clues: Sequence[Family], table: pd.DataFrame) -> None:
        plain = [isinstance(dtype, np.dtype) and dtype.kind in "fiu" for dtype in table.dtypes]
        chosen = {
            i: clue
            for i, clue in enumerate(clues)
            if isinstance(clue, StudentT) and clue.varies and plain[i]
        }
        self.positions = np.array(list(chosen), dtype=np.uint32)
        self._table = table if len(chosen) == len(clues) else table.iloc[:, self.positions]
        if chosen:
            self._centre, self._spread, smoothing = np.array(
                [(clue.centre, clue.spread, clue.smoothing) for clue in chosen.values()]
            ).T.copy()
            self._smoothing = smoothing[0]
            self._totals = np.stack([clue.totals for clue in chosen.values()], axis=-1)

    def standard(self, rows: slice) -> np.ndarray | None:
        """Give the standard scores, unless there are none or one is out of reach."""
        if not len(self.positions):
            return None
        values = np.ascontiguousarray(self._table.iloc[rows].to_numpy(dtype=float))
        with np.errstate(over="ignore"):
            standard = (values - self._centre) / self._spread
        return None if (abs(standard) > _SAFE).any() else standard

    def fill(self, out: np.ndarray, rows: slice, left_out: Training | None) -> bool:
        """Write these rows of `out`, of shape (case, class, clue), and tell if that was done."""
        if (standard := self.standard(rows)) is None:
            return False
        truth, parts, out = np.full(len(standard), -1), np.zeros(len(standard)), out[rows]
        if left_out is not None:
            here = Training(left_out.truth[rows], left_out.counts[rows], left_out.classes)
            truth, parts = here.truth, here.own
        peak = LOG_T_PEAK - np.log(self._spread)
        _score(standard, truth, parts, self._totals, self._smoothing, peak, self.positions, out)
        return True


@compiled(inline="always", error_model="numpy")
def _shape(count: float, total: float, squares: float, smoothing: float) -> tuple[float, float]:
    mean = total / count if count > 1e-9 else 0.0
    return mean, (max(squares - mean * total, 0.0) + smoothing) / (count + smoothing)


@compiled(nogil=True, error_model="numpy", fastmath={"contract"})
def _score(
    standard: np.ndarray,
    truth: np.ndarray,
    parts: np.ndarray,
    totals: np.ndarray,
    smoothing: float,
    peak: np.ndarray,
    positions: np.ndarray,
    out: np.ndarray,
) -> None:
    nu, (_, classes, clues) = DEGREES_OF_FREEDOM, totals.shape
    shape = classes, clues
    mean, precision, top = np.empty(shape), np.empty(shape), np.empty(shape)
    for k in range(classes):
        for i in range(clues):
            mean[k, i], variance = _shape(
                totals[0, k, i], totals[1, k, i], totals[2, k, i], smoothing
            )
            precision[k, i], top[k, i] = 1 / (nu * variance), peak[i] - np.log(variance) / 2
    scores = np.empty(clues)
    for case in range(len(standard)):
        part = parts[case]
        for k in range(classes):
            if k == truth[case]:
                for i in range(clues):
                    x = standard[case, i]
                    centre, variance = _shape(
                        totals[0, k, i] - part,
                        totals[1, k, i] - part * x,
                        totals[2, k, i] - part * x * x,
                        smoothing,
                    )
                    tail = (nu + 1) / 2 * quick_log(1 + (x - centre) ** 2 / (nu * variance))
                    scores[i] = peak[i] - quick_log(variance) / 2 - tail
            else:
                for i in range(clues):
                    excess = (standard[case, i] - mean[k, i]) ** 2 * precision[k, i]
                    scores[i] = top[k, i] - (nu + 1) / 2 * quick_log(1 + excess)
            for i in range(clues):
                out[case, k, positions[i]] = scores[i]
