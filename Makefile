# Every target sets up what it needs in .venv, and rebuilds what has changed.

PYTHON ?= python3
WERROR ?= OFF
FUZZ_SECONDS ?= 1200
QUICK_SECONDS ?= 30
CASES ?= all
TORCH_DEVICE ?= cpu
GPU_PYTHON ?= 3.12
PYTHONS ?= 3.11 3.12 3.13 3.14 3.15
JOBS ?= $(shell nproc)

BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
INSTALL := $(PIP) install --no-build-isolation -Cbuild-dir=build/dev \
	-Ccmake.define.ORTCORE_WERROR=$(WERROR) -Ccmake.define.ORTCORE_TESTS=ON --editable
BESIDE := $(CURDIR)/.venv-examples/bin/python
EXAMPLE_PROVIDERS := ./examples/ortcore-openvino ./examples/ortcore-webgpu
PACKAGES := ortcore ortcore_launcher providers pytest_ortcore $(wildcard plugins_*)
CXX_FILES := \( -name '*.h' -o -name '*.cpp' -o -name '*.cu' \)
BUILD_INPUTS := pyproject.toml CMakeLists.txt \
	$(shell find $(PACKAGES) $(CXX_FILES) -o -name CMakeLists.txt -o -name '*.cmake' -o -name '*.pyi')
FORMATTED = $(shell find $(PACKAGES) tests examples benchmarks -name build -prune -o $(CXX_FILES) -print)
LOWEST_TESTS := tests/cli tests/core/test_cache.py tests/core/test_discovery.py \
	tests/core/test_session.py tests/core/values tests/cpu/test_text.py tests/cpu/test_quantization.py
# These need nothing beyond the wheel-test extra, and no onnxruntime.
WHEEL_TESTS := tests/cli/test_run.py tests/core/test_session.py tests/core/test_startup.py tests/stored \
	$(addprefix tests/serving/test_,exit.py files.py fork.py pickling.py threads.py)
COMMA := ,
# With CASES=core, the simulated and example providers get only the conformance cases that test a
# device, whole models and float32 kernels. The others also get every type and the node tests.
CORE_CASES := $(addprefix -k ,contract allocators copies streams placement aliases runs faults models) \
	-k 'generated/*/float32'
CHECK = $(if $(filter core,$(CASES)),$(CORE_CASES))
WIDER_CHECK = $(if $(CHECK),$(CHECK) -k generated -k node)
SITE := -c 'import site; print(site.getsitepackages()[0])'
# CPython leaks at exit, so leaks are left to the allocators' own statistics.
SANITIZED = ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=512 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	.venv-asan/bin/python

# Makes an environment that sees all of .venv, and keeps to itself whatever is installed in it.
overlay = $(BIN)/python -m venv --without-pip $(1) && \
	$(BIN)/python -c 'import site; print("import site; site.addsitedir(%r)" % site.getsitepackages()[0])' \
	> "$$($(1)/bin/python $(SITE))/ortcore.pth"

# Builds the C++ tests alone, in build/$(1), with the CMake options $(2).
build_native = cmake -S . -B build/$(1) -G Ninja -DORTCORE_PYTHON=OFF -DORTCORE_TESTS=ON \
	-DORTCORE_WERROR=ON $(2) && cmake --build build/$(1) --target native_tests
CTEST := ctest --output-on-failure --no-tests=error --test-dir

export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(JOBS)

.PHONY: help build dev demo quick test test-native test-neon test-avx512 test-packaging lint format clean FORCE
.PHONY: bench test-sanitizers test-clients test-families test-lowest
.PHONY: docs docs-generated fuzz test-asan test-kit test-providers test-mutants
.PHONY: test-examples test-examples-models bench-openvino example-providers
.PHONY: test-primitives test-primitives-models
.PHONY: test-arrays test-torch test-torch-models bench-torch
.PHONY: test-bridge test-browser test-ray soak
.PHONY: test-in-onnxruntime bench-in-onnxruntime
.PHONY: test-cuda test-gpu gpu-wheels wheels
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-20s %s\n", $$1, $$2 }' Makefile

build: .venv/built ## Build ortcore and install it in .venv, editable

dev: .venv/dev ## The same, with the development tools

demo: build ## Run the built-in demo, then rank sentences with MiniLM
	@$(BIN)/ortcore demo
	@echo
	@$(BIN)/python examples/rank_sentences.py

quick: lint ## Lint, and run a part of every test file, in under a minute
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile --time-budget $(QUICK_SECONDS)

test: dev test-native ## Run the tests
	ORTCORE_CORPUS=build/corpus $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-native: build ## Test the C++ kernels on each instruction set that this machine has
	cmake --build build/dev --target native_tests
	$(CTEST) build/dev

test-neon: .venv/tools ## Cross-compile the NEON kernels, and test them under qemu-user
	$(call build_native,neon,-DCMAKE_BUILD_TYPE=Release -DORTCORE_EMULATED512=OFF \
		--toolchain $(CURDIR)/tests/native/aarch64.cmake)
	$(CTEST) build/neon

test-avx512: .venv/tools ## Test the AVX-512 and VNNI kernels under Bochs (KERNEL=a Linux image)
	$(call build_native,static,-DCMAKE_BUILD_TYPE=Release -DORTCORE_EMULATED512=OFF \
		-DCMAKE_EXE_LINKER_FLAGS=-static)
	tests/native/bochs.sh build/static/tests/native/native_tests $(KERNEL)

# The newer huggingface_hub in .venv declares a pytest plugin that the one in use lacks.
test-clients: .venv-clients/installed ## Run programs written for onnxruntime on both runtimes (downloads models)
	.venv-clients/bin/python -m pytest --disable-plugin-autoload -m clients tests/clients $(ARGS)

test-families: dev .venv-builder/installed ## Run tiny Gemma, LFM2, Qwen and gpt-oss models beside onnxruntime
	$(BIN)/python -m pytest -m families tests/families $(ARGS)

test-sanitizers: .venv/tools ## Test the C++ kernels, pool and arena under ASan, UBSan and TSan
	$(call build_native,sanitize-address,-DORTCORE_SANITIZE=address$(COMMA)undefined)
	$(CTEST) build/sanitize-address
	$(call build_native,sanitize-thread,-DORTCORE_SANITIZE=thread -DORTCORE_EMULATED512=OFF)
	$(CTEST) build/sanitize-thread

test-browser: .venv/browser-test ## Test the page of `ortcore explain` in a browser (needs `chromium` on the PATH)
	$(BIN)/python -m pytest -m browser tests/cli/test_page_in_browser.py $(ARGS)

test-ray: dev ## Test the Ray predictor on a local cluster, over loopback
	@$(INSTALL) '.[ray]'
	$(BIN)/python -m pytest -m ray tests/serving/test_ray.py

test-bridge: test-in-onnxruntime build/lavapipe ## Test the bridge to onnxruntime with real libraries (needs micromamba)
	@$(INSTALL) '.[bridge-test]'
	ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 \
		VK_ICD_FILENAMES=$$(echo $(CURDIR)/build/lavapipe/share/vulkan/icd.d/lvp_icd.*.json) \
		$(BIN)/python -m pytest -m bridge tests/onnxruntime/inbound $(ARGS)

build/lavapipe:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge mesa-lavapipe

soak: dev ## Do a million runs on 8 threads and a thousand loads, and check that memory stays flat
	$(BIN)/python -m tests.serving.soak $(ARGS)

bench: .venv-bench/installed .venv-builder/installed ## Time ortcore beside its peers (ARGS="MiniLM" or "--parts language")
	.venv-bench/bin/python -m benchmarks $(ARGS)

test-providers: build ## Run the conformance suite on the built-in providers
	$(BIN)/ortcore check cpu $(WIDER_CHECK)
	$(BIN)/ortcore check reference $(WIDER_CHECK)
	$(BIN)/ortcore check simulated $(CHECK)

test-primitives: dev ## Run all of ONNX's node tests on a device that has only the primitives
	$(BIN)/python -m pytest -rP -m primitives tests/test_node_suite.py

test-primitives-models: .venv-clients/installed .venv-builder/installed ## Run Whisper and a 4-bit language model on it (downloads models)
	.venv-clients/bin/python -m pytest --disable-plugin-autoload -m primitives tests/providers/lowerings/test_real_models.py

test-kit: dev ## Follow the tutorial, and check each style of `ortcore new`
	$(BIN)/python -m pytest -m kit tests/test_kit.py

test-arrays: .venv-arrays-test/installed ## Test and check the array kit on PyTorch, JAX and array-api-strict
	ORTCORE_ARRAY_LIBRARIES=all .venv-arrays-test/bin/python -m pytest tests/providers/arrays
	for name in Strict Torch Jax; do \
		.venv-arrays-test/bin/python -m ortcore check tests/providers/arrays/libraries.py:$$name \
			--timeout 300 $(CHECK) || exit; \
	done

test-torch: .venv-torch-test/installed ## Test and check the PyTorch provider (TORCH_DEVICE=cpu), and ROCm's on mocks
	ORTCORE_TORCH_DEVICE=$(TORCH_DEVICE) .venv-torch-test/bin/python -m pytest -m 'not downloads' \
		tests/pytorch tests/core/values/test_torch.py tests/compat/test_names.py $(ARGS)
	ORTCORE_TORCH_DEVICE=$(TORCH_DEVICE) .venv-torch-test/bin/python -m pytest -rP -m pytorch \
		tests/test_node_suite.py
	.venv-torch-test/bin/python -m ortcore check torch -o device=$(TORCH_DEVICE) $(CHECK)
	.venv-torch-test/bin/python -m ortcore check tests/pytorch/standin.py:rocm \
		$(addprefix -k ,contract allocators copies streams placement aliases runs faults)

test-torch-models: .venv-bench/installed .venv-builder/installed ## Run ResNet-50 and a 4-bit language model on it (downloads models)
	ORTCORE_TORCH_DEVICE=$(TORCH_DEVICE) .venv-bench/bin/python -m pytest --disable-plugin-autoload \
		-m downloads tests/pytorch $(ARGS)

bench-torch: .venv-bench/installed ## Time PyTorch's CPU device through ortcore, and in eager mode
	.venv-bench/bin/python -m benchmarks.torch_overhead $(ARGS)

test-mutants: dev ## Run the conformance suite on each provider with a planted bug, until it is caught
	$(BIN)/python -m pytest -m mutants tests/testing

test-examples: example-providers ## Test and check the WebGPU and OpenVINO providers
	for name in $(EXAMPLE_PROVIDERS); do \
		(cd $$name && $(BESIDE) -m mypy && $(BESIDE) -m pytest) || exit; \
	done
	$(BESIDE) -m pytest examples/tests/test_split.py
	$(BESIDE) -m ortcore check OpenVINOExecutionProvider $(CHECK)
	$(BESIDE) -m ortcore check WebGpuExecutionProvider $(CHECK)

test-examples-models: example-providers ## Run MiniLM and ResNet-50 on both (downloads models)
	$(BESIDE) -m pip --quiet install safetensors torch==2.13.0
	$(BESIDE) -m pytest -rP examples/tests

test-in-onnxruntime: example-providers build/onnxruntime-cpp build/onnxruntime-1.24 ## Test our providers in onnxruntime 1.32 and 1.24 (needs micromamba)
	$(BESIDE) -m pytest -m bridge tests/onnxruntime/outbound $(ARGS)
	PYTHONPATH=build/onnxruntime-1.24 \
		$(BESIDE) -m pytest -m 'bridge or not bridge' tests/onnxruntime/outbound $(ARGS)

build/onnxruntime-cpp:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge --no-deps \
		'onnxruntime-cpp=1.24.*=*cpu*'

build/onnxruntime-1.24: | dev
	$(PIP) install --no-deps --target $@ 'onnxruntime==1.24.*'

bench-in-onnxruntime: .venv-bench/installed ## Time the CPU provider inside onnxruntime
	.venv-bench/bin/python -m benchmarks.in_onnxruntime $(ARGS)

bench-openvino: example-providers ## Time OpenVINO alone and through ortcore
	$(BESIDE) -m benchmarks.openvino_overhead $(ARGS)

# Apart from .venv, so that `make test` still finds only the built-in providers.
example-providers: dev
	$(call overlay,.venv-examples)
	$(BESIDE) -m pip --quiet --disable-pip-version-check install --no-build-isolation $(EXAMPLE_PROVIDERS)
	rm -rf $(EXAMPLE_PROVIDERS:%=%/build) $(EXAMPLE_PROVIDERS:%=%/*.egg-info)

# The build in .venv, under the oldest direct dependencies and the newest of what those need.
test-lowest: dev ## Run a quick part of the tests on the oldest dependencies that pyproject.toml allows
	rm -rf .venv-lowest
	$(call overlay,.venv-lowest)
	$(BIN)/uv pip install --python .venv-lowest --resolution lowest-direct --only-binary :all: \
		--requirements pyproject.toml
	.venv-lowest/bin/python -m pytest $(LOWEST_TESTS) $(ARGS)

test-packaging: dev ## Install the wheel, the sdist and a git URL, and run each (three full builds)
	$(BIN)/python -m pytest -m packaging tests/test_packaging.py

wheels: export NEWEST_TESTS = --time-budget $(QUICK_SECONDS) $(WHEEL_TESTS)
wheels: .venv/wheel-tools ## Build, audit and test a manylinux wheel for each of PYTHONS, in dist/ (needs micromamba)
	.ci/wheels $(PYTHONS)

build/corpus: | dev
	ORTCORE_CORPUS=$@ $(BIN)/python -m pytest tests/cpu

fuzz: dev build/corpus ## Fuzz the loader, then the kernels, for FUZZ_SECONDS in all
	ORTCORE_FUZZ_SECONDS=$$(($(FUZZ_SECONDS) / 4)) \
		$(BIN)/python -m pytest tests/core/loading/test_fuzz.py
	$(BIN)/python -m tests.fuzz build/corpus --seconds $$(($(FUZZ_SECONDS) * 3 / 4))

# A second build, which borrows its dependencies from .venv.
test-asan: dev build/corpus ## Run the memory tests and the kernel fuzzer under ASan and UBSan
	$(BIN)/python -m venv --without-pip .venv-asan
	$(BIN)/python $(SITE) > "$$(.venv-asan/bin/python $(SITE))/dependencies.pth"
	.venv-asan/bin/python -m pip --quiet install --no-build-isolation --no-deps --ignore-installed \
		-Cbuild-dir=build/asan -Ccmake.define.ORTCORE_SANITIZE=address,undefined --editable .
	$(SANITIZED) -m pytest tests/core/test_memory_state_machine.py tests/providers/test_arena.py
	$(SANITIZED) -m tests.fuzz build/corpus --seconds 120

docs: docs-generated .venv/docs ## Build the documentation site in build/site
	$(BIN)/python -m tests.generated.docs_site

docs-generated: dev ## Regenerate the table of ONNX's schemas, docs/operators.md and the public names
	$(BIN)/python -m tests.generated.schema_table
	$(BIN)/python -m tests.generated.operators_page
	$(BIN)/python -m tests.generated.public_api

test-cuda: .venv/cuda-test ## Test the CUDA provider without a GPU, on stand-ins
	$(BIN)/python -m pytest tests/cuda
	$(BIN)/python -m tests.cuda.standin -m pytest tests/cuda/device
	STANDIN_NO_NVRTC=1 $(BIN)/python -m tests.cuda.standin -m ortcore check CUDAExecutionProvider $(WIDER_CHECK)

test-gpu: ## Test and time the GPU providers in ten minutes, with no network (PYTHON has PyTorch)
	$(PYTHON) tests/cuda/hardware.py $(ARGS)

gpu-wheels: ## Download what test-gpu needs to install ortcore offline (GPU_PYTHON=3.12)
	$(PYTHON) tests/cuda/offline.py fetch $(GPU_PYTHON)

lint: dev ## Check formatting, types and the layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(FORMATTED)

format: dev ## Format Python and C++
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(FORMATTED)

clean: ## Remove .venv and all that was built
	rm -rf .venv .venv-* build dist

.venv/tools:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) install 'pip>=23.1'
	$(PIP) install 'scikit-build-core>=0.11' 'pybind11>=3.0' cmake ninja
	@touch $@

.venv/wheel-tools: .venv/tools
	$(PIP) install 'auditwheel>=6' patchelf uv
	@touch $@

# An editable install records where each module is, so adding or removing one needs another.
.venv/manifest: .venv/tools FORCE
	@files=$$(echo $(WERROR) $(sort $(BUILD_INPUTS)); find $(PACKAGES) -name '*.py' | sort); \
	echo "$$files" | cmp -s - $@ || echo "$$files" > $@

.venv/built: .venv/manifest $(BUILD_INPUTS)
	@echo "Building ortcore. The first time, this takes a few minutes."
	@$(INSTALL) '.[examples]'
	@$(BIN)/python -m compileall -q $(PACKAGES)
	@touch $@

.venv/dev: pyproject.toml | .venv/built
	@echo "Installing the development tools."
	@$(INSTALL) '.[dev]'
	@touch $@

.venv/browser-test .venv/cuda .venv/cuda-test .venv/docs: pyproject.toml | .venv/dev
	@echo "Installing the $(@F) extra."
	@$(INSTALL) '.[$(@F)]'
	@touch $@

# Apart from .venv, since optimum needs older releases of huggingface_hub and tokenizers.
.venv-bench/installed: export CMAKE_ARGS = -DLLAVA_BUILD=OFF
.venv-clients/installed .venv-bench/installed .venv-builder/installed .venv-arrays-test/installed .venv-torch-test/installed: .venv-%/installed: pyproject.toml | .venv/dev
	@echo "Installing the $* extra in $(@D). PyTorch makes it large."
	@$(call overlay,$(@D))
	@$(BIN)/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*project["dependencies"], *project["optional-dependencies"]["$*"], sep="\n")' \
		< pyproject.toml > $(@D)/requirements.txt
	@$(@D)/bin/python -m pip --quiet --disable-pip-version-check install -r $(@D)/requirements.txt
	@touch $@
