"""Random numbers: one seed for a call, and a separate stream for each use of it."""

import numpy as np

from pymc_composite._pymc.types import Seed

_STREAMS = ("mode", "points", "nuts", "smc", "refit", "pilot")


def resolve_seed(random_seed: Seed) -> int:
    """Draw one integer from a seed, or from a generator, which moves on."""
    return int(np.random.default_rng(random_seed).integers(2**63))


def stream_seed(seed: int, round_number: int, stream: str) -> int:
    """Give the seed of one use of random numbers, which is fresh in each round."""
    entropy = [seed, round_number, _STREAMS.index(stream)]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])
