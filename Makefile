PYTHON ?= python3
BIN := .venv/bin
LINKS := build/links/llamita

.PHONY: install serve test lint clean gpu-check gpu-compile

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

# On a GPU: its tests, then timings. It installs nothing, so a box with torch, Triton, transformers and pytest will do.
gpu-check: $(LINKS)
	PYTHONPATH=$(abspath $(dir $(LINKS))) $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check

# Without a GPU: every Triton kernel, tile and weight format, compiled for sm_80, sm_90 and gfx942.
gpu-compile: install
	$(BIN)/python tests/gpu/compile_kernels.py
