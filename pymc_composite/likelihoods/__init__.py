"""Ready-made clues: pairs, blocks, conditionals and Gaussian fields."""
