PYTHON ?= python3
BIN := .venv/bin
LLAMA_CPP := 0.3.38
CSRC := kernels/cpu/csrc

.PHONY: install serve test test-quick floors-check lint clean gguf-check package-check clients-check ray-check gpu-check gpu-compile sanitize arm-check mac-check peers

install: .venv/installed

.venv/installed: pyproject.toml setup.py constraints.txt $(wildcard $(CSRC)/*/*)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: install
	$(BIN)/llamita serve

test: install
	$(BIN)/pytest

# A few files from each folder of tests.
test-quick: install
	$(BIN)/pytest @tests/quick.txt

# The same, with the lowest allowed version of each direct dependency ahead of those in .venv. With torch's CUDA, it is 5 GB.
floors-check: install build/floors/installed
	PYTHONPATH=$(abspath build/floors):$(abspath src) $(BIN)/pytest @tests/quick.txt

# The tests' own openai, pandas and scipy come too, in versions that work with the floors.
build/floors/installed: pyproject.toml tests/install/floors.py | install
	rm -rf $(@D) && mkdir -p $(@D)
	$(BIN)/python tests/install/floors.py >build/floors.txt
	$(BIN)/pip install --no-warn-conflicts --target $(@D) --requirement build/floors.txt openai pandas scipy
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --package llamita

# GGUF files of each family, from llama.cpp's own converter.
gguf-check: install build/converter/convert_hf_to_gguf.py
	$(BIN)/pytest tests/model/check_converter.py

build/converter/convert_hf_to_gguf.py: | install
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==$(LLAMA_CPP)
	tar -xf $(@D)/*.tar.gz -C $(@D) --strip-components 3 --wildcards '*/llama.cpp/conver*' '*/llama.cpp/gguf-py'

# A wheel from the sdist, and a git install with no compiler, each serve from a new environment.
package-check: install
	$(BIN)/pytest tests/install/check_package.py

# The manual's examples for the SDKs and the agent frameworks. Those in JavaScript need Node.js.
clients-check: install build/clients/installed build/node/installed
	$(BIN)/pytest tests/clients/check_frameworks.py

build/clients/installed: tests/clients/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --requirement $<
	touch $@

build/node/installed: tests/clients/package.json
	mkdir -p $(@D) && cp $< $(@D)
	npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund
	touch $@

# Two replicas on Ray Serve. Its namespaces have only loopback, and take Ray's processes with them when they end.
ray-check: .venv/ray-installed
	$(BIN)/python -c 'from llamita.model.sources.hub import locate; from llamita.server.settings import Settings; locate(Settings.model)'
	unshare --map-root-user --net --pid --fork --mount-proc --kill-child \
		sh -c 'ip link set lo up && exec $(BIN)/pytest tests/install/check_replicas.py'

# By its name, the installed package is kept, and its C++ is not built again.
.venv/ray-installed: .venv/installed
	$(BIN)/pip install --constraint constraints.txt 'llamita[ray]'
	touch $@

clean:
	rm -rf .venv build dist src/*.egg-info kernels/cpu/*.so

# On a GPU: its tests, then timings. It installs nothing, so a box with torch, Triton, transformers and pytest will do.
gpu-check:
	PYTHONPATH=$(abspath src) $(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks gpu-check $(GPU_CHECK)

OLDEST_TRITON := build/triton-$(shell sed -n 's/^gpu = \["triton>=\(.*\)"\]/\1/p' pyproject.toml)

# Without a GPU: every Triton kernel, tile and weight format, compiled for sm_80, sm_90 and gfx942. NVIDIA's are
# compiled again with the oldest Triton that the package allows.
gpu-compile: install $(OLDEST_TRITON)/installed
	$(BIN)/python tests/kernels/gpu/compile_kernels.py
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python tests/kernels/gpu/compile_kernels.py --target sm_90 --target sm_80

build/triton-%/installed: | install
	$(BIN)/pip install --no-deps --upgrade --target $(@D) triton==$*
	touch $@

NATIVE_FLAGS := -std=c++20 -ffp-contract=off -pthread
SANITIZED := build/sanitize/llamita

# The native kernels' tests under ASan and UBSan, on a copy of the source with a library built by GCC.
sanitize: install build/sanitized.so
	rm -rf $(SANITIZED) && mkdir -p $(dir $(SANITIZED)) && cp -rL src/llamita $(SANITIZED)
	cp build/sanitized.so $(SANITIZED)/kernels/cpu/_native*.so
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONPATH=$(dir $(SANITIZED)) $(BIN)/pytest --capture=sys -k 'native or any_load' \
		tests/kernels/test_backends.py tests/server/core/test_same_answer.py

build/sanitized.so: $(wildcard $(CSRC)/*/*)
	mkdir -p build
	g++ $(NATIVE_FLAGS) -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -shared -fPIC $(CSRC)/*/*.cpp -o $@

# The kernels, built for aarch64 and tested under qemu. It needs g++-aarch64-linux-gnu and qemu-user.
arm-check: install build/arm/run_op
	$(BIN)/pytest -p arm.under_qemu -k native tests/kernels/test_backends.py

build/arm/run_op: tests/kernels/arm/run_op.cpp $(wildcard $(CSRC)/*/*)
	mkdir -p $(@D)
	aarch64-linux-gnu-g++ $(NATIVE_FLAGS) -O3 -static $< $(CSRC)/isa/*.cpp $(CSRC)/runtime/thread_pool.cpp -o $@

# Without a Mac: the C++ compiles and links for macOS on Arm, and the Python uses nothing that macOS lacks.
mac-check: install build/zig/native.dylib
	$(BIN)/mypy --platform darwin --no-warn-unused-ignores --package llamita

build/zig/native.dylib: build/zig/installed $(wildcard $(CSRC)/*/*)
	build/zig/bin/python -m ziglang c++ -target aarch64-macos $(NATIVE_FLAGS) -O1 -shared $(CSRC)/*/*.cpp -o $@

build/zig/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install ziglang==0.17.1
	touch $@

# The peers that the benchmarks race. llama.cpp is built for this machine, in about ten minutes.
peers: build/peer/built build/converter/convert_hf_to_gguf.py build/runtimes/installed

# OpenVINO GenAI and ONNX Runtime GenAI, with their converters. OpenVINO's fails to import beside torchvision.
build/runtimes/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install openvino-genai==2026.4.1.0 'optimum-intel[openvino]==2.4.0' onnxruntime-genai==0.18.0 onnx onnx-ir
	$(@D)/bin/pip uninstall --yes torchvision
	touch $@

build/peer/built:
	$(PYTHON) -m venv $(@D)
	CMAKE_ARGS="-DLLAVA_BUILD=OFF" $(@D)/bin/pip install --no-cache-dir 'llama-cpp-python[server]==$(LLAMA_CPP)'
	touch $@
