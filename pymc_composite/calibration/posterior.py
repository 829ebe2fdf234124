"""The posterior of an adjusted model, compiled once for any data and any adjustment."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pytensor

from pymc_composite._density import (
    Density,
    FlatModel,
    ModelParts,
    Objective,
    Program,
    flatten,
    in_place_of,
    program_of,
)
from pymc_composite.calibration.adjustment import Adjustment, adjusted_model
from pymc_composite.calibration.changing_data import ChangingData
from pymc_composite.calibration.effects.stretch import EffectsAdjustment
from pymc_composite.calibration.likelihood import Likelihood


@dataclass(frozen=True)
class AdjustedPosterior:
    """The very model that `calibrate` makes, for its pilots and for `simulation_study`."""

    likelihood: Likelihood
    _programs: dict[Hashable, tuple[Program, FlatModel]] = field(default_factory=dict)

    def density(
        self, adjustment: Adjustment | EffectsAdjustment, arguments: Sequence[np.ndarray]
    ) -> tuple[Density, FlatModel]:
        """Give the posterior of one data set, ready to be sampled, and the model that it is of."""
        fields = adjustment._asdict().items()
        numbers = {k: np.array(x, order="C") for k, x in fields if isinstance(x, np.ndarray)}
        if (key := (getattr(adjustment, "layout", None), *numbers)) not in self._programs:
            self._programs[key] = self._program(adjustment, numbers)
        (program, flat), given = self._programs[key], [*arguments, *numbers.values()]
        return program.density(self.likelihood.whole_start, given, sampled=True), flat

    def _program(
        self, adjustment: Adjustment | EffectsAdjustment, example: dict[str, np.ndarray]
    ) -> tuple[Program, FlatModel]:
        # With effects, the arrays change size from one data set to the next.
        is_fixed, likelihood = isinstance(adjustment, Adjustment), self.likelihood
        numbers = {
            k: pytensor.shared(x, shape=x.shape if is_fixed else None) for k, x in example.items()
        }
        model = adjusted_model(likelihood, adjustment._replace(**numbers))
        data = ChangingData.of(model, dict.fromkeys(likelihood.data.names))
        data_inputs = data.data_inputs | {x: x.type() for x in numbers.values()}
        parts = ModelParts.of(model)
        parts = parts.frozen(
            {x: in_place_of(x, data_input) for x, data_input in data_inputs.items()}
        )
        values = [*data.current, *example.values()]
        flat = flatten(parts, list(data_inputs.values()), values, limit=None)
        return program_of(Objective.of(flat)), flat
