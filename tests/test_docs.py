"""The README prints what it says, and the manual's tables agree with the source."""

import re
from pathlib import Path

import pytest

import pymc_composite as pmc

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


def read(path):
    return path.read_text(encoding="utf-8")


def first_block(language):
    text = read(ROOT / "README.md")
    return re.search(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


def numbers(text):
    return [float(x) for x in re.findall(r"-?\d+\.\d+", text)]


@pytest.mark.slow
def test_the_readme_prints_what_it_shows(capsys):
    exec(compile(first_block("python"), "README.md", "exec"), {})
    printed = [x for x in capsys.readouterr().out.splitlines() if " kg" in x]
    shown = numbers(first_block("text"))
    assert shown
    # The end of a 95% interval has a Monte Carlo error of about 0.1 here.
    assert numbers("\n".join(printed)) == pytest.approx(shown, abs=0.45)


def test_every_public_name_is_listed_and_has_an_example():
    listed = re.findall(r"^   (\w+)$", read(DOCS / "api.rst"), re.MULTILINE)
    assert sorted(listed) == sorted([*pmc.__all__, "CompositeClassifier"])
    assert [name for name in listed if ">>>" not in getattr(pmc, name).__doc__] == []


def test_the_tests_of_the_paper_exist():
    tests = "".join(read(path) for path in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", read(DOCS / "paper.md"))
    assert named
    assert [name for name in named if f"def {name}(" not in tests] == []


def test_every_example_is_run():
    runners = read(ROOT / "Makefile") + read(ROOT / "tests" / "test_examples.py")
    for path in (ROOT / "examples").glob("*.py"):
        assert f'load("{path.stem}")' in runners or f"examples/{path.name}" in runners
