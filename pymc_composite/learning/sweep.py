"""One pass over the cases for the cross-entropy and its slopes, which is all that learning costs.

Values have shape (case, hypothesis, clue): with clues last, the loops are long enough to be
vectorised. Four cases go together, so that each weight and each slope is fetched once for them all.
"""

import numpy as np

from pymc_composite._numerics.jit import compiled

RULED_OUT = 1e30


@compiled(nogil=True)
def take_ratios(values: np.ndarray, reference: np.ndarray) -> None:
    """Turn log-likelihoods into log ratios against each case's `reference`, in place."""
    base = np.empty(values.shape[2])
    for case in range(len(values)):
        _ratios(values, case, reference[case], base, values, case)


@compiled(nogil=True, fastmath={"contract", "reassoc"})
def sweep(
    values: np.ndarray,
    ready: np.ndarray,
    truth: np.ndarray,
    reference: np.ndarray,
    counts: np.ndarray,
    log_prior: np.ndarray,
    weights: np.ndarray,
    null: int,
    curved: bool,
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """Give the loss, each case's doubt, and the gradient and curvature by (hypothesis, clue).

    `ready` holds the ratios of all the cases, or is empty if they must be taken from `values`.
    Those of the `null`, which is -1 if there is none, are all 0 and are skipped.
    `log_prior` has a row for each case, or one for them all.
    """
    are_ratios = len(ready) > 0
    hypotheses, clues = weights.shape
    gradient, curvature = np.zeros_like(weights), np.zeros_like(weights)
    copies, base = np.zeros((4, hypotheses, clues), ready.dtype), np.empty(clues)
    ratios = ready if are_ratios else copies
    score, bend = np.zeros((4, hypotheses)), np.zeros((4, hypotheses))
    active, at = np.flatnonzero(counts), np.zeros(4, dtype=np.uint64)
    loss, doubt = 0.0, np.zeros(len(values))
    for start in range(0, len(active), 4):
        cases = active[start : start + 4]
        for n, case in enumerate(cases):
            at[n] = case if are_ratios else n
            if not are_ratios:
                _ratios(values, case, reference[case], base, copies, n)
        a, b, c, d = at[0], at[1], at[2], at[3]
        for j in range(hypotheses):
            first = second = third = fourth = 0.0
            for i in range(0 if j == null else clues):
                first += weights[j, i] * ratios[a, j, i]
                second += weights[j, i] * ratios[b, j, i]
                third += weights[j, i] * ratios[c, j, i]
                fourth += weights[j, i] * ratios[d, j, i]
            score[0, j], score[1, j], score[2, j], score[3, j] = first, second, third, fourth
        score[len(cases) :] = 0.0
        for n, case in enumerate(cases):
            top, total, own = -np.inf, 0.0, truth[case]
            prior_row = case if len(log_prior) > 1 else 0
            for j in range(hypotheses):
                score[n, j] += log_prior[prior_row, j]
                top = max(top, score[n, j])
            loss -= counts[case] * (score[n, own] - top)
            for j in range(hypotheses):
                score[n, j] = np.exp(score[n, j] - top)
                total += score[n, j]
            loss += counts[case] * np.log(total)
            doubt[case] = 1 - score[n, own] / total
            for j in range(hypotheses):
                p = score[n, j] / total
                score[n, j], bend[n, j] = (
                    counts[case] * (p - (j == own)),
                    counts[case] * p * (1 - p),
                )
        for j in range(hypotheses):
            first, second, third, fourth = score[0, j], score[1, j], score[2, j], score[3, j]
            for i in range(0 if j == null else clues):
                pair = first * ratios[a, j, i] + second * ratios[b, j, i]
                gradient[j, i] += pair + third * ratios[c, j, i] + fourth * ratios[d, j, i]
            for n in range(len(cases) if curved else 0):
                row, factor = at[n], bend[n, j]
                for i in range(clues):
                    curvature[j, i] += factor * np.float64(ratios[row, j, i]) ** 2
    return loss, doubt, gradient, curvature


@compiled(inline="always")
def _ratios(
    values: np.ndarray, case: int, reference: int, base: np.ndarray, out: np.ndarray, at: int
) -> None:
    for i in range(len(base)):
        base[i] = values[case, reference, i]
    for j in range(values.shape[1]):
        for i in range(len(base)):
            term = values[case, j, i] - base[i]
            out[at, j, i] = min(max(term, -RULED_OUT), RULED_OUT) if term == term else 0.0
