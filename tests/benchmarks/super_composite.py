"""How compile time and the gradient's cost grow with the number of hypotheses."""

import numpy as np
import pymc as pm
import pytensor

import pymc_composite as pmc
from tests.benchmarks.odds import CLUES, THETA, WEIGHTS, clues
from tests.benchmarks.timing import once, side_by_side

COUNTS = 5, 25, 100, 200


def build(count):
    with pm.Model() as model:
        hypotheses, weights = dict(enumerate(THETA[:count])), WEIGHTS[:, : count - 1]
        pmc.SuperCompositeEvidence("h", clues, hypotheses, weights=weights, progressbar=False)
    return model


def compiled_gradient(model):
    outputs = [model.logp(), model.dlogp()]
    function = model.compile_fn(outputs, inputs=model.value_vars, point_fn=False)
    function.trust_input = True
    point = model.initial_point()
    values = [point[x.name] for x in model.value_vars]
    function(*values)
    return lambda: function(*values)


def main():
    gradients, rows = {}, {}
    with pytensor.config.change_flags(numba__cache=False):
        compiled_gradient(build(3))  # what any first model pays is charged to none
        for count in COUNTS:
            model, building = once(lambda count=count: build(count))
            gradients[count], compiling = once(lambda model=model: compiled_gradient(model))
            rows[count] = building, compiling
    seconds = side_by_side(gradients)
    print(f"Figure 5 with {2 * CLUES} nuisance parameters per hypothesis")
    print("hypotheses  build, s  compile, s  both, ratio  gradient, µs  per rival, µs")
    for count, (building, compiling) in rows.items():
        ratio, micro = np.sum(rows[count]) / np.sum(rows[COUNTS[0]]), 1e6 * seconds[count]
        print(
            f"{count:10}{building:10.1f}{compiling:12.1f}{ratio:13.2f}{micro:14.0f}"
            f"{micro / (count - 1):15.1f}"
        )


if __name__ == "__main__":
    main()
