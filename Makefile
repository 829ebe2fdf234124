# Every target sets up what it needs. Only `make` and some Python 3 have to be there.
UV := .tools/bin/uv
RUN := $(UV) run --frozen
PYTEST := pytest -n 2 --dist worksteal

# uv needs to find Python 3.12 or later, and pyenv keeps its inactive versions off PATH.
empty :=
export PATH := $(PATH):$(subst $(empty) ,:,$(wildcard $(HOME)/.pyenv/versions/3.1[2-9]*/bin))

.PHONY: demo test test-slow test-3.13 test-lowest lint docs install-check

demo: $(UV)
	$(RUN) python examples/epilepsy.py
	$(RUN) python examples/diabetes.py

test: $(UV)
	$(RUN) $(PYTEST) -m "not slow"

test-slow: $(UV)
	$(RUN) $(PYTEST) -m slow

test-3.13: $(UV)
	UV_PROJECT_ENVIRONMENT=.tools/3.13 $(RUN) --python 3.13 $(PYTEST) -m "not slow"

test-lowest: $(UV)
	$(UV) venv --clear --python 3.12 .tools/lowest
	.tools/lowest/bin/python .ci/lower-bounds > .tools/lowest.txt
	$(UV) pip install --quiet --python .tools/lowest --requirements .tools/lowest.txt -e .
	.tools/lowest/bin/$(PYTEST) -m "not slow"

docs: $(UV)
	$(RUN) sphinx-build -M html docs docs/_build --quiet --fail-on-warning --fresh-env --jobs 2

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

install-check: $(UV)
	bash .ci/install-check

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
