"""The source keeps to the layout that the contributors' guide describes."""

import ast
import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "pymc_composite"
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}


def nodes_of(path, kind):
    return [node for node in ast.walk(TREES[path]) if isinstance(node, kind)]


def imports_of(path):
    for node in nodes_of(path, ast.Import):
        yield from (alias.name for alias in node.names)
    for node in nodes_of(path, ast.ImportFrom):
        assert node.level == 0, f"{path} has a relative import"
        yield node.module


def test_imports_follow_the_layout():
    guide = (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| \d \| (.*?) \|", guide, re.MULTILINE)
    rows = [re.findall(r"`([\w/]+?)/?`", cell) for cell in cells]
    order = [module for row in rows for module in row]

    def listed(parts):
        return "/".join(parts[:2]) if "/".join(parts[:2]) in order else parts[0]

    for path in TREES:
        own = listed(path.relative_to(SOURCE).with_suffix("").parts)
        for name in imports_of(path):
            package, *rest = f"{name}.__init__".split(".")
            module = listed(rest)
            if package == "pymc_composite":
                assert order.index(module) <= order.index(own), f"{path} imports {name}"
            elif own in rows[0]:
                assert package not in ("pymc", "pytensor"), f"{path} imports {name}"


def test_the_engine_is_reached_only_through_its_front():
    outside = [path for path in TREES if path.parent.name != "_density"]
    assert [
        p for p in outside for name in imports_of(p) if "pymc_composite._density." in name
    ] == []


def test_every_folder_has_its_tests():
    folders = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    assert folders <= {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}


def test_no_two_classes_share_a_name():
    names = Counter(node.name for path in TREES for node in nodes_of(path, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_one_module_touches_private_names_of_other_libraries():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    paths = [path for path in TREES if path.name != "upstream.py"]
    ours = {"_replace", "_asdict", "_fields"}  # of a named tuple
    for path in paths:
        ours |= {node.name for node in nodes_of(path, ast.FunctionDef)}
        ours |= {node.id for node in nodes_of(path, ast.Name) if isinstance(node.ctx, ast.Store)}
        ours |= {n.attr for n in nodes_of(path, ast.Attribute) if ast.unparse(n.value) == "self"}
    for path in paths:
        foreign = [n for n in nodes_of(path, ast.ImportFrom) if "pymc_composite" not in n.module]
        used = {part for node in foreign for part in node.module.split(".")}
        used |= {alias.name for node in foreign for alias in node.names}
        used |= {node.attr for node in nodes_of(path, ast.Attribute)} - ours
        assert not set(filter(is_private, used)) | {"nutpie", "jit_fn"} & used, path
