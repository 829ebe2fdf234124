"""Describe the public interface. As a script, write that of the installed release to a file."""

import dataclasses
import inspect
import json
import sys
from pathlib import Path

import pymc_composite as pmc


def parameters(function):
    """Each parameter as "name", "name=default" or "**name", with "*" before keyword-only ones."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = [str(p) for p in bare]
    keyword_only = [i for i, p in enumerate(bare) if p.kind is p.KEYWORD_ONLY]
    if keyword_only:
        text.insert(keyword_only[0], "*")
    return text


def members(cls):
    """The parameters of each public method, and None for each attribute."""
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    names = {*fields, *vars(cls), *inspect.get_annotations(cls)}
    return {
        name: parameters(member) if callable(member := getattr(cls, name, None)) else None
        for name in sorted(names)
        if not name.startswith(("_", "set_"))  # scikit-learn generates the `set_*_request`
    }


def describe(name):
    item = getattr(pmc, name)
    is_callable = not (inspect.isclass(item) and issubclass(item, dict | Warning))
    return {
        "parameters": parameters(item) if is_callable else None,
        "members": members(item) if inspect.isclass(item) else {},
    }


if __name__ == "__main__":
    names = sorted([*pmc.__all__, "CompositeClassifier"])
    rows = (f"{json.dumps(name)}: {json.dumps(describe(name))}" for name in names)
    with Path(sys.argv[1]).open("x") as file:
        file.write("{\n" + ",\n".join(rows) + "\n}\n")
