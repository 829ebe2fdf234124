"""How often a fit's 95% interval holds the prevalence, with all labels, a few or none.

Run `python -m tests.studies.latent_classes [REPEATS] [SCENARIO ...]`. Each model is built as a user
builds it. Its density is then given to the library's own NUTS, which compiles once for all of them.
"""

import contextlib
import sys

import numpy as np
import pymc as pm
from scipy import special

import pymc_composite as pmc
from pymc_composite import _density as engine

PREVALENCE, PATIENTS, TESTS = 0.3, 400, 5
# The number of labels, and the kind of test.
SCENARIOS = {
    "all": (PATIENTS, "normal"),
    "few": (20, "normal"),
    "none": (0, "normal"),
    "binary": (0, "binary"),
}


def simulated_model(labelled, kind, rng):
    ill = 1 * (rng.random(PATIENTS) < PREVALENCE)
    if kind == "normal":  # with a correlation of 0.5, which the model is never told
        noise = (rng.normal(size=(PATIENTS, 1)) + rng.normal(size=(PATIENTS, TESTS))) / 2**0.5
        z = 2.5 * ill[:, None] + noise
    else:
        z = rng.random((PATIENTS, TESTS)) < np.where(ill, 0.8, 0.15)[:, None]

    def clues(j):
        if kind == "normal":
            mean = pm.Normal("mean", 0, 3, shape=(2, TESTS))
            dist = pm.Normal.dist(mean[j], pm.LogNormal("sd", 0, 0.5, shape=TESTS))
        else:
            dist = pm.Bernoulli.dist(pm.Beta("rate", 1, 1, shape=(2, TESTS))[j])
        return pmc.Clue("z", dist, z, clue_axis=1)

    labels = [*ill[:labelled], *[None] * (PATIENTS - labelled)]
    with pm.Model() as model:
        share = pm.Beta("share", 1, 1)
        options = {"observed": labels, "prior": [1 - share, share], "progressbar": False}
        pmc.SuperCompositeEvidence("kind", clues, [0, 1], per_replicate=True, **options)
    return model


def intervals(models):
    flats = []
    for model in models:
        with contextlib.suppress(ValueError):  # a refusal
            flats.append(engine.flatten(engine.ModelParts.of(model).frozen()))
    programs = engine.compile_all([engine.Objective.of(flat) for flat in flats])
    for seed, (flat, (program, arguments)) in enumerate(zip(flats, programs, strict=True)):
        density = program.density(flat.start([]), arguments, sampled=True)
        mode = engine.find_mode(density, np.random.default_rng(seed), pairs=0)
        sampling = engine.Sampling(draws=600, tune=200, chains=2, seed=seed)
        chains = engine.sample(density, sampling, mode)
        yield special.expit(np.quantile(chains.rows[:, flat.spans["share"]], [0.025, 0.975]))


def main(repeats=100, *names):
    for name in names or SCENARIOS:
        rngs = np.random.default_rng(list(SCENARIOS).index(name)).spawn(int(repeats))
        low, high = np.transpose(
            list(intervals(simulated_model(*SCENARIOS[name], r) for r in rngs))
        )
        covered, width = ((low < PREVALENCE) & (high > PREVALENCE)).mean(), (high - low).mean()
        print(f"{name}: covers {covered:.1%}, width {width:.3f}, {len(rngs) - len(low)} refused")
        print(f"  centres: mean {(low + high).mean() / 2:.3f}, sd {(low + high).std() / 2:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
