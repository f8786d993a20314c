PYTHON ?= python3
BIN := .venv/bin
LINKS := build/links/llamita

.PHONY: install serve test lint clean package-check ray-check gpu-check gpu-compile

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

# A wheel from the sdist, a git install and an install with no compiler each serve from a new environment.
package-check: install
	$(BIN)/pytest tests/check_package.py

# Two replicas on Ray Serve. Its namespaces have only loopback, and take Ray's processes with them when they end.
ray-check: .venv/ray-installed
	$(BIN)/python -c 'from llamita.model.folder import locate; from llamita.server.settings import Settings; locate(Settings.model)'
	unshare --map-root-user --net --pid --fork --mount-proc --kill-child \
		sh -c 'ip link set lo up && exec $(BIN)/pytest tests/check_replicas.py'

.venv/ray-installed: .venv/installed
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,ray]'
	touch $@

# The three source folders under their installed names, for mypy and for running without an install.
$(LINKS):
	mkdir -p $@
	ln -s ../../../kernels ../../../model ../../../server $@/

clean:
	rm -rf .venv build dist *.egg-info kernels/cpu/*.so

# On a GPU: its tests, then timings. It installs nothing, so a box with torch, Triton, transformers and pytest will do.
gpu-check: $(LINKS)
	PYTHONPATH=$(abspath $(dir $(LINKS))) $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check $(GPU_CHECK)

# Without a GPU: every Triton kernel, tile and weight format, compiled for sm_80, sm_90 and gfx942.
gpu-compile: install
	$(BIN)/python tests/gpu/compile_kernels.py
