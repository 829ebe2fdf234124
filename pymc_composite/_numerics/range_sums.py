"""Sums over ranges of times, in linear time and with no subtraction.

Row i covers the times k with first_i ≤ k < stop_i. There are two sums, each the other's transpose:

    sum_over_rows[k] = Σ x_i over the rows that cover k,
    sum_over_times[i] = Σ y_k over the times that row i covers.

The usual way takes differences of running sums. That loses a small sum which follows a large one,
as when hazards span many orders of magnitude. So here a range is cut into at most four pieces whose
sums are tabulated: the end of one block of times, the start of another, and the whole blocks in
between. Those are cut in two at the multiple of the highest power of 2 that lies among them, so one
table for each power serves every range. A range within one block is summed directly, and one that
starts at time 0 is a plain running sum.

All values are positive. With `logs` they are given and returned as logarithms.
"""

import numpy as np

from pymc_composite._numerics.jit import inlined, vectorised

_SHIFT = 4
_BLOCK = 1 << _SHIFT


@inlined
def nothing(logs: bool) -> float:
    """Return the value of an empty sum."""
    return -np.inf if logs else 0.0


@vectorised
def _log_plus(a: float, b: float) -> float:
    return np.logaddexp(a, b)


@inlined
def plus(a: float, b: float, logs: bool) -> float:
    """Add two values."""
    return _log_plus(a, b) if logs else a + b


@inlined
def scaled(value: float, factor: float, logs: bool) -> float:
    """Multiply a value by a plain number."""
    return value + np.log(factor) if logs else value * factor


@inlined
def ratio(a: float, b: float, logs: bool) -> float:
    """Divide one value by another, as a plain number."""
    return np.exp(a - b) if logs else a / b


@vectorised
def _levels(blocks: int) -> np.ndarray:
    """Tabulate the highest bit of each number. That of a XOR b is the power that parts a and b."""
    levels = np.zeros(2 * blocks, np.uint8)
    for i in range(2, len(levels)):
        levels[i] = levels[i // 2] + 1
    return levels


@vectorised
def _accumulate(values: np.ndarray, width: int, forward: bool, flip: bool, logs: bool) -> None:
    """Take running sums in place within stretches of `width`. With `flip` they alternate in way."""
    for start in range(0, len(values), width):
        part, total = values[start : start + width], nothing(logs)
        for j in range(len(part)):
            k = np.uint32(j if forward else len(part) - 1 - j)
            part[k] = total = plus(total, part[k], logs)
        forward = forward != flip


@vectorised
def sum_over_rows(values: np.ndarray, ranges: np.ndarray, count: int, logs: bool) -> np.ndarray:
    """Sum, at each of `count` times, the rows that cover it. `ranges` has first and stop."""
    blocks = (count >> _SHIFT) + 1
    levels = _levels(blocks)
    sums, from_zero = np.full(count, nothing(logs)), np.full(count, nothing(logs))
    starts, ends = sums.copy(), sums.copy()
    table = np.full((levels[-1] + 1, blocks), nothing(logs))
    for i in range(len(values)):
        first, last, value = ranges[i, 0], ranges[i, 1] - 1, values[i]
        if last < first:
            continue
        if first == 0:
            from_zero[last] = plus(from_zero[last], value, logs)
            continue
        low, high = (first >> _SHIFT) + 1, (last >> _SHIFT) - 1  # the whole blocks
        if high < low - 1:
            for k in range(first, last + 1):
                sums[k] = plus(sums[k], value, logs)
            continue
        starts[first], ends[last] = plus(starts[first], value, logs), plus(ends[last], value, logs)
        if low <= high:
            level = levels[low ^ high]
            table[level, low] = plus(table[level, low], value, logs)
            if low < high:
                table[level, high] = plus(table[level, high], value, logs)

    _accumulate(from_zero, max(count, 1), False, False, logs)
    _accumulate(starts, _BLOCK, True, False, logs)
    _accumulate(ends, _BLOCK, False, False, logs)
    for level in range(1, len(table)):
        _accumulate(table[level], 1 << level, True, True, logs)
        for block in range(blocks):
            table[0, block] = plus(table[0, block], table[level, block], logs)
    for k in range(count):
        pieces = plus(plus(starts[k], ends[k], logs), table[0, k >> _SHIFT], logs)
        sums[k] = plus(plus(sums[k], from_zero[k], logs), pieces, logs)
    return sums


@vectorised
def sum_over_times(values: np.ndarray, ranges: np.ndarray, logs: bool) -> np.ndarray:
    """Sum, for each row of `ranges`, the times that it covers."""
    count, blocks = len(values), (len(values) >> _SHIFT) + 1
    levels = _levels(blocks)
    from_zero, starts, ends = values.copy(), values.copy(), values.copy()
    _accumulate(from_zero, max(count, 1), True, False, logs)
    _accumulate(starts, _BLOCK, False, False, logs)
    _accumulate(ends, _BLOCK, True, False, logs)
    table = np.full((levels[-1] + 1, blocks), nothing(logs))
    for level in range(len(table)):
        for k in range(0, count, _BLOCK):
            table[level, k >> _SHIFT] = starts[k]
        if level:
            _accumulate(table[level], 1 << level, False, True, logs)

    sums = np.empty(len(ranges))
    for i in range(len(ranges)):
        first, last, total = ranges[i, 0], ranges[i, 1] - 1, nothing(logs)
        low, high = (first >> _SHIFT) + 1, (last >> _SHIFT) - 1
        if first == 0 and last >= 0:
            total = from_zero[last]
        elif high < low - 1 or last < first:
            for k in range(first, last + 1):
                total = plus(total, values[k], logs)
        else:
            total = plus(starts[first], ends[last], logs)
            if low <= high:
                total = plus(total, table[levels[low ^ high], low], logs)
            if low < high:
                total = plus(total, table[levels[low ^ high], high], logs)
        sums[i] = total
    return sums
