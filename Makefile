# Every target does the set-up that it needs. `make help` lists them.

PYTHON := $(CURDIR)/.venv/bin/python
PYTEST := OMP_WAIT_POLICY=passive GLOO_SOCKET_IFNAME=lo \
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
KERNEL_TESTS := $(PYTEST) -m kernels
READY := .venv/.ready
CUDA_ARCHITECTURES ?= 90
SEEDS ?= 0 1 2 3 4 5 6 7 8 9
PYTHONS_AND_TORCHES ?= '3.10:torch==2.11.*' '3.11:torch==2.14.*' '3.12:torch==2.12.*' \
	'3.13:torch==2.13.*' '3.14:torch==2.15.*' 3.15:torch
SOURCES = $(shell git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

export CCACHE_BASEDIR := $(CURDIR)

# $(call configure,NAME,FLAGS) makes build/NAME, whose package/ folder is importable.
configure = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(PYTHON) \
	-DTBE_EMULATOR=ON -DTBE_TESTS=ON -DCMAKE_CXX_COMPILER_LAUNCHER=$$(command -v ccache) $(2)
PACKAGE := --target tbe_ops _native
comma := ,
# The manual's figures are for the CPU, as is the FBGEMM in .venv. ARGS="--device cuda" overrides it.
ON_CPU := --device cpu
# clang-tidy cannot parse this file without cuEmbed's headers, which are not part of the project.
NEEDS_CUEMBED := ':!bench/cuembed.cu'

.NOTPARALLEL:
.PHONY: help configure build demo test test-crashes test-large test-aarch64 sanitized-package sanitize fuzz \
	thread-sanitize coverage planted-faults cuda-report gpu-check bench bench-gpu bench-scaling \
	bench-named bench-ssd bench-hashed bench-serving bench-saving bench-sharded bench-planner bench-torchrec dist check-dist lint format clean
.PHONY: bench-results docs

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "%-18s%s\n", $$1, $$2 }' Makefile

$(READY): requirements-dev.txt requirements-no-deps.txt tools/setup.sh
	tools/setup.sh
	touch $@

configure: $(READY)
	$(call configure,dev,-DTBE_BENCHMARKS=ON -DCMAKE_CUDA_ARCHITECTURES="$(CUDA_ARCHITECTURES)" \
		-DCMAKE_CUDA_COMPILER_LAUNCHER=$$(command -v ccache))

build: configure ## Build the package, the emulator, the tests and the benchmarks
	cmake --build build/dev

demo: configure ## Train the example; DATA=<a MovieLens folder> uses real ratings
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) examples/movielens.py $(DATA)

test: build ## Run all tests, the kernels' on each instruction set and on the emulated CUDA source
	ctest --test-dir build/dev --output-on-failure -j 2
	$(PYTEST)
	for isa in $$($(PYTHON) -c 'import torch_tbe as t; print(*t.build_info()["cpu_isas_supported"][1:])'); \
		do TBE_CPU_ISA=$$isa $(KERNEL_TESTS) || exit 1; done
	TBE_BACKEND=cuda-emulated $(PYTEST) -m 'kernels or emulator'
	tools/check_cpp_example.sh build/dev

test-crashes: configure ## Interrupt saving and loading at every line, and kill ranks 100 times
	cmake --build build/dev $(PACKAGE)
	TBE_TEST_THOROUGH=1 OMP_WAIT_POLICY=passive $(PYTHON) -m pytest -q -n 2 -rP --show-capture=stdout \
		$(addprefix test/python/distributed/test_,interrupted_calls.py killed_ranks.py checkpoint_failures.py)

test-large: configure ## Run the tests that need minutes, or 16 GB of memory
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) -m pytest -q -m large

test-aarch64: ## Cross-compile the layers that need no torch, and test them under qemu-user
	tools/test_aarch64.sh

SANITIZED := PYTHONPATH=$(CURDIR)/build/sanitize/package:$(CURDIR)/test/python \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)"

sanitized-package: $(READY)
	$(call configure,sanitize,-DTBE_CUDA=OFF -DTBE_SANITIZE=address$(comma)undefined \
		-DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-O1 -g1")
	cmake --build build/sanitize $(PACKAGE)

sanitize: sanitized-package ## Run the kernels' tests under AddressSanitizer and UBSan
	cmake --build build/sanitize --target tbe_emulated tbe_emulator_test
	build/sanitize/test/emulator/tbe_emulator_test --gtest_brief=1
	$(SANITIZED) $(KERNEL_TESTS)
	$(SANITIZED) TBE_BACKEND=cuda-emulated TBE_EMULATOR_SEED=1 $(KERNEL_TESTS)

fuzz: sanitized-package ## Make 10,000 fuzzed calls for each of SEEDS, under AddressSanitizer and UBSan
	printf '%s\n' $(SEEDS) | xargs -P "$$(nproc)" -n 1 \
		env $(SANITIZED) OMP_WAIT_POLICY=passive $(PYTHON) -m support.fuzz --calls 10000 --seed

thread-sanitize: $(READY) ## Run the tests of the row cache and the stores under ThreadSanitizer
	$(call configure,tsan,-DTBE_CUDA=OFF -DTBE_TORCH=OFF -DTBE_EMULATOR=OFF -DTBE_SANITIZE=thread)
	cmake --build build/tsan --target tbe_store_test tbe_rocksdb_test
	build/tsan/test/cpp/tbe_store_test
	build/tsan/test/cpp/tbe_rocksdb_test --gtest_filter='*WhereverTheyLie'

coverage: $(READY) ## Fail if the emulator runs under 95% of the lines of cuda/
	$(call configure,coverage,-DTBE_CUDA=OFF -DTBE_COVERAGE=ON)
	cmake --build build/coverage $(PACKAGE) tbe_emulated
	find build/coverage -name '*.gcda' -delete
	PYTHONPATH=$(CURDIR)/build/coverage/package TBE_BACKEND=cuda-emulated $(PYTEST) -m 'kernels or emulator'
	.venv/bin/gcovr build/coverage --filter cuda/ --merge-lines --fail-under-line 95 \
		--gcov-ignore-parse-errors=suspicious_hits.warn_once_per_file

planted-faults: $(READY) ## Plant faults in a copy of cuda/, one at a time; the tests must fail
	mkdir -p build/planted && cp -rT cuda build/planted/cuda
	$(call configure,planted,-DTBE_CUDA=OFF -DTBE_CUDA_DIR=$(CURDIR)/build/planted/cuda)
	$(PYTHON) tools/planted_faults.py build/planted

cuda-report: configure ## Check the CUDA kernels' registers and instructions; CUEMBED=<a checkout> adds it
	cmake --build build/dev $(PACKAGE) tbe_emulated
	$(PYTHON) tools/cuda_report.py --check build/dev/package/torch_tbe/lib/libtbe_kernels.so
	$(PYTHON) tools/cuda_counts.py --check $(if $(CUEMBED),--cuembed $(CUEMBED))

gpu-check: ## On a machine with a GPU: build, test and benchmark offline, with its own python3
	python3 tools/gpu_check.py $(ARGS)

bench: configure ## Time ours against FBGEMM and nn.EmbeddingBag; ARGS=--help lists the flags
	cmake --build build/dev $(PACKAGE) tbe_memory_limits
	$(PYTHON) bench/compare.py $(ON_CPU) $(ARGS)

bench-gpu: configure ## Time ours on a GPU, by events and under a graph; ARGS=--help lists the flags
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) bench/gpu.py $(ARGS)

bench-scaling: configure ## What features cost, and how a step scales; and the example's loop
	cmake --build build/dev $(PACKAGE) tbe_memory_limits
	$(PYTHON) bench/scaling.py $(ON_CPU)
	PYTHONPATH=examples $(PYTHON) bench/example_loop.py $(ON_CPU) $(DATA)

bench-named: configure ## What step mode and the dict interface cost; ARGS=--help lists the flags
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) bench/named.py $(ON_CPU) $(ARGS)

bench-ssd: configure ## Time tables on SSD; ARGS=--help lists the flags
	cmake --build build/dev $(PACKAGE) tbe_memory_limits
	$(PYTHON) bench/ssd.py $(ON_CPU) $(ARGS)

bench-hashed: configure ## Time hashed tables beside static ones, and over a stream of 100M ids
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) bench/hashed.py $(ON_CPU) $(ARGS)

bench-serving: configure ## Time served tables against FBGEMM's and torch's; loading; following the trainer
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) bench/serving.py $(ON_CPU) $(ARGS)

bench-saving: configure ## Time a flush and a checkpoint, with their peak memory
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) bench/saving.py $(ARGS)

bench-sharded: configure ## Time a sharded step on two ranks and on one, against the unsharded module and TorchRec
	cmake --build build/dev $(PACKAGE)
	for ranks in 2 1; do \
		.venv/bin/torchrun --standalone --nproc-per-node $$ranks bench/sharded.py $(ON_CPU) $(ARGS) || exit 1; done

bench-planner: configure ## Plan 1,000 tables on up to 1,024 ranks: time, balance and traffic
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) bench/planner.py

bench-torchrec: configure ## Time a TorchRec step on two ranks, with our kernels and with FBGEMM's
	cmake --build build/dev $(PACKAGE)
	$(PYTHON) bench/torchrec_step.py $(ON_CPU) $(ARGS)

bench-results: configure ## Measure the files in bench/results, from which the site draws its charts
	cmake --build build/dev $(PACKAGE) tbe_memory_limits
	$(PYTHON) bench/compare.py $(ON_CPU) --rounds 3 && cp build/bench/compare*.json bench/results
	{ echo "# Step mode and dicts: a step's time over the flat module's"; echo; \
		$(PYTHON) bench/named.py $(ON_CPU); } >bench/results/named.md
	{ echo "# Hashed tables: a step's time over a static table's"; echo; \
		$(PYTHON) bench/hashed.py $(ON_CPU) --check known; } >bench/results/hashed.md

docs: configure ## Build the site into build/site; a warning is an error
	cmake --build build/dev $(PACKAGE)
	rm -rf build/site
	$(PYTHON) -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir docs \
		--doctree-dir build/doctrees . build/site

dist: $(READY) ## Build an sdist and the manylinux wheel into dist/; needs micromamba
	tools/build_wheel.sh

check-dist: ## Install the wheel of `make dist`, and HEAD from its git URL, in new environments
	for pair in $(PYTHONS_AND_TORCHES); do tools/check_dist.sh wheel $${pair%%:*} "$${pair#*:}" || exit 1; done
	tools/check_dist.sh cpp 3.15 torch
	tools/check_dist.sh pytest -q test/python/compat/test_stored_files.py \
		test/python/tooling/test_exported_symbols.py test/python/tooling/test_cmake_package.py
	for isa in "" avx2 baseline; do TBE_CPU_ISA=$$isa tools/check_dist.sh pytest -q -n 2 -m kernels || exit 1; done
	tools/check_dist.sh git

lint: $(READY) ## Run ruff, mypy, import-linter, clang-format and clang-tidy
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	PYTHONPATH=python .venv/bin/lint-imports --no-cache
	.venv/bin/clang-format --dry-run --Werror $(SOURCES)
	$(call configure,lint,-DTBE_CUDA=OFF -DTBE_BENCHMARKS=ON)
	git ls-files '*.cpp' '*.cu' $(NEEDS_CUEMBED) | xargs -P "$$(nproc)" -n 1 $(PYTHON) tools/tidy.py build/lint

format: $(READY) ## Format all code
	.venv/bin/ruff format
	.venv/bin/clang-format -i $(SOURCES)

clean: ## Remove all builds
	rm -rf build dist
