"""Type aliases for the arguments that many public functions share, such as `random_seed`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pytensor.graph.basic import Variable

# `ArrayLike` includes pandas and xarray objects, whose labels are used.
type TensorLike = ArrayLike | Variable
type Seed = int | Sequence[int] | np.random.SeedSequence | np.random.Generator | None
# Starting values on the natural scale, by variable or by its name.
type Initvals = Mapping[str, ArrayLike] | Mapping[Variable, ArrayLike] | None
# Values of θ by label, or values that label themselves.
type Hypotheses = Mapping[Any, object] | Iterable[object]
# A label for each unit, or such labels for each observed variable by name.
type Clusters = Iterable[Hashable] | Mapping[str, Iterable[Hashable]] | None
# Whether each `pm.Potential` is prior or likelihood.
type Potentials = Literal["prior", "likelihood"] | Mapping[str, str] | None
