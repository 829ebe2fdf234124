"""A program written against any release keeps working."""

import json
from pathlib import Path

import pytest

from tests.release.interface import describe

PINS = [
    pytest.param(name, then, id=f"{path.stem}-{name}")
    for path in sorted(Path(__file__).parent.glob("*.json"))
    for name, then in json.loads(path.read_text()).items()
]
# What `**options` passed on to `godambe`, and so must be accepted by name.
OPTIONS = [
    "neighbours=None",
    "window=None",
    "grid=None",
    "simulate=None",
    "simulations=1000",
    "small_sample=None",
    "potentials=None",
    "random_seed=None",
    "progressbar=True",
]
# Defaults that have changed, each with its upgrade step in the changelog.
CHANGED = {"small_sample=False": "small_sample=None", "method='bridge'": "method=None"}


def positional(parameters):
    kept = parameters[: parameters.index("*")] if "*" in parameters else parameters
    return [p for p in kept if not p.startswith("**")]


def breaks(then, now):
    """List the parameters through which an old call could fail, or mean something else."""
    if "**options" in then and "**options" not in now:
        then = [p for p in then if p != "**options"] + OPTIONS
    then = [CHANGED.get(p, p) for p in then]
    lost = [p for p in then if p != "*" and p not in now]
    moved = [p for i, p in enumerate(positional(then)) if positional(now)[i : i + 1] != [p]]
    required = [p for p in now if p not in then and "=" not in p and p[0] not in "*_"]
    return sorted({*lost, *moved, *required})


@pytest.mark.parametrize(("name", "then"), PINS)
def test_a_released_name_is_as_it_was(name, then):
    now = describe(name)
    assert set(then["members"]) <= set(now["members"])
    assert breaks(then["parameters"] or [], now["parameters"] or []) == []
    for member, parameters in then["members"].items():
        assert (parameters is None) == (now["members"][member] is None)
        assert breaks(parameters or [], now["members"][member] or []) == []


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (["a", "b=1", "new=0", "*", "d=3", "c=2"], []),
        (["a", "*", "b=1", "c=2"], ["b=1"]),
        (["a", "b=1", "*", "c=5"], ["c=2"]),
        (["a", "b=1", "*", "c=2", "d"], ["d"]),
    ],
)
def test_the_pin_tells_additions_from_breaks(now, broken):
    assert breaks(["a", "b=1", "*", "c=2"], now) == broken
