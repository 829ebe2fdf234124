"""The predictors as linear functions of the parameters, and the prior's hold on those."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from pymc_composite.calibration.penalised.functions import PredictorFunctions

# A parameter's information times its posterior variance, below which the data do not feel it.
_UNFELT = 1e-6


@dataclass(frozen=True)
class Design:
    """Columns are the natural values, each scaled to unit information. Scales have none."""

    slopes: sparse.csr_array  # (predictor entry, column)
    rows: sparse.csr_array  # the same for the rows of the expansion
    precision: np.ndarray  # of the prior
    units: np.ndarray  # the natural size of a step of 1 in each column
    # For each variable, those that only multiply it, as τ does non-centred effects.
    scales: dict[str, set[str]]

    @classmethod
    def at(
        cls,
        functions: PredictorFunctions,
        positions: np.ndarray,
        roots: sparse.csr_array,
        arguments: Sequence[np.ndarray],
    ) -> Self:
        """Differentiate at the mean of `positions`, in steps that follow their spread."""
        mean, spread = positions.mean(axis=0), positions.std(axis=0)
        predict = flat_predictors(functions, arguments)
        slopes = sparse_slopes(predict, mean, spread)
        scales = _scales(functions, predict, mean, spread, slopes)
        information = (roots @ slopes).power(2).sum(axis=0)
        felt = information * spread**2 > _UNFELT
        for name in set().union(*scales.values()):
            felt[functions.flat.spans[name]] = False
        units = np.where(felt, information, spread**-2.0) ** -0.5
        slopes = (slopes @ sparse.diags_array(units * felt)).tocsr()
        precision = _prior_precision(functions, mean, spread, felt, arguments)
        return cls(slopes, roots @ slopes, precision * np.outer(units, units), units, scales)


def flat_predictors(functions: PredictorFunctions, arguments: Sequence[np.ndarray]) -> Callable:
    """Give the function from a position to the predictors, end to end."""
    return lambda x: np.concatenate([p.ravel() for p in functions.predictors(x, *arguments)])


def sparse_slopes(predict: Callable, at: np.ndarray, spread: np.ndarray) -> sparse.csc_array:
    """Differentiate along each coordinate, and keep only the entries that move."""
    columns, entries, point = [], [], at.copy()
    for j, step in enumerate(1e-3 * spread):
        point[j] = at[j] + step
        above = predict(point)
        point[j] = at[j] - step
        change, point[j] = above - predict(point), at[j]
        moved = np.flatnonzero(abs(change) > 1e-14 * abs(above))
        columns.append(change[moved] / (2 * step))
        entries.append(moved)
    starts = np.cumsum([0, *map(len, entries)])
    return sparse.csc_array(
        (np.concatenate(columns), np.concatenate(entries), starts), (len(above), len(at))
    )


def _scales(
    functions: PredictorFunctions,
    predict: Callable,
    mean: np.ndarray,
    spread: np.ndarray,
    slopes: sparse.csc_array,
) -> dict[str, set[str]]:
    """Find each variable that has no effect once some effects are 0, and adds nothing to them."""
    spans, transforms = functions.flat.spans, functions.likelihood.flat.parts.transforms
    reaching = functions.likelihood.names
    found: dict[str, set[str]] = {}
    for effects in reaching:
        if len(spans[effects]) < 2 or getattr(transforms[effects], "name", "zerosum") != "zerosum":
            continue
        without = mean.copy()
        without[spans[effects]] = 0
        level, own = predict(without), slopes[:, spans[effects]]
        for name in (k for k in reaching if k != effects and len(spans[k]) <= len(spans[effects])):
            step = np.zeros(len(mean))
            step[spans[name]] = spread[spans[name]] * np.linspace(0.1, 0.2, len(spans[name]))
            if np.allclose(predict(without + step), level, rtol=1e-13, atol=0) and _spans(
                own, slopes @ step
            ):
                found.setdefault(effects, set()).add(name)
    # Of two that multiply each other, keep one.
    return {
        k: {s for s in names if k not in found.get(s, ()) or s > k} for k, names in found.items()
    }


def _spans(columns: sparse.csc_array, vector: np.ndarray) -> bool:
    lengths = np.sqrt(columns.power(2).sum(axis=0))
    columns = columns @ sparse.diags_array(1 / np.where(lengths > 0, lengths, 1))
    miss = sparse.linalg.lsqr(columns, vector, atol=1e-6, btol=1e-6, iter_lim=300)[3]
    return bool(miss <= 1e-2 * np.linalg.norm(vector))


def _prior_precision(
    functions: PredictorFunctions,
    mean: np.ndarray,
    spread: np.ndarray,
    felt: np.ndarray,
    arguments: Sequence[np.ndarray],
) -> np.ndarray:
    """Give that of the effects and their prior means, with all other hyperparameters held still."""
    transforms = functions.likelihood.flat.parts.transforms
    unbounded = np.zeros(len(mean), dtype=bool)
    for name, span in functions.flat.spans.items():
        unbounded[span] = getattr(transforms[name], "name", "zerosum") in ("zerosum", "ordered")
    level = functions.prior_gradient(mean, *arguments)[0]
    precision, kept = np.zeros((len(mean), len(mean))), felt.copy()
    for j in np.flatnonzero(felt | unbounded):
        # A whole standard deviation, across which a Laplace or a horseshoe prior has some hold.
        step = np.zeros(len(mean))
        step[j] = spread[j] * (1 if unbounded[j] else 1e-3)
        above, below = (functions.prior_gradient(mean + s, *arguments)[0] for s in (step, -step))
        precision[j] = np.nan_to_num((below - above) / (2 * step[j]), posinf=0, neginf=0)
        kept[j] |= (abs(above + below - 2 * level) * spread < 1e-6)[felt].all()
    coupled = kept & unbounded
    diagonal = np.maximum(np.diag(precision), 0) * kept
    precision = (precision + precision.T) / 2 * np.outer(coupled, coupled)
    np.fill_diagonal(precision, diagonal)
    return precision
