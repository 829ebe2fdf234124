"""The `pm.Data` that a simulator changes, as inputs of a compiled function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.sharedvalue import SharedVariable

from pymc_composite._data.tables import as_floats
from pymc_composite._pymc.symbolic import is_discrete
from pymc_composite.errors import listing


@dataclass(frozen=True)
class ChangingData:
    """Stand-ins for some `pm.Data` and for the lengths of their dims. The model is never set."""

    model: pm.Model
    names: tuple[str, ...]
    data_inputs: dict[SharedVariable, pt.TensorVariable]

    @classmethod
    def of(cls, model: pm.Model, example: Any) -> Self:
        """Choose the data that `example`, one result of a simulator, names."""
        known = [v.name for v in model.data_vars if isinstance(v, SharedVariable)]
        if not isinstance(example, Mapping) or not set(example) <= set(known):
            raise ValueError(
                "`simulate` must return a mapping from names of the model's `pm.Data` "
                f"({listing(known) or 'it has none'}) to new values. Declare the observations as "
                "`pm.Data`, so that every use of them follows."
            )
        dims = [dim for name in example for dim in model.named_vars_to_dims.get(name, ())]
        shared = [*(model[name] for name in example), *(model.dim_lengths.get(d) for d in dims)]
        data_inputs = {
            v: pt.tensor(dtype=v.dtype, shape=(None,) * v.type.ndim)
            for v in shared
            if isinstance(v, SharedVariable)
        }
        return cls(model, tuple(example), data_inputs)

    @property
    def current(self) -> list[np.ndarray]:
        """The model's own values, in the order of the data_inputs."""
        return [np.array(v.get_value(), dtype=v.dtype, order="C") for v in self.data_inputs]

    def like_the_model(self, data: Mapping[str, Any]) -> list[np.ndarray]:
        """Give `arguments` that must also have the shapes of the model's own data."""
        arguments = self.arguments(data)
        found, wanted = ([x.shape for x in values] for values in (arguments, self.current))
        if found != wanted:
            raise ValueError(f"`simulate` gave shapes {found}, but the data have {wanted}.")
        return arguments

    def arguments(self, data: Mapping[str, Any]) -> list[np.ndarray]:
        """Check one simulated data set, and put it in the order of the data_inputs."""
        if set(data) != set(self.names) or not data:
            raise ValueError(f"`simulate` must return the same names each time, not {list(data)}.")
        values: dict[Any, Any] = {}
        for name, given in data.items():
            variable, array = self.model[name], as_floats(given, f"The simulated {name!r}")
            whole = is_discrete(variable)
            exact = np.isfinite(array).all() and (not whole or (array == array.round()).all())
            if array.ndim != variable.type.ndim or not exact:
                raise ValueError(
                    f"The simulated {name!r} must have {variable.type.ndim} axes, and hold finite "
                    f"numbers of type {variable.dtype}, as the model's does."
                )
            dims = self.model.named_vars_to_dims.get(name, ())
            values[variable] = array
            values |= dict(zip(map(self.model.dim_lengths.get, dims), array.shape, strict=False))
        return [np.array(values[v], dtype=v.dtype, order="C") for v in self.data_inputs]
