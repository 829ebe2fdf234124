"""Find the mode of a mixture in which the classes mean the same thing in every clue.

Each clue's mixture has its own label-switched modes, and a jittered start does fall into them.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pymc_composite._density import ROUGH, Density, Mode, bfgs, find_mode, finite_start
from pymc_composite._pymc.progress import Report

_RANDOM_STARTS, _RELABELLINGS, _SHARES = 8, 15, 4
_AS_HIGH = 0.1  # the gap in log density within which two modes are taken for mirror images

# The density, given the classes that each replicate may have and each replicate's weight.
type Bind = Callable[[np.ndarray, np.ndarray], Density]


def aligned_mode(
    bind: Bind,
    scores: Callable[[np.ndarray], np.ndarray],
    allowed: np.ndarray,
    levels: np.ndarray,
    report: Report,
) -> Mode:
    """Climb from the known labels and, if a class has none, from random labellings too.

    Where nothing says which class is which, the replicates with higher `levels` get the later one.
    """
    rng, everyone = np.random.default_rng(0), np.ones(len(allowed))
    density = bind(allowed, everyone)
    start, scales = finite_start(density, rng)

    labelled = allowed.sum(axis=1) == 1
    if labelled.all():
        return find_mode(density, rng, pairs=0)

    def ascend(classes: np.ndarray, weights: np.ndarray, position: np.ndarray) -> np.ndarray:
        return bfgs(bind(classes, weights), position, np.diag(scales), ROUGH).position

    def relabel(merit: np.ndarray) -> np.ndarray:
        """One hard label serves all of a replicate's clues, which is what aligns them."""
        position, before = start, np.empty(0, dtype=int)
        for _ in range(_RELABELLINGS):
            chosen = np.where(allowed, np.nan_to_num(merit, nan=-np.inf), -np.inf).argmax(axis=1)
            if np.array_equal(chosen, before):
                break
            position = ascend(np.eye(allowed.shape[1], dtype=bool)[chosen], everyone, position)
            before, merit = chosen, scores(position)
        return ascend(allowed, everyone, position)

    # Unlabelled replicates come in by degrees, so that the few labels decide which class is which.
    # With none at all, one labelled replicate per class would be fitted with no spread.
    path = [start]
    for share in np.geomspace(max(labelled.mean(), 1 / len(labelled)) / 4, 1, _SHARES):
        path.append(ascend(allowed, np.where(labelled, 1.0, share), path[-1]))
    ends = [path[-1], relabel(scores(path[1]))]
    for i in range(0 if allowed[labelled].any(axis=0).all() else _RANDOM_STARTS):
        report("Fitting", i / _RANDOM_STARTS)
        ends.append(relabel(rng.random(allowed.shape)))

    heights = np.nan_to_num(density(np.array(ends)), nan=-np.inf)
    # The first end may be as high as any and still be misaligned, so it must win by a margin.
    heights[0] -= 1
    best = ends[int(heights.argmax())]
    if not labelled.any():
        classes = np.nan_to_num(scores(best), nan=-np.inf).argmax(axis=1)
        sizes = np.bincount(classes, minlength=allowed.shape[1])
        ranks = np.argsort(np.argsort(np.bincount(classes, levels, len(sizes)) / sizes))
        if (ranks != np.arange(len(ranks))).any():
            ordered = relabel(np.eye(len(ranks))[ranks[classes]])
            best = ordered if density(ordered) > density(best) - _AS_HIGH else best
    return find_mode(replace(density, start=best), rng, pairs=0)
