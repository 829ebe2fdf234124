"""The four laws of calibration, over Bambi's families and response helpers.

Name the kinds of effects, the models, or both. "unsampled" leaves out the third law. A figure above
1 breaks its law.
"""

import logging
import sys
import warnings

import pymc_composite as pmc
from tests.laws import EFFECTS, MODELS, departures

if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", pmc.CompositeWarning)
    for effects in [k for k in EFFECTS if k in sys.argv] or EFFECTS:
        for name in [k for k in MODELS if k in sys.argv] or MODELS:
            try:
                found = departures(name, effects, sample="unsampled" not in sys.argv)
                line = "  ".join(f"law {law}: {found[law]:.2f}" for law in sorted(found))
                line += "  BROKEN" * bool(not max(found.values()) <= 1)
            except Exception as error:
                line = f"FAILED {type(error).__name__}: {str(error)[:300]}"
            print(f"{effects:7}{name:32}{line}", flush=True)
