"""The manual's code runs, and its tables agree with the source."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import pymc_composite as pmc

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def read(path):
    return path.read_text(encoding="utf-8")


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))] if code_of(page)],
    ids=lambda page: page.stem,
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page.name, "exec"), {})
    plt.close("all")


def test_every_public_name_is_listed_and_has_an_example():
    listed = re.findall(r"^   (\w+)$", read(DOCS / "api.rst"), re.MULTILINE)
    assert sorted(listed) == sorted([*pmc.__all__, "CompositeClassifier"])
    assert [name for name in listed if ">>>" not in getattr(pmc, name).__doc__] == []


def test_the_tests_of_the_paper_exist():
    tests = "".join(read(path) for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", read(DOCS / "paper.md"))
    assert named
    assert [name for name in named if f"def {name}(" not in tests] == []


def test_every_example_is_listed_and_run():
    runners = read(ROOT / "Makefile") + read(ROOT / "tests" / "test_examples.py")
    for path in (ROOT / "examples").glob("*.py"):
        assert f"`{path.stem}`" in read(DOCS / "examples.md")
        assert f'load("{path.stem}")' in runners or f"examples/{path.name}" in runners
