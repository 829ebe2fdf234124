# Every target sets up what it needs. Only `make` and some Python 3 have to be there.
UV := .tools/bin/uv
RUN := $(UV) run --frozen

# uv needs to find Python 3.12 or later, and pyenv keeps its inactive versions off PATH.
empty :=
export PATH := $(PATH):$(subst $(empty) ,:,$(wildcard $(HOME)/.pyenv/versions/3.1[2-9]*/bin))

.PHONY: demo test test-slow lint install-check

demo: $(UV)
	$(RUN) python examples/epilepsy.py
	$(RUN) python examples/diabetes.py

test: $(UV)
	$(RUN) pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(UV)
	$(RUN) pytest -n 2 --dist worksteal -m slow

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

install-check: $(UV)
	bash .ci/install-check

$(UV):
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
