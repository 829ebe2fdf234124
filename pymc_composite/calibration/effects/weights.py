"""Survey weights in a model with effects, whose scale must not decide how much an effect shrinks.

They are scaled to a mean of 1 within each leaf, so that an effect has as much data as it has rows.
Their mean there weighs the leaf's integral within its block, and their mean in the block weighs
the block's. The result is the multilevel pseudo-likelihood.
"""

from typing import NamedTuple

import numpy as np

from pymc_composite.calibration.effects.blocks import EffectBlocks, sums_within
from pymc_composite.calibration.effects.joint import Joint


class ScaledWeights(NamedTuple):
    """Factors for the terms of the joint density, which hold the sample weights already."""

    within: np.ndarray  # these leave a mean weight of 1 in each leaf
    between: np.ndarray  # the weight of each term's leaf, block or unit, with a mean of 1
    effects: np.ndarray  # the same for each effect


def scaled_weights(joint: Joint, blocks: EffectBlocks, sample: np.ndarray) -> ScaledWeights:
    """Part each unit's sample weight into its share of its leaf, and the weight of that leaf."""
    counted = 1.0 * (sample > 0)
    overall = sample.sum() / counted.sum()

    def means(groups: np.ndarray, count: int) -> np.ndarray:
        """End with an entry for group -1."""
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
