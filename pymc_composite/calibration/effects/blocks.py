"""The sparsity of the nested effects' Hessian, and the survey weights of their levels.

Effects that are linked through terms form a *block*, such as a school and its pupils. Blocks are
independent given the global parameters. The finest effects of a block are its *leaves*, such as one
pupil's intercept and slope, and are independent given the rest of it, the *coarse* effects.

Effects of one *colour* share no term, so one difference of the gradient measures the Hessian's
columns for all of them at once (Curtis, Powell and Reid 1974).

The scale of survey weights must not decide how much an effect is shrunk. So they are scaled to a
mean of 1 within each leaf, which leaves an effect as much data as it has rows. Their mean there
weighs the leaf's integral within its block, and their mean in the block weighs the block's. The
result is the multilevel pseudo-likelihood (Rabe-Hesketh and Skrondal 2006).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_composite.calibration.effects.joint import Joint
from pymc_composite.calibration.effects.roles import Roles

# Leaves of up to this many effects are integrated on a grid.
MAX_GRID_DIMENSION = 3


@dataclass(frozen=True)
class EffectBlocks:
    """The block, leaf and colour of each nested effect, and the pattern of their Hessian.

    The effects are in the order of elimination: leaves first, so that no entry fills in.
    """

    columns: np.ndarray  # the place of each effect in a position
    block: np.ndarray  # of each effect
    leaf: np.ndarray  # of each effect, or -1
    term_block: np.ndarray  # of each term of the joint density, or -1
    term_leaf: np.ndarray
    colour: np.ndarray  # of each effect
    pattern: sparse.csc_array
    # For each entry of the pattern: the colour to move, and the row of the gradient that tells it.
    sources: tuple[np.ndarray, np.ndarray]

    @classmethod
    def of(cls, joint: Joint, point: np.ndarray, roles: Roles) -> Self:
        """Find the structure by moving effects, and seeing which terms change."""
        columns = joint.columns(roles.nested)
        variable = np.repeat(roles.nested, [len(joint.flat.spans[name]) for name in roles.nested])
        reads, colour = _incidence(joint, point, roles)
        links = (reads.T @ reads + sparse.eye_array(len(columns))).tocsr()
        block, leaf = _components(links), _leaves(links, variable)

        order = np.lexsort([np.diff(links.indptr), leaf < 0])
        pattern = sparse.csc_array(links[order][:, order])
        pattern.sort_indices()
        term_block, term_leaf = (
            (reads * (x + 1)).max(axis=1).toarray().astype(int) - 1 for x in (block, leaf)
        )
        columns, block, leaf, colour = (x[order] for x in (columns, block, leaf, colour))
        if (sources := _sources(pattern, colour)) is None:  # effects cross within a block
            colour = rank_within(block)
            sources = _sources(pattern, colour)
        assert sources is not None
        return cls(columns, block, leaf, term_block, term_leaf, colour, pattern, sources)

    @cached_property
    def coarse_ranks(self) -> list[np.ndarray]:
        """The coarsest effect of each block that has any above its leaves, the next, and so on."""
        coarse = np.flatnonzero(self.leaf < 0)[::-1]
        rank = rank_within(self.block[coarse])
        return [coarse[rank == k] for k in range(rank.max(initial=-1) + 1)]


def rank_within(groups: np.ndarray) -> np.ndarray:
    """Rank the members of each group in their order, from 0."""
    return pd.Series(groups).groupby(groups).cumcount().to_numpy()


def sums_within(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Sum values within each of `count` groups, leaving out those of group -1."""
    return np.bincount(groups + 1, values, count + 1)[1:]


def _incidence(
    joint: Joint, point: np.ndarray, roles: Roles
) -> tuple[sparse.csr_array, np.ndarray]:
    """Find the sparse matrix of which effects each term reads, and each effect's colour."""
    counted = joint.weights(1.0, roles.nested) > 0
    index = np.full(len(point), -1)
    index[joint.columns(roles.nested)] = np.arange(len(joint.columns(roles.nested)))
    colour, terms, effects = np.zeros(index.max() + 1, int), list[np.ndarray](), []
    for name in roles.nested:
        span = joint.flat.spans[name]
        table, rank = span.reshape(joint.flat.shapes[name]), rank_within(roles.owners[span])
        # Most often one axis runs over the groups. Failing that, no term reads two clusters.
        splits = [
            list(np.moveaxis(table, axis, -1).reshape(-1, table.shape[axis]))
            for axis in np.argsort(table.shape)[::-1]
        ]
        for split in (*splits, [span[rank == k] for k in range(rank.max() + 1)]):
            found = []
            for members in split:
                if (read := _member_read(joint, point, members, counted)) is None:
                    break
                found.append(read)
            else:
                break
        else:
            raise ValueError(
                f"The prior of {name!r} ties the effects of different clusters together. Give "
                "them independent priors, or choose `clusters` that each hold whole effects."
            )
        for members, read in zip(split, found, strict=True):
            colour[index[members]] = len(terms)
            terms.append(np.flatnonzero(read >= 0))
            effects.append(index[members[read[read >= 0]]])
    entries = np.concatenate(terms), np.concatenate(effects)
    return sparse.csr_array((np.ones(len(entries[0])), entries), (joint.size, len(colour))), colour


def _member_read(
    joint: Joint, point: np.ndarray, members: np.ndarray, counted: np.ndarray
) -> np.ndarray | None:
    """Find which of the `members` each term reads, or -1. Return None if a term reads two.

    Moving all the members whose index has a given binary digit reveals that digit for every term at
    once, so the number of evaluations grows only with the log of the number of members.
    """
    before, read = joint.terms(point), np.zeros(joint.size, int)

    def changed(moved: np.ndarray) -> np.ndarray:
        flags = np.zeros(joint.size, bool)
        for step in 0.01, 1e3, 1e8:  # in large units, a short step is lost to rounding
            there = point.copy()
            there[moved] += step
            after = joint.terms(there)
            flags |= (after != before) & np.isfinite(after)
        return flags & counted

    for digit in range(len(members).bit_length()):
        is_set = np.arange(len(members)) >> digit & 1 == 1
        ones, zeros = changed(members[is_set]), changed(members[~is_set])
        if (ones & zeros).any():
            return None
        read += ones << digit
    return np.where(ones | zeros, read, -1)


def _components(links: sparse.csr_array) -> np.ndarray:
    return sparse.csgraph.connected_components(links, directed=False)[1].astype(int)


def _leaves(links: sparse.csr_array, variable: np.ndarray) -> np.ndarray:
    """Find the leaves, by setting the coarsest variables aside until the parts are small."""
    names, sizes = np.unique(variable, return_counts=True)
    is_leaf, leaf = np.ones(len(variable), bool), np.full(len(variable), -1)
    for name in names[np.argsort(sizes, kind="stable")]:
        leaf[is_leaf] = _components(links[is_leaf][:, is_leaf])
        if np.bincount(leaf[is_leaf]).max() <= MAX_GRID_DIMENSION:
            break
        if (is_leaf & (variable != name)).any():
            is_leaf &= variable != name
    return np.where(is_leaf, leaf, -1)


def _sources(pattern: sparse.csc_array, colour: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Choose for each Hessian entry the colour to move, and the row of the gradient to read.

    The entry, or its mirror image, must be the only one of its colour in that row. Return None if
    some entry has no such row.
    """
    entries = pattern.tocoo()
    low, high = np.sort([entries.row, entries.col], axis=0)
    counts = np.zeros((len(colour), colour.max() + 1), int)
    np.add.at(counts, (entries.row, colour[entries.col]), 1)
    in_low, in_high = counts[low, colour[high]] == 1, counts[high, colour[low]] == 1
    if not (in_low | in_high).all():
        return None
    return colour[np.where(in_low, high, low)], np.where(in_low, low, high)


class ScaledWeights(NamedTuple):
    """Factors for the terms of the joint density, which hold the sample weights already."""

    within: np.ndarray  # these leave a mean weight of 1 in each leaf
    between: np.ndarray  # the weight of each term's leaf, block or unit, with a mean of 1
    effects: np.ndarray  # the same for each effect


def scaled_weights(joint: Joint, blocks: EffectBlocks, sample: np.ndarray) -> ScaledWeights:
    """Factor each unit's sample weight into its share of its leaf, and the weight of that leaf."""
    counted = 1.0 * (sample > 0)
    overall = sample.sum() / counted.sum()

    def means(groups: np.ndarray, count: int) -> np.ndarray:
        """Average the positive weights in each group, with a last entry for group -1."""
        total, members = (sums_within(groups[joint.units], x, count) for x in (sample, counted))
        return np.append(np.where(members > 0, total / np.maximum(members, 1), overall), overall)

    by_leaf = means(blocks.term_leaf, blocks.leaf.max() + 1)
    by_block = means(blocks.term_block, blocks.block.max() + 1)

    def level(leaf: np.ndarray, block: np.ndarray) -> np.ndarray:
        return np.where(leaf >= 0, by_leaf[leaf], by_block[block])

    between, within = level(blocks.term_leaf, blocks.term_block), np.ones(joint.size)
    alone = joint.units.start + np.flatnonzero((blocks.term_block[joint.units] < 0) & (sample > 0))
    between[alone] = sample[alone - joint.units.start]
    within[joint.units] = 1 / between[joint.units]
    return ScaledWeights(within, between / overall, level(blocks.leaf, blocks.block) / overall)
