"""The role of each axis of an elementwise log density: clues, replicates, or summed."""

from typing import Any


def replicate_axis(ndim: int, clue_axis: int | None) -> int | None:
    """Give the first axis that does not list clues, or None if there is a single replicate."""
    return next((axis for axis in range(ndim) if axis != clue_axis), None)


def by_replicate_and_clue(terms: Any, clue_axis: int | None, leading: int = 0) -> Any:
    """Reduce an array or tensor to ``(..., replicate, clue)``, keeping its `leading` axes."""
    ndim = terms.ndim - leading
    rows = replicate_axis(ndim, clue_axis)
    kept = [leading + axis for axis in (rows, clue_axis) if axis is not None]
    summed = [axis for axis in range(leading, terms.ndim) if axis not in kept]
    terms = terms.transpose([*range(leading), *kept, *summed])
    if summed:
        terms = terms.sum(axis=tuple(range(terms.ndim - len(summed), terms.ndim)))
    if clue_axis is None:
        terms = terms[..., None]
    return terms[..., None, :] if rows is None else terms


def along_clue_axis(weights: Any, ndim: int, clue_axis: int | None) -> Any:
    """Shape one clue's weight vector so that it broadcasts against its log density."""
    if clue_axis is None:
        return weights[0]
    return weights[tuple(slice(None) if axis == clue_axis else None for axis in range(ndim))]
