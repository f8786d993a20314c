PYTHON ?= python3
BIN := .venv/bin
LINKS := build/links/llamita

.PHONY: install serve test lint clean

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard kernels/cpu/csrc/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: install
	$(BIN)/llamita serve

test: install
	$(BIN)/pytest

lint: install $(LINKS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package llamita

# The three source folders under their installed names, for mypy and for running without an install.
$(LINKS):
	mkdir -p $@
	ln -s ../../../kernels ../../../model ../../../server $@/

clean:
	rm -rf .venv build dist *.egg-info kernels/cpu/*.so
